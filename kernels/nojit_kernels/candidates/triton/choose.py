"""Find the ids of one row's lowest ranks: a radix search for the threshold, and then a compaction."""

from typing import NamedTuple

import triton
import triton.language as tl

from nojit_kernels.candidates.triton.score import GROUP, NEVER, Workspace
from nojit_kernels.common.triton import shared

# Offsets in shared memory. It holds a total for each warp, the result of a radix pass, and then the histogram.
_FOUND_DIGIT, _HISTOGRAM = tl.constexpr(32), tl.constexpr(36)


class Threshold(NamedTuple):
    """Selects all ranks below `low`, and the first `remaining` of those from `low` to `high`."""

    low: tl.tensor
    high: tl.tensor
    remaining: tl.tensor


@triton.jit
def allocate_words(config: tl.constexpr) -> tl.tensor:
    return shared.allocate(_HISTOGRAM + config.bins)


@triton.jit
def choose_row(
    work: Workspace, blocks: tl.tensor, out: tl.tensor, stride: tl.tensor, words: tl.tensor, config: tl.constexpr
) -> None:
    """Write the ids of the best of a row's `blocks` to `out`. `words` is from `allocate_words`.

    The k best blocks lie in the k best groups, so a long row reads only its group ranks and then 8k block ranks.
    """
    if not config.grouped:
        chosen = _choose(work.block_ranks, None, blocks, out, stride, words, config)
    elif blocks > config.max_ungrouped_blocks:
        groups = _choose(work.group_ranks, None, tl.cdiv(blocks, GROUP), work.chosen_groups, 1, words, config)
        tl.debug_barrier()
        chosen = _choose(work.block_ranks, work.chosen_groups, groups * GROUP, out, stride, words, config)
    else:
        chosen = _choose(work.block_ranks, None, blocks, out, stride, words, config)
    for first in range(chosen, config.topk_blocks, config.threads):
        slot = first + tl.arange(0, config.threads)
        tl.store(out + slot * stride, -1, slot < config.topk_blocks)


