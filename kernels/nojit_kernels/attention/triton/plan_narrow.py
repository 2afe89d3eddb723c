"""Lay the KV tiles of all narrow sequences end to end, and cut them into runs of equal length.

A long sequence spans several runs and short ones share a run, so no mix of lengths leaves programs idle.
"""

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

_BLOCK = tl.constexpr(128)  # runs that are planned at once
# What merging a piece costs, in KV tiles.
_MERGE_COST = tl.constexpr(0.05)
# A run with fewer keys spends most of its time on starting and merging.
_SHORT_KEYS = tl.constexpr(512)


@triton.jit
def narrow_tiles(lengths: Lengths, config: tl.constexpr) -> tl.tensor:
    """Each sequence's length in the line: its KV tiles, and then the cost of starting on the next."""
    _, count = kv_tile_range(lengths.kv_len - lengths.q_len, lengths.kv_len, config)
    return tl.where((lengths.q_len > 0) & (lengths.q_len <= config.narrow_tokens), count + config.start_tiles, 0)


@triton.jit
def run_length(line: tl.tensor, runs: tl.tensor) -> tl.tensor:
    """For at most so many runs. Merging n pieces takes time in proportion to n, so the least grows as a root."""
    return tl.maximum(tl.cdiv(line, runs), tl.sqrt(line * _MERGE_COST).to(tl.int32) + 1)


@triton.jit
def run_length_beside_wide(line: tl.tensor, starters: tl.tensor, room: Room, config: tl.constexpr) -> tl.tensor:
    """Short runs fill the gaps. Very short ones are worth having only if each has a program to start on it."""
    one_each = tl.cdiv(line, tl.maximum(starters // config.kv_heads, 1))
    return tl.maximum(run_length(line, room.runs), tl.minimum(one_each, _SHORT_KEYS // config.kv_tokens))


@triton.jit
def _piece_in_run(
    run: tl.tensor,
    seq: tl.tensor,
    lengths: Lengths,
    end: tl.tensor,
    rank: tl.tensor,
    run_tiles: tl.tensor,
    line: tl.tensor,
    room: Room,
    config: tl.constexpr,
) -> Piece:
    """`end` is where the sequence ends in the line, and `rank` counts the narrow sequences before it."""
    position = lengths.kv_len - lengths.q_len
    first_tile, tiles = kv_tile_range(position, lengths.kv_len, config)
    keys_end = end - config.start_tiles
    begin, run_end = keys_end - tiles, tl.minimum((run + 1) * run_tiles, line)
    first_run, has_keys = begin // run_tiles, run * run_tiles < keys_end
    return Piece(
        lengths.first_token,
        # A run may open on no more than the cost of starting. That piece has no rows.
        tl.where(has_keys, lengths.q_len, 0),
        seq,
        position,
        tl.where(has_keys, (first_tile + tl.maximum(run * run_tiles - begin, 0)) * config.kv_tokens, 0),
        tl.where(
            has_keys,
            tl.minimum((first_tile + tl.minimum(run_end - begin, tiles)) * config.kv_tokens, lengths.kv_len),
            0,
        ),
        tl.where(end < run_end, room.runs + rank + 1, 0),
        run - first_run,
        tl.where(has_keys, (keys_end - 1) // run_tiles - first_run + 1, 1),
        # At most one split sequence starts in a run, and it has ended by the run in which the next starts.
        first_run * (2 * config.narrow_tokens),
        first_run,
    )


@triton.jit
def plan_narrow(
    run_tiles: tl.tensor, line: tl.tensor, lengths: Lengths, work: tl.tensor, batch: LengthArrays, room: Room,
    config: tl.constexpr,
) -> None:  # fmt: skip
    """A piece begins with a sequence, with a run, or with both. `lengths` are those of the first block."""
    first_seq = tl.zeros_like(line)
    tiles_before, seqs_before = first_seq, first_seq
    while tiles_before < line:
        tiles = narrow_tiles(lengths, config)
        # One scan counts both: the sequences in its upper half.
        counted = tl.cumsum(tiles.to(tl.int64) + ((tiles > 0).to(tl.int64) << 32), 0)
        end, rank = tiles_before + counted.to(tl.int32), seqs_before + (counted >> 32).to(tl.int32) - 1
        seq = first_seq + tl.arange(0, config.seq_block)
        piece = _piece_in_run((end - tiles) // run_tiles, seq, lengths, end, rank, run_tiles, line, room, config)
        store_pieces(work, room.runs + rank, piece, tiles > 0)
        tiles_after = line
        if batch.live > config.seq_block:
            tiles_after = tl.minimum(tl.max(end), line)
        for first in range(0, tl.cdiv(line, run_tiles), _BLOCK):
            run = first + tl.arange(0, _BLOCK)
            run_begin = run * run_tiles
            at = count_below(end, run_begin)
            own, own_end, own_rank = gather_lengths(lengths, at), tl.gather(end, at, 0), tl.gather(rank, at, 0)
            opening = _piece_in_run(run, first_seq + at, own, own_end, own_rank, run_tiles, line, room, config)
            store_pieces(work, run, opening, (run_begin >= tiles_before) & (run_begin < tiles_after))
        tiles_before, first_seq = tiles_after, first_seq + config.seq_block
        if tiles_before < line:
            seqs_before = tl.max(rank) + 1
            lengths = read_lengths(batch, first_seq + tl.arange(0, config.seq_block))
