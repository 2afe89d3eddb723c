"""Attend to queued pieces in plain Triton: any architecture, any dtype."""

import triton
import triton.language as tl

from nojit_kernels.attention.triton.merge import Partials, is_last_done, merge_rows, store_partials
from nojit_kernels.attention.triton.quantize import dequantize
from nojit_kernels.attention.triton.queues import NO_ITEM, Piece, first_item, load_item, take_item
from nojit_kernels.attention.triton.softmax import NO_PEAK, score, score_factor, softmax_step, to_peak
from nojit_kernels.attention.triton.tiles import (
    Cache,
    Queries,
    Results,
    finish_rows,
    is_present,
    is_seen,
    key_lanes,
    load_pages,
    load_slopes,
    locate_rows,
    locate_slots,
    name_rows,
    round_queries,
    value_lanes,
)
from nojit_kernels.common.triton.launch import await_previous

_MERGE_ROWS, _MERGE_SPLITS = tl.constexpr(8), tl.constexpr(8)


@triton.jit
def _load_kv_tile(
    cache: Cache, piece: Piece, kv_head: tl.tensor, page: tl.tensor, position: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    dim = tl.arange(0, config.dim_block)[None, :]
    mask = (is_present(cache, page) & is_seen(position, 0, piece, config))[:, None] & (dim < config.head_dim)
    keys = cache.keys.start + locate_slots(cache.keys, kv_head, page, position, config)[:, None]
    values = cache.vals.start + locate_slots(cache.vals, kv_head, page, position, config)[:, None]
    return tl.load(keys + key_lanes(dim, config), mask, other=0), tl.load(
        values + value_lanes(dim, config), mask, other=0
    )


@triton.jit
def _attend_piece(
    piece: Piece,
    kv_head: tl.tensor,
    queries: Queries,
    cache: Cache,
    results: Results,
    partials: Partials,
    row_count: tl.constexpr,
    config: tl.constexpr,
) -> None:
    rows, dim = name_rows(tl.arange(0, row_count), piece, kv_head, config), tl.arange(0, config.dim_block)
    pointers, mask = locate_rows(queries.start, queries.stride, piece.first_token, rows, dim, config)
    tile = round_queries(tl.load(pointers, mask, other=0.0), queries, config)
    slopes = load_slopes(queries, rows)
    dtype: tl.constexpr = tile.dtype
    # float32 takes three passes of the matrix units; one would keep 10 bits.
    precision: tl.constexpr = "tf32x3" if dtype == tl.float32 else None

    sums = tl.zeros([row_count, config.dim_block], tl.float32)
    factor = score_factor(queries.score_scale, config)
    largest, total = tl.full([row_count], NO_PEAK, tl.float32), tl.zeros([row_count], tl.float32)
    key = tl.arange(0, config.kv_tokens)
    first_tile = piece.kv_begin // config.kv_tokens
    page = load_pages(cache, piece, first_tile * config.kv_tokens + key, config)
    for kv_tile in tl.range(first_tile, tl.cdiv(piece.kv_end, config.kv_tokens), num_stages=config.stages):
        first_key = kv_tile * config.kv_tokens
        keys, values = _load_kv_tile(cache, piece, kv_head, page, first_key + key, config)
        # A tile ahead, so that all stages of the pipeline go to keys and values.
        page = load_pages(cache, piece, first_key + config.kv_tokens + key, config)
        products = tl.dot(tile, tl.trans(dequantize(keys, dtype, config)), input_precision=precision)
        distance, lead = rows.offset[:, None] - key[None, :], piece.first_position - first_key
        scores = score(products, queries.score_scale, slopes, distance, lead, True, config)
        weights, decay, largest = softmax_step(scores, tl.max(scores, axis=1), factor, largest)
        total = total * decay + tl.sum(weights, axis=1)
        values = dequantize(values, dtype, config)
        sums = tl.dot(weights.to(dtype), values, sums * decay[:, None], input_precision=precision)

    peak = to_peak(largest, factor)
    if piece.splits == 1:
        pointers, mask = locate_rows(results.out, results.out_stride, piece.first_token, rows, dim, config)
        tl.store(pointers, sums * finish_rows(results, piece.first_token, rows, peak, total, config)[:, None], mask)
    else:
        store_partials(partials, piece, rows, dim, sums, peak, total, config)


@triton.jit
def attend_portable(
    work: tl.tensor, queries: Queries, cache: Cache, results: Results, partials: Partials, config: tl.constexpr
) -> None:
    await_previous(config)
    item = first_item(work)
    while item != NO_ITEM:
        piece, kv_head = load_item(work, item, config)
        if config.slot_tokens == 0 or piece.token_count <= config.narrow_tokens:
            _attend_piece(piece, kv_head, queries, cache, results, partials, config.narrow_rows, config)
        else:
            _attend_piece(piece, kv_head, queries, cache, results, partials, config.wide_rows, config)
        if piece.splits > 1:  # noqa: SIM102 (`and` would not short-circuit)
            if is_last_done(partials, piece, kv_head, 0, config):
                row, dim = tl.arange(0, _MERGE_ROWS), tl.arange(0, config.dim_block)
                split = tl.arange(0, _MERGE_SPLITS)[None, :, None]
                for first in range(0, piece.token_count * config.group, _MERGE_ROWS):
                    merge_rows(first + row, split, dim, piece, kv_head, results, partials, config)
        item = piece.successor * config.kv_heads + kv_head if piece.successor != 0 else take_item(work, item)
