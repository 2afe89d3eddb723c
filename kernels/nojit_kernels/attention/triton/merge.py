"""Partial results of a tile whose keys were split. In a single call, the last of its splits to end merges them."""

from typing import NamedTuple

import triton
import triton.language as tl

from nojit_kernels.attention.triton.softmax import NO_PEAK, rescale
from nojit_kernels.attention.triton.tiles import Results, Rows, finish_rows, locate_rows, name_rows
from nojit_kernels.attention.triton.work import Split

# A tile's rows may be computed in this many parts, which merge on their own.
PARTS = tl.constexpr(2)
# A counter's lower half counts the splits that are done, and its upper has the slices that they promise to merge.
_HALF = tl.constexpr(16)
_DONE = tl.constexpr((1 << _HALF.value) - 1)
# About 40 µs. A split that is later than this may be waiting for this program's multiprocessor.
_MOST_POLLS = tl.constexpr(64)


class Partials(NamedTuple):
    # For each partial row and query head: the weighted sum of values [head_dim], and its peak and total [2].
    sums: tl.tensor
    statistics: tl.tensor
    # In a single call, for each tile with several splits, KV head and part: see `_HALF`.
    counters: tl.tensor
    # With `batch_invariant` on Hopper: each program's sums over its tile's later segments, [programs, rows, dims].
    carried: tl.tensor


@triton.jit
def store_partials(
    partials: Partials,
    split: Split,
    rows: Rows,
    dim: tl.tensor,
    sums: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    config: tl.constexpr,
) -> None:
    first_row = split.first_row + split.number * split.token_count
    pointers, mask = locate_rows(partials.sums, config.q_heads * config.head_dim, first_row, rows, dim, config)
    tl.store(pointers, sums, mask)
    statistics = partials.statistics + ((first_row + rows.offset) * config.q_heads + rows.head) * 2
    tl.store(statistics, peak, rows.valid)
    tl.store(statistics + 1, total, rows.valid)


@triton.jit
def _counter(
    partials: Partials, split: Split, kv_head: tl.tensor, part: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    return partials.counters + (split.counter * config.kv_heads + kv_head) * PARTS + part


@triton.jit
def is_last_done(
    partials: Partials, split: Split, kv_head: tl.tensor, part: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """Count this split as done. The barrier and the atomic order every split's stores before the last one's loads."""
    tl.debug_barrier()
    return tl.atomic_add(_counter(partials, split, kv_head, part, config), 1, sem="acq_rel") == split.num_splits - 1


@triton.jit
def share_merge(
    partials: Partials, split: Split, kv_head: tl.tensor, part: tl.constexpr, offer: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Count this split as done, and return a bit for each slice of the rows that it must merge.

    It waits for the last split and then gets the slices in `offer`, which no other split may offer. The last gets all
    that were not promised when it arrived. A promise is withdrawn only if that has not yet happened.
    """
    tl.debug_barrier()
    counter, promise = _counter(partials, split, kv_head, part, config), offer << _HALF
    seen = tl.atomic_add(counter, promise + 1, sem="acq_rel")
    slices = ~(seen >> _HALF)
    if seen & _DONE != split.num_splits - 1:
        polls = tl.where(offer != 0, _MOST_POLLS, 0)
        while (polls > 0) & (seen & _DONE != split.num_splits):
            polls -= 1
            seen = tl.atomic_add(counter, tl.where(polls > 0, 0, -promise), sem="acquire")
        slices = tl.where(seen & _DONE == split.num_splits, offer, 0)
    return slices


@triton.jit
def merge_rows(
    row: tl.tensor,
    number: tl.tensor,
    dim: tl.tensor,
    split: Split,
    kv_head: tl.tensor,
    results: Results,
    partials: Partials,
    config: tl.constexpr,
) -> None:
    """Merge in a fixed order, so that the result does not depend on which split came last. `number` is [1, n, 1]."""
    rows = name_rows(row, split, kv_head, config)
    cell = ((split.first_row + rows.offset) * config.q_heads + rows.head)[:, None][:, None, :]
    total = (row * 0).to(tl.float32)[:, None]  # zeros in the caller's layout
    peak, sums = total + NO_PEAK, total + (dim * 0).to(tl.float32)[None, :]
    lane = dim[None, :][:, None, :]
    for first_number in range(0, split.num_splits, number.shape[1]):
        cells = cell + (first_number + number) * (split.token_count * config.q_heads)
        valid = rows.valid[:, None][:, None, :] & (first_number + number < split.num_splits)
        mask = valid & (lane < config.head_dim)
        split_sums = tl.load(partials.sums + cells * config.head_dim + lane, mask, other=0.0, cache_modifier=".cg")
        split_peaks = tl.load(partials.statistics + cells * 2, valid, other=NO_PEAK, cache_modifier=".cg")
        split_totals = tl.load(partials.statistics + cells * 2 + 1, valid, other=0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(split_peaks, axis=1))
        weights, decay = rescale(split_peaks, new_peak[:, None, :]), rescale(peak, new_peak)
        sums = sums * decay + tl.sum(split_sums * weights, axis=1)
        total = total * decay + tl.sum(split_totals * weights, axis=1)
        peak = new_peak
    factor = finish_rows(results, split.first_token, rows, tl.max(peak, axis=1), tl.max(total, axis=1), config)
    pointers, inside = locate_rows(results.out, results.out_stride, split.first_token, rows, dim, config)
    tl.store(pointers, sums * factor[:, None], inside)
