"""Attend to queued splits in plain Triton: any architecture, any dtype."""

import triton
import triton.language as tl

from nojit_kernels.attention.triton.layouts import key_offsets, value_offsets
from nojit_kernels.attention.triton.merge import Partials, is_last_done, merge_rows, store_partials
from nojit_kernels.attention.triton.quantize import dequantize
from nojit_kernels.attention.triton.softmax import NO_PEAK, fold, score, score_factor, softmax_step, to_peak
from nojit_kernels.attention.triton.tiles import (
    Cache,
    Queries,
    Results,
    Rows,
    finish_rows,
    is_present,
    is_seen,
    load_pages,
    load_slopes,
    locate_queries,
    locate_rows,
    locate_slots,
    name_rows,
    relative_positions,
    round_queries,
    segment_begin,
)
from nojit_kernels.attention.triton.work import NO_ITEM, Split, first_item, is_partial, load_item, take_item
from nojit_kernels.common.triton.launch import admit_next, await_previous

_MERGE_ROWS, _MERGE_SPLITS = tl.constexpr(8), tl.constexpr(8)


@triton.jit
def _load_kv_tile(
    cache: Cache, split: Split, kv_head: tl.tensor, page: tl.tensor, position: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    dim = tl.arange(0, config.dim_block)[None, :]
    mask = (is_present(cache, page) & is_seen(position, 0, split, config))[:, None] & (dim < config.head_dim)
    keys = cache.keys.start + locate_slots(cache.keys, kv_head, page, position, config)[:, None]
    values = cache.vals.start + locate_slots(cache.vals, kv_head, page, position, config)[:, None]
    return tl.load(keys + key_offsets(dim, config), mask, other=0), tl.load(
        values + value_offsets(dim, config), mask, other=0
    )


@triton.jit
def _attend_tiles(
    tile: tl.tensor,  # of queries: [rows, dims]
    rows: Rows,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    split: Split,
    kv_head: tl.tensor,
    queries: Queries,
    cache: Cache,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the sums, peaks and totals over a range of KV tiles."""
    dtype: tl.constexpr = tile.dtype
    # float32 takes three passes of the matrix units; one would keep 10 bits.
    precision: tl.constexpr = "tf32x3" if dtype == tl.float32 else None
    slopes, factor = load_slopes(queries, rows), score_factor(queries.score_scale, config)
    sums = tl.zeros(tile.shape, tl.float32)
    largest, total = tl.full([tile.shape[0]], NO_PEAK, tl.float32), tl.zeros([tile.shape[0]], tl.float32)
    key, position = tl.arange(0, config.kv_tokens), relative_positions(rows, split, config)
    page = load_pages(cache, split, first_tile * config.kv_tokens + key, config)
    for kv_tile in tl.range(first_tile, end_tile, num_stages=config.stages):
        first_key = kv_tile * config.kv_tokens
        keys, values = _load_kv_tile(cache, split, kv_head, page, first_key + key, config)
        # A tile ahead, so that all stages of the pipeline go to keys and values.
        page = load_pages(cache, split, first_key + config.kv_tokens + key, config)
        products = tl.dot(tile, tl.trans(dequantize(keys, dtype, config)), input_precision=precision)
        distance, lead = position[:, None] - key[None, :], split.first_position - first_key
        scores = score(products, queries.score_scale, slopes, distance, lead, True, config)
        weights, decay, largest = softmax_step(scores, tl.max(scores, axis=1), factor, largest)
        total = total * decay + tl.sum(weights, axis=1)
        values = dequantize(values, dtype, config)
        sums = tl.dot(weights.to(dtype), values, sums * decay[:, None], input_precision=precision)
    return sums, to_peak(largest, factor), total


@triton.jit
def _attend_split(
    split: Split,
    kv_head: tl.tensor,
    queries: Queries,
    cache: Cache,
    results: Results,
    partials: Partials,
    row_count: tl.constexpr,
    config: tl.constexpr,
) -> None:
    rows, dim = name_rows(tl.arange(0, row_count), split, kv_head, config), tl.arange(0, config.dim_block)
    pointers, mask = locate_queries(queries, split, rows, dim, config)
    tile = round_queries(tl.load(pointers, mask, other=0.0), queries, config)
    first_tile, end_tile = split.kv_begin // config.kv_tokens, tl.cdiv(split.kv_end, config.kv_tokens)
    if config.batch_invariant:
        sums = tl.zeros(tile.shape, tl.float32)
        peak, total = tl.full([row_count], NO_PEAK, tl.float32), tl.zeros([row_count], tl.float32)
        while end_tile > first_tile:
            begin = segment_begin(first_tile, end_tile - 1, config)
            more = _attend_tiles(tile, rows, begin, end_tile, split, kv_head, queries, cache, config)
            sums, peak, total = fold(sums, peak, total, *more)
            end_tile = begin
    else:
        sums, peak, total = _attend_tiles(tile, rows, first_tile, end_tile, split, kv_head, queries, cache, config)

    if is_partial(split, config):
        store_partials(partials, split, rows, dim, sums, peak, total, config)
    else:
        pointers, mask = locate_rows(results.out, results.out_stride, split.first_token, rows, dim, config)
        tl.store(pointers, sums * finish_rows(results, split.first_token, rows, peak, total, config)[:, None], mask)


@triton.jit
def _merge_if_last(
    split: Split, kv_head: tl.tensor, results: Results, partials: Partials, config: tl.constexpr
) -> None:
    if split.num_splits > 1:  # noqa: SIM102 (`and` would not short-circuit)
        if is_last_done(partials, split, kv_head, 0, config):
            row, dim = tl.arange(0, _MERGE_ROWS), tl.arange(0, config.dim_block)
            number = tl.arange(0, _MERGE_SPLITS)[None, :, None]
            for first in range(0, split.token_count * config.group, _MERGE_ROWS):
                merge_rows(first + row, number, dim, split, kv_head, results, partials, config)


@triton.jit
def attend_portable(
    work: tl.tensor, queries: Queries, cache: Cache, results: Results, partials: Partials, config: tl.constexpr
) -> None:
    await_previous(config)
    if config.step:
        admit_next(config)
    item = first_item(work, config)
    while item != NO_ITEM:
        split, kv_head = load_item(work, item, config)
        if not config.has_two_tile_sizes or split.token_count * config.group <= config.small_tile_rows:
            _attend_split(split, kv_head, queries, cache, results, partials, config.small_tile_rows, config)
        else:
            _attend_split(split, kv_head, queries, cache, results, partials, config.tile_rows, config)
        if not config.step:
            _merge_if_last(split, kv_head, results, partials, config)
        item = split.next_record * config.kv_heads + kv_head if split.next_record != 0 else take_item(work, item)
