"""Cut prefills into tiles of queries, split those that have too many keys, and queue the longest splits first."""

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import (
    LengthArrays,
    Lengths,
    count_below,
    gather_lengths,
    keys_end,
    kv_tile_range,
    position_of,
)
from nojit_kernels.attention.triton.capacity import Capacity
from nojit_kernels.attention.triton.scheduler.spans import SpanTable, lengths_to_schedule, queue_splits
from nojit_kernels.attention.triton.work import WHOLE, Split


@triton.jit
def prefill_extent(lengths: Lengths, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return each sequence's query tiles, which are 0 for a decode, and the most KV tiles that one of them reads."""
    keys = lengths.kv_len
    if config.window:
        keys = tl.minimum(keys, config.window + config.tile_tokens + config.kv_tokens - 2)
    query_tiles = tl.where(lengths.q_len > config.decode_tokens, tl.cdiv(lengths.q_len, config.tile_tokens), 0)
    return query_tiles, tl.maximum(tl.cdiv(keys, config.kv_tokens), 1)


@triton.jit
def _count_splits(lengths: Lengths, split_tiles: tl.tensor, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return each sequence's query tiles, and the most splits that one of them has."""
    query_tiles, kv_tiles = prefill_extent(lengths, config)
    return query_tiles, tl.cdiv(kv_tiles, split_tiles)


@triton.jit
def _split_at(
    index: tl.tensor,  # within its sequence
    seq: tl.tensor,
    lengths: Lengths,
    first_slot: tl.tensor,  # of its sequence
    split_tiles: tl.tensor,
    capacity: Capacity,
    config: tl.constexpr,
) -> Split:
    """Return a sequence's split number `index`. Its last tile, which has the most keys, comes first."""
    query_tiles, max_splits = _count_splits(lengths, split_tiles, config)
    number = index % max_splits
    offset = (query_tiles - 1 - index // max_splits) * config.tile_tokens
    token_count = tl.minimum(lengths.q_len - offset, config.tile_tokens)
    position, end = position_of(lengths, offset, config), keys_end(lengths, offset + token_count, config)
    first_tile, kv_tiles = kv_tile_range(position, end, config)
    num_splits = tl.cdiv(kv_tiles, split_tiles)
    first_tile += number * split_tiles
    slot = first_slot + index - number
    return Split(
        first_token=lengths.first_token + offset,
        token_count=tl.where(number < num_splits, token_count, 0),
        seq=seq,
        first_position=position,
        kv_begin=first_tile * config.kv_tokens,
        kv_end=tl.minimum((first_tile + tl.minimum(split_tiles, kv_tiles)) * config.kv_tokens, end),
        next_record=tl.zeros_like(index),
        number=number,
        num_splits=num_splits,
        first_row=capacity.ranges * (2 * config.decode_tokens) + slot * config.slot_tokens,
        counter=capacity.ranges + slot,
        kind=tl.zeros_like(index) + WHOLE,
    )


@triton.jit
def rank_longest_first(split: Split, exists: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return each split's place, by a counting sort into eight classes of length, whose counts share a 64-bit word.

    A count overflows its byte only if it is of all 256 splits, and then no split reads the next byte.
    """
    tiles = tl.where(exists, tl.maximum(split.kv_end - split.kv_begin - 1, 0) // config.kv_tokens, 0)
    shift = (7 - (tiles * (7.99 / (tl.max(tiles) + 0.001))).to(tl.int64)) * 8
    one_in_class = exists.to(tl.int64) << shift
    # The product sums the counts of all longer classes into each byte.
    places = tl.sum(one_in_class) * 0x0101010101010100 + tl.cumsum(one_in_class, 0) - one_in_class
    return ((places >> shift) & 0xFF).to(tl.int32)


@triton.jit
def schedule_prefills(
    split_tiles: tl.tensor,  # the most KV tiles in a split
    lengths: Lengths,  # of the first block of sequences
    work: tl.tensor,
    batch: LengthArrays | SpanTable,
    capacity: Capacity,
    config: tl.constexpr,
) -> tl.tensor:
    """Store the prefills' splits, and return how many there are."""
    first_seq, slots, record = tl.zeros_like(split_tiles), tl.zeros_like(split_tiles), capacity.first_prefill_record
    while first_seq < batch.live:
        query_tiles, max_splits = _count_splits(lengths, split_tiles, config)
        counts = query_tiles * max_splits
        slot_counts = tl.where(max_splits > 1, counts, 0)
        ends, first_slots = tl.cumsum(counts, 0), tl.cumsum(slot_counts, 0) - slot_counts
        first_indices, total, new_slots = ends - counts, tl.sum(counts), tl.sum(slot_counts)
        for first in range(0, total, config.split_block):
            place = first + tl.arange(0, config.split_block)
            seq = count_below(ends, place)
            own = gather_lengths(lengths, seq)
            index, first_slot = place - tl.gather(first_indices, seq, 0), slots + tl.gather(first_slots, seq, 0)
            split = _split_at(index, first_seq + seq, own, first_slot, split_tiles, capacity, config)
            exists = (place < total) & (split.token_count > 0)
            count = tl.minimum(tl.sum(exists.to(tl.int32)), capacity.records - record)
            rank = rank_longest_first(split, exists, config)
            queue_splits(work, record + rank, split, exists & (rank < count), batch, config)
            record += count
        slots += new_slots
        first_seq += config.seq_block
        if first_seq < batch.live:
            lengths = lengths_to_schedule(batch, first_seq + tl.arange(0, config.seq_block), config)
    return record - capacity.first_prefill_record
