"""Stream-K for decodes: lay the KV tiles of all of them end to end, and cut that into ranges of equal length.

A long sequence covers several ranges and short ones share a range, so no mix of lengths leaves programs idle.
"""

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import (
    LengthArrays,
    Lengths,
    count_below,
    gather_lengths,
    kv_tile_range,
    position_of,
)
from nojit_kernels.attention.triton.capacity import Capacity
from nojit_kernels.attention.triton.scheduler.spans import SpanTable, lengths_to_schedule, queue_splits
from nojit_kernels.attention.triton.work import WHOLE, Split

_RANGE_BLOCK = tl.constexpr(128)
# What merging one split costs, in KV tiles.
MERGE_COST = tl.constexpr(0.05)
# A range with fewer keys spends most of its time on starting and merging.
SHORT_RANGE_KEYS = tl.constexpr(512)


@triton.jit
def decode_tiles(lengths: Lengths, config: tl.constexpr) -> tl.tensor:
    """Return each decode's KV tiles, plus the cost of starting on the next sequence. Other sequences get 0."""
    _, count = kv_tile_range(lengths.kv_len - lengths.q_len, lengths.kv_len, config)
    return tl.where((lengths.q_len > 0) & (lengths.q_len <= config.decode_tokens), count + config.start_tiles, 0)


@triton.jit
def range_tiles_alone(total_tiles: tl.tensor, max_ranges: tl.tensor) -> tl.tensor:
    """Return the length of a range. A merge takes time in proportion to its splits, so the least grows as a root."""
    return tl.maximum(tl.cdiv(total_tiles, max_ranges), tl.sqrt(total_tiles * MERGE_COST).to(tl.int32) + 1)


@triton.jit
def range_tiles_beside_prefills(
    total_tiles: tl.tensor, decode_programs: tl.tensor, capacity: Capacity, config: tl.constexpr
) -> tl.tensor:
    """Return a shorter length, to fill the gaps. Very short ranges pay only if each has a program to start on it."""
    one_each = tl.cdiv(total_tiles, tl.maximum(decode_programs // config.kv_heads, 1))
    shortest = tl.minimum(one_each, SHORT_RANGE_KEYS // config.kv_tokens)
    return tl.maximum(range_tiles_alone(total_tiles, capacity.ranges), shortest)


@triton.jit
def _split_in_range(
    range_index: tl.tensor,
    seq: tl.tensor,
    lengths: Lengths,
    end_tile: tl.tensor,  # where the sequence ends among all decodes' tiles
    rank: tl.tensor,  # the decodes before it
    range_tiles: tl.tensor,
    total_tiles: tl.tensor,
    capacity: Capacity,
    config: tl.constexpr,
) -> Split:
    """Return the part of a sequence that lies in a range."""
    first_tile, tiles = kv_tile_range(lengths.kv_len - lengths.q_len, lengths.kv_len, config)
    keys_end = end_tile - config.start_tiles
    keys_begin, range_begin = keys_end - tiles, range_index * range_tiles
    range_end, first_range = tl.minimum(range_begin + range_tiles, total_tiles), keys_begin // range_tiles
    kv_begin = (first_tile + tl.maximum(range_begin - keys_begin, 0)) * config.kv_tokens
    kv_end = tl.minimum((first_tile + tl.minimum(range_end - keys_begin, tiles)) * config.kv_tokens, lengths.kv_len)
    # A range may begin within the cost of starting on a sequence. That split has no tokens.
    has_keys = range_begin < keys_end
    return Split(
        first_token=lengths.first_token,
        token_count=tl.where(has_keys, lengths.q_len, 0),
        seq=seq,
        first_position=position_of(lengths, 0, config),
        kv_begin=tl.where(has_keys, kv_begin, 0),
        kv_end=tl.where(has_keys, kv_end, 0),
        next_record=tl.where(end_tile < range_end, capacity.ranges + rank + 1, 0),
        number=range_index - first_range,
        num_splits=tl.where(has_keys, (keys_end - 1) // range_tiles - first_range + 1, 1),
        # At most one sequence with several splits starts in a range, and it ends by the range where the next starts.
        first_row=first_range * (2 * config.decode_tokens),
        counter=first_range,
        kind=tl.zeros_like(seq) + WHOLE,
    )


@triton.jit
def schedule_decodes(
    range_tiles: tl.tensor,
    total_tiles: tl.tensor,
    lengths: Lengths,  # of the first block of sequences
    work: tl.tensor,
    batch: LengthArrays | SpanTable,
    capacity: Capacity,
    config: tl.constexpr,
) -> None:
    """Store the split with which each sequence begins, and the one with which each range begins."""
    first_seq = tl.zeros_like(total_tiles)
    tiles_before, decodes_before = first_seq, first_seq
    while tiles_before < total_tiles:
        tiles = decode_tiles(lengths, config)
        # One scan counts both: the tiles in its lower half, and the decodes in its upper.
        counted = tl.cumsum(tiles.to(tl.int64) + ((tiles > 0).to(tl.int64) << 32), 0)
        end, rank = tiles_before + counted.to(tl.int32), decodes_before + (counted >> 32).to(tl.int32) - 1
        seq, first_range = first_seq + tl.arange(0, config.seq_block), (end - tiles) // range_tiles
        split = _split_in_range(first_range, seq, lengths, end, rank, range_tiles, total_tiles, capacity, config)
        queue_splits(work, capacity.ranges + rank, split, tiles > 0, batch, config)

        tiles_after = total_tiles
        if batch.live > config.seq_block:
            tiles_after = tl.minimum(tl.max(end), total_tiles)
        for first in range(0, tl.cdiv(total_tiles, range_tiles), _RANGE_BLOCK):
            index = first + tl.arange(0, _RANGE_BLOCK)
            begin = index * range_tiles
            at = count_below(end, begin)
            own, own_end, own_rank = gather_lengths(lengths, at), tl.gather(end, at, 0), tl.gather(rank, at, 0)
            opening = _split_in_range(
                index, first_seq + at, own, own_end, own_rank, range_tiles, total_tiles, capacity, config
            )
            queue_splits(work, index, opening, (begin >= tiles_before) & (begin < tiles_after), batch, config, True)

        tiles_before, first_seq = tiles_after, first_seq + config.seq_block
        if tiles_before < total_tiles:
            decodes_before = tl.max(rank) + 1
            lengths = lengths_to_schedule(batch, first_seq + tl.arange(0, config.seq_block), config)
