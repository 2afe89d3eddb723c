"""Partial results of a tile whose keys were split. They are merged once the last of its pieces is done."""

from typing import NamedTuple

import triton
import triton.language as tl

from nojit_kernels.attention.triton.queues import Piece
from nojit_kernels.attention.triton.softmax import NO_PEAK, rescale
from nojit_kernels.attention.triton.tiles import Results, Rows, finish_rows, locate_rows, name_rows

# A tile's rows may be computed in this many parts, which merge on their own.
PARTS = tl.constexpr(2)
# A counter's lower half counts the pieces that are done, and its upper has the slices that they promise to merge.
_HALF = tl.constexpr(16)
_DONE = tl.constexpr((1 << _HALF.value) - 1)
# About 40 µs. A piece that is later than this may be waiting for our place on the GPU.
_MOST_POLLS = tl.constexpr(64)


class Partials(NamedTuple):
    # For each partial row and query head: the weighted sum of values [head_dim], and its peak and total [2].
    sums: tl.tensor
    statistics: tl.tensor
    # For each split tile, KV head and part: see `_HALF`.
    counters: tl.tensor


@triton.jit
def store_partials(
    partials: Partials,
    piece: Piece,
    rows: Rows,
    dim: tl.tensor,
    sums: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    config: tl.constexpr,
) -> None:
    first_row = piece.first_row + piece.split * piece.token_count
    pointers, mask = locate_rows(partials.sums, config.q_heads * config.head_dim, first_row, rows, dim, config)
    tl.store(pointers, sums, mask)
    statistics = partials.statistics + ((first_row + rows.offset) * config.q_heads + rows.head) * 2
    tl.store(statistics, peak, rows.valid)
    tl.store(statistics + 1, total, rows.valid)


@triton.jit
def _counter(
    partials: Partials, piece: Piece, kv_head: tl.tensor, part: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    return partials.counters + (piece.counter * config.kv_heads + kv_head) * PARTS + part


@triton.jit
def is_last_done(
    partials: Partials, piece: Piece, kv_head: tl.tensor, part: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """Count this piece as done. The barrier and the atomic order every piece's stores before the last one's loads."""
    tl.debug_barrier()
    return tl.atomic_add(_counter(partials, piece, kv_head, part, config), 1, sem="acq_rel") == piece.splits - 1


@triton.jit
def share_merge(
    partials: Partials, piece: Piece, kv_head: tl.tensor, part: tl.constexpr, offer: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """As `is_last_done`, for rows that are merged in slices. Returns a bit for each slice that falls to this piece.

    It waits for the last piece and then gets the slices in `offer`, which no other piece may offer. The last gets all
    that were not promised when it arrived. A promise is withdrawn only if that has not yet happened.
    """
    tl.debug_barrier()
    counter, promise = _counter(partials, piece, kv_head, part, config), offer << _HALF
    seen = tl.atomic_add(counter, promise + 1, sem="acq_rel")
    slices = ~(seen >> _HALF)
    if seen & _DONE != piece.splits - 1:
        polls = tl.where(offer != 0, _MOST_POLLS, 0)
        while (polls > 0) & (seen & _DONE != piece.splits):
            polls -= 1
            seen = tl.atomic_add(counter, tl.where(polls > 0, 0, -promise), sem="acquire")
        slices = tl.where(seen & _DONE == piece.splits, offer, 0)
    return slices


@triton.jit
def merge_rows(
    row: tl.tensor,
    split: tl.tensor,
    dim: tl.tensor,
    piece: Piece,
    kv_head: tl.tensor,
    results: Results,
    partials: Partials,
    config: tl.constexpr,
) -> None:
    """Merge in a fixed order, so that the result does not depend on which piece came last. `split` is [1, n, 1]."""
    rows = name_rows(row, piece, kv_head, config)
    cell = ((piece.first_row + rows.offset) * config.q_heads + rows.head)[:, None][:, None, :]
    total = (row * 0).to(tl.float32)[:, None]  # zeros in the caller's layout
    peak, sums = total + NO_PEAK, total + (dim * 0).to(tl.float32)[None, :]
    lane = dim[None, :][:, None, :]
    for first_split in range(0, piece.splits, split.shape[1]):
        cells = cell + (first_split + split) * (piece.token_count * config.q_heads)
        valid = rows.valid[:, None][:, None, :] & (first_split + split < piece.splits)
        mask = valid & (lane < config.head_dim)
        split_sums = tl.load(partials.sums + cells * config.head_dim + lane, mask, other=0.0, cache_modifier=".cg")
        split_peaks = tl.load(partials.statistics + cells * 2, valid, other=NO_PEAK, cache_modifier=".cg")
        split_totals = tl.load(partials.statistics + cells * 2 + 1, valid, other=0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(split_peaks, axis=1))
        weights, decay = rescale(split_peaks, new_peak[:, None, :]), rescale(peak, new_peak)
        sums = sums * decay + tl.sum(split_sums * weights, axis=1)
        total = total * decay + tl.sum(split_totals * weights, axis=1)
        peak = new_peak
    factor = finish_rows(results, piece.first_token, rows, tl.max(peak, axis=1), tl.max(total, axis=1), config)
    pointers, inside = locate_rows(results.out, results.out_stride, piece.first_token, rows, dim, config)
    tl.store(pointers, sums * factor[:, None], inside)
