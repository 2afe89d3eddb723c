"""The warpgroup that takes items and starts their copies."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nojit_kernels.attention.triton.hopper.channels import (
    CONSUMER_ROWS,
    Channels,
    announce,
    async_load,
    await_freed,
    has_small_heads,
    row_layout,
    tile_range,
)
from nojit_kernels.attention.triton.hopper.copies import copy_keys_and_values, look_up_pages
from nojit_kernels.attention.triton.queues import (
    NO_ITEM,
    RECORD,
    Piece,
    first_item,
    load_item,
    locate_record,
    take_item,
)
from nojit_kernels.attention.triton.tiles import Cache, Queries, locate_rows, name_rows
from nojit_kernels.common.triton.launch import await_previous


@gluon.jit
def _send_item(
    channels: Channels, items: gl.tensor, work: gl.tensor, item: gl.tensor, piece: Piece, queries: Queries,
    config: gl.constexpr,
) -> None:  # fmt: skip
    await_freed(channels.queries, items)
    record = locate_record(work, item, config) + gl.arange(0, RECORD, gl.BlockedLayout([4], [32], [4], [0]))
    async_load(channels.records.index(items & 1), record)
    layout: gl.constexpr = row_layout(CONSUMER_ROWS, 64)  # few rows for each thread, which has few registers
    dim = gl.arange(0, config.dim_block, gl.SliceLayout(0, layout))
    for consumer in range(gl.cdiv(piece.token_count * config.group, CONSUMER_ROWS)):
        row = consumer * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, layout))
        rows = name_rows(row, piece, item % config.kv_heads, config)
        pointers, mask = locate_rows(queries.start, queries.stride, piece.first_token, rows, dim, config)
        async_load(channels.queries.tiles.index(consumer), pointers, mask)
    announce(channels, item)


@gluon.jit
def produce(work: gl.tensor, channels: Channels, queries: Queries, cache: Cache, config: gl.constexpr) -> None:
    """Records and page ids are read a step ahead: behind the copies, a load takes microseconds."""
    await_previous(config)  # the others touch no global memory until they have an item from here
    item, items, tiles = first_item(work), 0, 0
    while item != NO_ITEM:
        piece, kv_head = load_item(work, item, config)
        page = look_up_pages(cache, piece, tile_range(piece, config)[1], config)
        in_run = True
        while in_run:
            in_run, following_item = piece.successor != 0, piece.successor * config.kv_heads + kv_head
            following_item = gl.where(in_run, following_item, item)
            following = load_item(work, following_item, config)[0]
            if has_small_heads(config.dim_block):
                _send_item(channels, items, work, item, piece, queries, config)
            first, last = tile_range(piece, config)
            for kv_tile in range(last, first - 1, -1):
                next_page = page
                if kv_tile > first:
                    next_page = look_up_pages(cache, piece, kv_tile - 1, config)
                elif in_run:
                    next_page = look_up_pages(cache, following, tile_range(following, config)[1], config)
                copy_keys_and_values(channels, tiles, cache, piece, kv_head, kv_tile, page, config)
                # Large queries are read from their tile until their item ends, so the next one's keys go first.
                if not has_small_heads(config.dim_block) and kv_tile == last:
                    _send_item(channels, items, work, item, piece, queries, config)
                page = next_page
                tiles += 1
            piece, item = following, following_item
            items += 1
        item = take_item(work, item)
    await_freed(channels.queries, items)
    announce(channels, item)
    await_freed(channels.queries, items + 1)  # a thread must outlive its pending arrival
