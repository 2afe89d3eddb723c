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
from nojit_kernels.attention.triton.tiles import Cache, Queries, locate_queries, name_rows
from nojit_kernels.attention.triton.work import (
    NO_ITEM,
    RECORD,
    Split,
    first_item,
    load_item,
    locate_record,
    take_item,
)
from nojit_kernels.common.triton.launch import admit_next, await_previous


@gluon.jit
def _send_item(
    channels: Channels, items: gl.tensor, work: gl.tensor, item: gl.tensor, split: Split, queries: Queries,
    config: gl.constexpr,
) -> None:  # fmt: skip
    await_freed(channels.queries, items)
    record = locate_record(work, item // config.kv_heads) + gl.arange(0, RECORD, gl.BlockedLayout([4], [32], [4], [0]))
    async_load(channels.records.index(items & 1), record)
    layout: gl.constexpr = row_layout(CONSUMER_ROWS, 64)  # few rows for each thread, which has few registers
    dim = gl.arange(0, config.dim_block, gl.SliceLayout(0, layout))
    for consumer in range(gl.cdiv(split.token_count * config.group, CONSUMER_ROWS)):
        row = consumer * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, layout))
        rows = name_rows(row, split, item % config.kv_heads, config)
        pointers, mask = locate_queries(queries, split, rows, dim, config)
        async_load(channels.queries.tiles.index(consumer), pointers, mask)
    announce(channels, item)


@gluon.jit
def _await_turn(config: gl.constexpr) -> None:
    """Wait, and only then admit `finish`, which reads the lists of the last launch of `schedule` without waiting."""
    await_previous(config)
    admit_next(config)


@gluon.jit
def produce(work: gl.tensor, channels: Channels, queries: Queries, cache: Cache, config: gl.constexpr) -> None:
    """Records and page ids are read one turn ahead: behind the copies, a load takes microseconds.

    The other warpgroups touch no global memory until they have an item from here, so only this one waits for the
    previous launch. A step's records and tables are complete before any of its layers starts, so it reads them first.
    """
    if not config.step:
        await_previous(config)
    item, items, tiles = first_item(work, config), 0, 0
    while item != NO_ITEM:
        split, kv_head = load_item(work, item, config)
        page = look_up_pages(cache, split, tile_range(split, config)[1], config)
        if config.step:
            _await_turn(config)
        in_range = True
        while in_range:
            in_range, following_item = split.next_record != 0, split.next_record * config.kv_heads + kv_head
            following_item = gl.where(in_range, following_item, item)
            following = load_item(work, following_item, config)[0]
            if has_small_heads(config.dim_block):
                _send_item(channels, items, work, item, split, queries, config)
            first, last = tile_range(split, config)
            for kv_tile in range(last, first - 1, -1):
                next_page = page
                if kv_tile > first:
                    next_page = look_up_pages(cache, split, kv_tile - 1, config)
                elif in_range:
                    next_page = look_up_pages(cache, following, tile_range(following, config)[1], config)
                copy_keys_and_values(channels, tiles, cache, split, kv_head, kv_tile, page, config)
                # Large queries are read from their tile until their item ends, so the next one's keys go first.
                if not has_small_heads(config.dim_block) and kv_tile == last:
                    _send_item(channels, items, work, item, split, queries, config)
                page = next_page
                tiles += 1
            split, item = following, following_item
            items += 1
        item = take_item(work, item)
    if config.step:
        _await_turn(config)
    await_freed(channels.queries, items)
    announce(channels, item)
    await_freed(channels.queries, items + 1)  # a thread must outlive its pending arrival
