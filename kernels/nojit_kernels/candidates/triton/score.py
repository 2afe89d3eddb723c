"""Turn logits into the ranks of blocks and of groups."""

from typing import NamedTuple

import triton
import triton.language as tl

from nojit_kernels.candidates import ranks
from nojit_kernels.candidates.triton import config as configs
from nojit_kernels.candidates.triton.rows import Bounds, Rows, misalignment

GROUP = tl.constexpr(configs.GROUP)
NEVER = tl.constexpr(ranks.NEVER)
_NEWEST, _NAN, _ZERO = tl.constexpr(ranks.NEWEST), tl.constexpr(ranks.NAN), tl.constexpr(ranks.ZERO)
_NO_SCORE = tl.constexpr(float("-inf"))


class Workspace(NamedTuple):
    """One row's part of the scratch."""

    block_ranks: tl.tensor
    # The best rank in each group of consecutive blocks.
    group_ranks: tl.tensor
    chosen_groups: tl.tensor


@triton.jit
def workspace_of(scratch: tl.tensor, row: tl.tensor, width: tl.tensor, config: tl.constexpr) -> Workspace:
    blocks = _padded(tl.cdiv(width, config.block_size))
    group_words = blocks // GROUP + config.padded_topk if config.grouped else 0
    base = scratch + row.to(tl.int64) * (blocks + group_words)
    return Workspace(base, base + blocks, base + blocks + blocks // GROUP)


@triton.jit
def _padded(blocks: tl.tensor) -> tl.tensor:
    """Round up to whole groups of groups, since both block ranks and group ranks are read `GROUP` at a time."""
    return tl.cdiv(blocks, GROUP * GROUP) * (GROUP * GROUP)


@triton.jit
def live_tiles(bounds: Bounds, config: tl.constexpr) -> tl.tensor:
    return tl.cdiv(_padded(bounds.blocks), config.tile_blocks)


@triton.jit
def score_tile(
    batch: Rows, row: tl.tensor, bounds: Bounds, tile: tl.tensor, work: Workspace, config: tl.constexpr
) -> None:
    logits, first_block = batch.logits + row * batch.row_stride, tile * config.tile_blocks
    if config.block_size % config.vector != 0 or batch.column_stride != 1:
        _score_strided(logits, batch.column_stride, bounds, first_block, work, config)
    else:
        first = bounds.start + first_block * config.block_size
        _store_ranks(_packed_scores(logits + first, bounds.end - first, config), bounds, first_block, work, config)


@triton.jit
def _store_ranks(
    scores: tl.tensor, bounds: Bounds, first_block: tl.tensor, work: Workspace, config: tl.constexpr
) -> None:
    block = first_block + tl.arange(0, scores.numel)
    rank = tl.where(block == bounds.newest, _NEWEST, _rank(scores))
    tl.store(work.block_ranks + block, rank, block < _padded(bounds.blocks))
    if config.grouped:
        best = tl.min(tl.reshape(rank, [scores.numel // GROUP, GROUP]), axis=1)
        group = first_block // GROUP + tl.arange(0, scores.numel // GROUP)
        tl.store(work.group_ranks + group, best, group < _padded(bounds.blocks) // GROUP)


@triton.jit
def _packed_scores(logits: tl.tensor, live: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return block maxima, using aligned vector loads. Each vector holds a live column, so it is mapped memory.

    A block that starts `shift` elements into a vector takes its last `shift` from the next block's first vector.
    """
    shift = misalignment(logits, 16)
    vectors = tl.multiple_of(logits - shift, 16)
    within = tl.arange(0, config.padded_block)[None, :]
    offset = tl.arange(0, config.tile_blocks)[:, None] * config.block_size + within
    if (shift == 0) & (live >= config.tile_blocks * config.block_size):
        values = tl.load(vectors + offset, within < config.block_size, other=_NO_SCORE).to(tl.float32)
    else:
        end = tl.where(live > 0, live + shift, 0)
        whole_end = tl.cdiv(end, config.vector) * config.vector
        own = tl.load(vectors + offset, offset < whole_end)
        wraps = (within < config.vector) & (shift > 0) & (offset < whole_end - config.block_size)
        following = tl.load(vectors + offset + config.block_size, wraps)
        is_live = (offset < tl.where(within < shift, end - config.block_size, end)) & (within < config.block_size)
        values = tl.where(is_live, tl.where(within < shift, following, own).to(tl.float32), _NO_SCORE)
    return _maxima(values)


@triton.jit
def _score_strided(
    logits: tl.tensor, stride: tl.tensor, bounds: Bounds, first_block: tl.tensor, work: Workspace, config: tl.constexpr
) -> None:
    """Score a tile in parts, since an address for each of its elements would take too many registers."""
    within = tl.arange(0, config.padded_block)[None, :]
    for part in range(config.tile_blocks // config.part_blocks):
        first = first_block + part * config.part_blocks
        column = bounds.start + (first + tl.arange(0, config.part_blocks)[:, None]) * config.block_size + within
        values = tl.load(
            logits + column * stride, (column < bounds.end) & (within < config.block_size), other=_NO_SCORE
        )
        _store_ranks(_maxima(values.to(tl.float32)), bounds, first, work, config)


@triton.jit
def _larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _maxima(blocks: tl.tensor) -> tl.tensor:
    return tl.reduce(blocks, 1, _larger)


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    bits = score.to(tl.uint32, bitcast=True)
    rank = tl.where(score < 0, bits, _ZERO - (bits & _ZERO))
    return tl.where(score != score, _NAN, tl.where(score == _NO_SCORE, NEVER, rank))