@triton.jit
def _choose(
    ranks: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    words: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Choose among the first `count` ranks, or among those of the listed `groups`. Return how many ids it wrote."""
    threshold = _search(ranks, groups, count, words, config)
    lower_before, tied_before = 0, 0
    for first in range(0, count, config.threads * GROUP):
        first_id, exists = _first_ids(groups, first, count, config)
        own = _load_by_thread(ranks + first_id, exists)
        # Two counts in one scan: ranks below the threshold in the low half, and ties in the high.
        counts = tl.zeros([config.threads], tl.int32)
        for at in tl.static_range(GROUP):
            counts += tl.where(own[at] < threshold.low, 1, tl.where(own[at] <= threshold.high, 1 << 16, 0))
        before, total = _scan(counts, words, config)
        tied = tied_before + (before >> 16)
        slot = lower_before + (before & 0xFFFF) + tl.minimum(tied, threshold.remaining)
        for at in tl.static_range(GROUP):
            is_lower = own[at] < threshold.low
            is_tied = ~is_lower & (own[at] <= threshold.high) & (tied < threshold.remaining)
            tl.store(out + slot * stride, first_id + at, is_lower | is_tied)
            tied += is_tied.to(tl.int32)
            slot += (is_lower | is_tied).to(tl.int32)
        lower_before += total & 0xFFFF
        tied_before += total >> 16
        tl.debug_barrier()
    return lower_before + tl.minimum(tied_before, threshold.remaining)


@triton.jit
def _search(ranks: tl.tensor, groups: tl.tensor, count: tl.tensor, words: tl.tensor, config: tl.constexpr) -> Threshold:
    """Find the threshold. Each pass builds a histogram of the next digit, and keeps the bin with the k-th rank."""
    low, span = tl.full([], 0, tl.uint32), tl.full([], NEVER, tl.uint32)
    remaining, in_range, shift = config.topk_blocks + count * 0, count, 32
    histogram = words + 4 * _HISTOGRAM
    while (in_range > remaining) & (shift > config.unused_bits):
        shift = tl.maximum(shift - config.digit_bits, 0)
        shared.clear(histogram, config.bins)
        for first in range(0, count, config.threads * GROUP):
            first_id, exists = _first_ids(groups, first, count, config)
            above = tl.load(ranks + first_id[:, None] + tl.arange(0, GROUP), exists[:, None], other=NEVER) - low
            shared.increment(histogram, above >> shift.to(tl.uint32), above <= span)
        tl.debug_barrier()
        digit, below, in_range = _find_digit(words, remaining, config)
        low += (digit << shift).to(tl.uint32)
        span = ((1 << shift) - 1).to(tl.uint32)
        remaining -= below
    return Threshold(low, tl.minimum(low + span, NEVER - 1), remaining)


@triton.jit
def _find_digit(words: tl.tensor, remaining: tl.tensor, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the bin that holds the `remaining`-th rank, the count in the bins before it, and its own count."""
    bins_per_thread: tl.constexpr = config.bins // config.threads
    digit = tl.arange(0, config.threads) * bins_per_thread
    counts = ()  # type: tuple[tl.tensor, ...]
    total = digit * 0
    for at in tl.static_range(bins_per_thread):
        counts += (shared.read(words, _HISTOGRAM + digit + at),)
        total += counts[at]
    below = _scan(total, words, config)[0]
    is_mine = (below < remaining) & (remaining <= below + total)
    count = counts[0]
    for at in tl.static_range(1, bins_per_thread):
        is_later = below + count < remaining
        digit += is_later.to(tl.int32)
        below += tl.where(is_later, count, 0)
        count = tl.where(is_later, counts[at], count)
    found = tl.full([config.threads], _FOUND_DIGIT, tl.int32)
    shared.write(words, found, digit, is_mine)
    shared.write(words, found + 1, below, is_mine)
    shared.write(words, found + 2, count, is_mine)
    tl.debug_barrier()
    return shared.read(words, _FOUND_DIGIT), shared.read(words, _FOUND_DIGIT + 1), shared.read(words, _FOUND_DIGIT + 2)


@triton.jit
def _first_ids(
    groups: tl.tensor, first: tl.tensor, count: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first block id of each thread's next group, and whether that group exists."""
    position = first + tl.arange(0, config.threads) * GROUP
    first_id = position
    if groups is not None:
        first_id = tl.load(groups + position // GROUP, position < count, other=0).to(tl.int32) * GROUP
    return first_id, position < count


@triton.jit
def _load_by_thread(group: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, ...]:
    """Load a group's ranks as tensors with one element per thread, which Triton never moves between threads."""
    own = ()  # type: tuple[tl.tensor, ...]
    for half in tl.static_range(0, GROUP, 4):
        vector = tl.load(group[:, None] + (half + tl.arange(0, 4)), exists[:, None], other=NEVER)
        even, odd = tl.split(tl.reshape(vector, [group.numel, 2, 2]))
        own += (tl.split(even)[0], tl.split(odd)[0], tl.split(even)[1], tl.split(odd)[1])
    return own


@triton.jit
def _scan(counts: tl.tensor, words: tl.tensor, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the exclusive prefix sum and the total. `tl.cumsum` makes every thread add every warp's total."""
    warp, lane = tl.arange(0, config.warps)[:, None], tl.arange(0, 32)[None, :]
    by_warp = tl.reshape(counts, [config.warps, 32])
    in_warp = tl.cumsum(by_warp, axis=1)
    shared.write(words, warp + lane * 0, in_warp, lane == 31)
    tl.debug_barrier()
    totals = shared.read(words, lane + warp * 0)
    before = in_warp - by_warp + tl.sum(tl.where(lane < warp, totals, 0), axis=1)[:, None]
    all_warps = tl.arange(0, config.warps)
    return tl.reshape(before, [config.threads]), tl.sum(shared.read(words, all_warps))
