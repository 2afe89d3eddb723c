"""Cut wide sequences into tiles of queries, split those that have too many keys, and queue the longest first."""

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import (
    LengthArrays,
    Lengths,
    count_below,
    gather_lengths,
    kv_tile_range,
    read_lengths,
)
from nojit_kernels.attention.triton.queues import Piece, Room, store_pieces


@triton.jit
def wide_extent(lengths: Lengths, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's query tiles, none if it is narrow, and the most KV tiles that one of them reads."""
    span = lengths.kv_len
    if config.window:
        span = tl.minimum(span, config.window + config.wide_tokens + config.kv_tokens - 2)
    query_tiles = tl.where(lengths.q_len > config.narrow_tokens, tl.cdiv(lengths.q_len, config.wide_tokens), 0)
    return query_tiles, tl.maximum(tl.cdiv(span, config.kv_tokens), 1)


@triton.jit
def _cut(lengths: Lengths, share: tl.tensor, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's query tiles, and the pieces that are set aside for each."""
    query_tiles, kv_tiles = wide_extent(lengths, config)
    return query_tiles, tl.cdiv(kv_tiles, share)


@triton.jit
def _describe(
    index: tl.tensor,
    seq: tl.tensor,
    lengths: Lengths,
    first_slot: tl.tensor,
    share: tl.tensor,
    room: Room,
    config: tl.constexpr,
) -> Piece:
    """The piece of each `index` within its sequence. The last tile, which has the most keys, comes first."""
    query_tiles, set_aside = _cut(lengths, share, config)
    split = index % set_aside
    offset = (query_tiles - 1 - index // set_aside) * config.wide_tokens
    token_count = tl.minimum(lengths.q_len - offset, config.wide_tokens)
    position = lengths.kv_len - lengths.q_len + offset
    first_tile, kv_tiles = kv_tile_range(position, position + token_count, config)
    splits = tl.cdiv(kv_tiles, share)
    first_tile += split * share
    slot = first_slot + index - split
    return Piece(
        lengths.first_token + offset,
        tl.where(split < splits, token_count, 0),
        seq,
        position,
        first_tile * config.kv_tokens,
        tl.minimum((first_tile + tl.minimum(share, kv_tiles)) * config.kv_tokens, position + token_count),
        tl.zeros_like(index),
        split,
        splits,
        room.runs * (2 * config.narrow_tokens) + slot * config.slot_tokens,
        room.runs + slot,
    )


@triton.jit
def _rank(piece: Piece, exists: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Each piece's place, about longest first: a counting sort into eight lengths, whose counts share a word.

    A count overflows its byte only if it is of all 256 pieces, and then no piece reads the next.
    """
    tiles = tl.where(exists, tl.maximum(piece.kv_end - piece.kv_begin - 1, 0) // config.kv_tokens, 0)
    shift = (7 - (tiles * (7.99 / (tl.max(tiles) + 0.001))).to(tl.int64)) * 8
    ticket = exists.to(tl.int64) << shift
    # The product sums the counts of all longer classes into each byte.
    places = tl.sum(ticket) * 0x0101010101010100 + tl.cumsum(ticket, 0) - ticket
    return ((places >> shift) & 0xFF).to(tl.int32)


@triton.jit
def plan_wide(
    share: tl.tensor, lengths: Lengths, work: tl.tensor, batch: LengthArrays, room: Room, config: tl.constexpr
) -> tl.tensor:
    """`share` is the most KV tiles for a piece, and `lengths` the first block's. Returns the number of pieces."""
    first_seq, slots, record = tl.zeros_like(share), tl.zeros_like(share), room.first_wide_record
    while first_seq < batch.live:
        query_tiles, set_aside = _cut(lengths, share, config)
        # A slot has partial rows for one piece of a split tile.
        counts = query_tiles * set_aside
        slot_counts = tl.where(set_aside > 1, counts, 0)
        ends, first_slots = tl.cumsum(counts, 0), tl.cumsum(slot_counts, 0) - slot_counts
        first_indices, total, new_slots = ends - counts, tl.sum(counts), tl.sum(slot_counts)
        for first in range(0, total, config.piece_block):
            place = tl.arange(0, config.piece_block)
            seq = count_below(ends, first + place)
            own = gather_lengths(lengths, seq)
            index, first_slot = first + place - tl.gather(first_indices, seq, 0), slots + tl.gather(first_slots, seq, 0)
            piece = _describe(index, first_seq + seq, own, first_slot, share, room, config)
            exists = (first + place < total) & (piece.token_count > 0)
            count = tl.minimum(tl.sum(exists.to(tl.int32)), room.records - record)
            rank = _rank(piece, exists, config)
            store_pieces(work, record + rank, piece, exists & (rank < count))
            record += count
        slots += new_slots
        first_seq += config.seq_block
        if first_seq < batch.live:
            lengths = read_lengths(batch, first_seq + tl.arange(0, config.seq_block))
    return record - room.first_wide_record
