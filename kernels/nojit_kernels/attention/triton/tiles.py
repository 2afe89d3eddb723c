"""Where a split's rows and keys are in memory. These steps take their index ranges, so Gluon can call them too."""

from typing import NamedTuple

import triton
import triton.language as tl

from nojit_kernels.attention.triton.quantize import dequantize, quantize
from nojit_kernels.attention.triton.softmax import close_softmax
from nojit_kernels.attention.triton.work import SHARED, SORTED_TOKEN, TOKEN_RECORD, Split


class Queries(NamedTuple):
    start: tl.tensor
    stride: tl.tensor
    q_scale: tl.tensor
    # All that multiplies q·k.
    score_scale: tl.tensor
    slopes: tl.tensor
    # A step's [max_tokens, TOKEN_RECORD], for the tokens of shared splits.
    tokens: tl.tensor


class Pages(NamedTuple):
    """A token's key, or value, begins at `start + page * page_stride + slot * slot_stride + kv_head * head_stride`."""

    start: tl.tensor
    page_stride: tl.tensor
    slot_stride: tl.tensor
    head_stride: tl.tensor


class Cache(NamedTuple):
    keys: Pages
    vals: Pages  # Triton's tuples have a `values` of their own
    num_pages: tl.tensor
    tables: tl.tensor
    table_stride: tl.tensor


class Results(NamedTuple):
    out: tl.tensor
    out_stride: tl.tensor
    v_scale: tl.tensor
    lse: tl.tensor
    sink: tl.tensor


class Rows(NamedTuple):
    """A tile's rows: each is a token, counted from the split's first, and a query head."""

    offset: tl.tensor
    head: tl.tensor
    valid: tl.tensor


@triton.jit
def name_rows(row: tl.tensor, split: Split, kv_head: tl.tensor, config: tl.constexpr) -> Rows:
    offset = row // config.group
    return Rows(offset, kv_head * config.group + row % config.group, offset < split.token_count)


@triton.jit
def locate_rows(
    start: tl.tensor, stride: tl.tensor, first: tl.tensor, rows: Rows, dim: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pointers and the mask of a tile in an array [tokens, q_heads, head_dim], from its row `first`."""
    row = start + ((first + rows.offset) * stride + rows.head * config.head_dim)
    return row[:, None] + dim[None, :], rows.valid[:, None] & (dim < config.head_dim)[None, :]


@triton.jit
def locate_queries(
    queries: Queries, split: Split, rows: Rows, dim: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pointers and the mask of a split's queries. A shared split's come from many sequences."""
    token = split.first_token + rows.offset
    if config.step:
        is_shared = split.kind == SHARED
        entry = queries.tokens + token * TOKEN_RECORD + SORTED_TOKEN
        token = tl.where(is_shared, tl.load(entry, rows.valid & is_shared, other=0), token)
    return locate_rows(queries.start, queries.stride, 0, Rows(token, rows.head, rows.valid), dim, config)


@triton.jit
def relative_positions(rows: Rows, split: Split, config: tl.constexpr) -> tl.tensor:
    """Return how far each row's query is past `split.first_position`, for the masks."""
    distance = rows.offset if config.causal else rows.offset * 0
    if config.step:
        distance = tl.where(split.kind == SHARED, 0, distance)
    return distance


@triton.jit
def round_queries(tile: tl.tensor, queries: Queries, config: tl.constexpr) -> tl.tensor:
    """With a q_scale, round the queries as the cache's dtype would hold them."""
    if queries.q_scale > 0:
        tile = dequantize(quantize(tile, queries.q_scale, config), tile.dtype, config)
    return tile


@triton.jit
def load_slopes(queries: Queries, rows: Rows) -> tl.tensor:
    return 0.0 if queries.slopes is None else tl.load(queries.slopes + rows.head, rows.valid, other=0.0)


@triton.jit
def load_pages(cache: Cache, split: Split, position: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return the page of each position, or -1 outside the split."""
    entry = cache.tables + split.seq.to(tl.int64) * cache.table_stride + position // config.page_size
    return tl.load(
        entry, (position >= split.kv_begin) & (position < split.kv_end), other=-1, cache_modifier=config.schedule_cache
    )


@triton.jit
def segment_begin(first_tile: tl.tensor, last_tile: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return the first KV tile, from `first_tile` on, of the segment that holds `last_tile`."""
    tiles: tl.constexpr = config.segment_keys // config.kv_tokens
    return tl.maximum(last_tile // tiles * tiles, first_tile)


@triton.jit
def is_present(cache: Cache, page: tl.tensor) -> tl.tensor:
    return page.to(tl.uint32) < cache.num_pages.to(tl.uint32)


@triton.jit
def locate_slots(
    pages: Pages, kv_head: tl.tensor, page: tl.tensor, position: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    return page * pages.page_stride + (position % config.page_size) * pages.slot_stride + kv_head * pages.head_stride


@triton.jit
def is_seen(key: tl.tensor, first_key: tl.tensor, split: Split, config: tl.constexpr) -> tl.tensor:
    """Say whether any query of the split sees `first_key + key`. Other slots may hold NaN, and must read as zeros."""
    seen = key < split.kv_end - first_key
    if config.window:
        seen &= key > split.first_position - config.window - first_key
    return seen


@triton.jit
def finish_rows(
    results: Results, first_token: tl.tensor, rows: Rows, peak: tl.tensor, total: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Store the rows' lse, and return the factor that makes their sums the output."""
    factor, lse = close_softmax(peak, total, results.sink, rows.head, rows.valid)
    if results.lse is not None:
        tl.store(results.lse + ((first_token + rows.offset).to(tl.int64) * config.q_heads + rows.head), lse, rows.valid)
    return factor * results.v_scale
