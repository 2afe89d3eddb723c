"""Choose how to split the longest wide tiles, and how many programs start on narrow work.

Pieces of like length run in waves, and a few more than a whole wave cost another. So a model times each choice.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import Lengths
from nojit_kernels.attention.triton.plan_wide import wide_extent
from nojit_kernels.attention.triton.queues import Room

_MOST_SPLITS = tl.constexpr(64)
# Times are in keys of a wide piece, and were fitted on an H100. What a piece adds, whole and split:
_WHOLE, _SPLIT = tl.constexpr(100), tl.constexpr(400)
# To begin a merge, and to read a piece: alone, or shared out as Hopper's loop does.
_MERGE, _READ_ALONE, _READ_SHARED = tl.constexpr(80), tl.constexpr(80), tl.constexpr(30)
# A narrow key: at best, and for each byte of an element when all programs wait for memory.
_NARROW, _NARROW_CROWDED = tl.constexpr(0.85), tl.constexpr(0.8)


class Load(NamedTuple):
    """A batch's work for one KV head, in KV tiles. The wide is at most so much."""

    wide: tl.tensor
    narrow: tl.tensor
    runs: tl.tensor


class _Long(NamedTuple):
    """The query tiles with over half the KV tiles of the longest. Their lengths are taken to fall evenly."""

    tiles: tl.tensor
    longest: tl.tensor
    fall: tl.tensor
    # The KV tiles of all other query tiles.
    rest: tl.tensor


@triton.jit
def _long_tiles(lengths: Lengths, longest: tl.tensor, load: Load, config: tl.constexpr) -> _Long:
    query_tiles, last = wide_extent(lengths, config)
    past = tl.maximum(lengths.kv_len - lengths.q_len, 0)
    first = tl.minimum(tl.cdiv(past + config.wide_tokens, config.kv_tokens), last)
    each = tl.where(2 * last > longest, query_tiles, 0).to(tl.float32)
    tiles = tl.sum(each)
    return _Long(tiles, longest, 2 * longest - tl.sum(each * (first + last)) / tiles, load.wide - tl.sum(each * last))


@triton.jit
def _rounds(count: tl.tensor, at_once: tl.tensor) -> tl.tensor:
    """`cdiv` for whole floats, whose division on a GPU is not exact."""
    return tl.ceil((count - 0.5) / at_once)


@triton.jit
def _shortfall(long: _Long, behind: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Of the item that has so many `behind` it in the queue. Only a tile's last piece is short, and those come last."""
    return long.fall * tl.maximum(1 - behind / (long.tiles * config.kv_heads), 0)


@triton.jit
def _with_narrow(busy: tl.tensor, load: Load, starters: tl.tensor, room: Room, config: tl.constexpr) -> tl.tensor:
    """When all is done, if `starters` do narrow work while the others are `busy`, and then all do."""
    each = _NARROW + load.runs * (_SPLIT / config.kv_tokens) / tl.maximum(load.narrow, 1)
    rate = room.programs / tl.maximum(each, _NARROW_CROWDED * (16 // config.cache_vector))
    return busy + tl.maximum(load.narrow * config.kv_heads - busy * tl.minimum(starters / each, rate), 0) / rate


@triton.jit
def _quickest(
    long: _Long, load: Load, fair: tl.tensor, room: Room, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each number of splits is tried twice: with `fair` starters, and with only those that its waves can spare."""
    choice = tl.arange(0, 2 * _MOST_SPLITS)
    splits = choice // 2 + 1
    share = tl.cdiv(long.longest, splits)
    items = tl.floor((long.tiles * splits + long.rest / share) * config.kv_heads)
    needed = tl.where(choice % 2 == 0, 1, _rounds(items, _rounds(items, room.programs)))
    programs = tl.maximum(room.programs - fair, needed)

    waves, added = _rounds(items, programs), tl.where(splits > 1, _SPLIT, _WHOLE) / config.kv_tokens
    # The program that opens the last wave has had a piece of each earlier one.
    earlier = (waves - 1) * (share + added - _shortfall(long, items - waves * programs / 2, config))
    in_waves = earlier + share + added - _shortfall(long, items - (waves - 1) * programs, config)
    busy = ((long.tiles * (long.longest - long.fall / 2) + long.rest) * config.kv_heads + items * added) / programs
    time = tl.maximum(
        tl.maximum(share + added, in_waves), _with_narrow(busy, load, room.programs - programs, room, config)
    )
    read: tl.constexpr = _READ_SHARED if config.hopper else _READ_ALONE
    time += tl.where(splits > 1, _MERGE + read * splits, 0) / config.kv_tokens

    # A split tile has fewer than twice as many pieces as whole shares.
    fits = (splits == 1) | (long.tiles * splits + 2 * long.rest / share <= room.slots)
    order = tl.where(fits, time, float("inf")).to(tl.int32, bitcast=True).to(tl.int64)
    best = tl.min(order << 32 | (splits << 16 | programs.to(tl.int32))).to(tl.int32)
    return tl.cdiv(long.longest, best >> 16), room.programs - (best & 0xFFFF)


@triton.jit
def choose_cut(
    lengths: Lengths, load: Load, fair: tl.tensor, room: Room, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The most KV tiles for a piece, and the programs that start on narrow work: their `fair` number, or fewer.

    `lengths` need only include the longest wide sequence.
    """
    query_tiles, kv_tiles = wide_extent(lengths, config)
    share, starters = tl.max(tl.where(query_tiles > 0, kv_tiles, 1)), fair
    if share > 2 * _SPLIT // config.kv_tokens:  # or no split could pay
        share, starters = _quickest(_long_tiles(lengths, share, load, config), load, fair, room, config)
    return share, starters
