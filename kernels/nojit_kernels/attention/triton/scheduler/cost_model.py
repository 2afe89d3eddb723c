"""Choose how finely to split the longest prefill tiles, and how many programs start on decodes.

Splits of like length run in waves, and a few more than a whole wave cost another. So a model times each choice.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import Lengths
from nojit_kernels.attention.triton.capacity import Capacity
from nojit_kernels.attention.triton.scheduler.prefills import prefill_extent

MAX_SPLITS = tl.constexpr(64)
# Times were fitted on an H100. Their unit is the time of one key in a prefill's tile.
# The fixed cost of a work item, with a final result and with a partial one:
WHOLE_COST, PARTIAL_COST = tl.constexpr(100), tl.constexpr(400)
# To begin a merge, and to read one split in it: by one program, or by several.
MERGE_COST, READ_COST_ALONE, READ_COST_SHARED = tl.constexpr(80), tl.constexpr(80), tl.constexpr(30)
# One key of a decode: at best, and for each byte of an element when all programs wait for memory.
DECODE_COST, CROWDED_DECODE_COST = tl.constexpr(0.85), tl.constexpr(0.8)


class Load(NamedTuple):
    """A batch's work for one KV head."""

    # An upper bound.
    prefill_tiles: tl.tensor
    decode_tiles: tl.tensor
    ranges: tl.tensor


class _LongTiles(NamedTuple):
    """The query tiles with over half the KV tiles of the longest. Their lengths are taken to be spread evenly."""

    number: tl.tensor
    # In KV tiles: the longest, its lead over the shortest, and the sum of all the other query tiles.
    longest: tl.tensor
    spread: tl.tensor
    others: tl.tensor


@triton.jit
def _long_tiles(lengths: Lengths, longest: tl.tensor, load: Load, config: tl.constexpr) -> _LongTiles:
    query_tiles, last = prefill_extent(lengths, config)
    first = last
    if config.causal:
        past = tl.maximum(lengths.kv_len - lengths.q_len, 0)
        first = tl.minimum(tl.cdiv(past + config.tile_tokens, config.kv_tokens), last)
    each = tl.where(2 * last > longest, query_tiles, 0).to(tl.float32)
    number = tl.sum(each)
    spread = 2 * longest - tl.sum(each * (first + last)) / number
    return _LongTiles(number, longest, spread, load.prefill_tiles - tl.sum(each * last))


@triton.jit
def _waves(items: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Return `cdiv` of whole floats, whose division on a GPU is not exact."""
    return tl.ceil((items - 0.5) / programs)


@triton.jit
def _missing_tiles(long: _LongTiles, items_after: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Estimate how much shorter than a full split an item is. Only a tile's last split is short, and those go last."""
    return long.spread * tl.maximum(1 - items_after / (long.number * config.kv_heads), 0)


@triton.jit
def _time_with_decodes(
    prefill_time: tl.tensor, load: Load, decode_programs: tl.tensor, capacity: Capacity, config: tl.constexpr
) -> tl.tensor:
    """Estimate the finish time when `decode_programs` begin on decodes, and the rest join after `prefill_time`."""
    per_tile = DECODE_COST + load.ranges * (PARTIAL_COST / config.kv_tokens) / tl.maximum(load.decode_tiles, 1)
    full_rate = capacity.programs / tl.maximum(per_tile, CROWDED_DECODE_COST * (16 // config.cache_vector))
    done = prefill_time * tl.minimum(decode_programs / per_tile, full_rate)
    return prefill_time + tl.maximum(load.decode_tiles * config.kv_heads - done, 0) / full_rate


@triton.jit
def _fastest_choice(
    long: _LongTiles, load: Load, decode_programs: tl.tensor, capacity: Capacity, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Time each number of splits twice: beside `decode_programs`, and beside only those that its waves can spare."""
    choice = tl.arange(0, 2 * MAX_SPLITS)
    splits = choice // 2 + 1
    split_tiles = tl.cdiv(long.longest, splits)
    items = tl.floor((long.number * splits + long.others / split_tiles) * config.kv_heads)
    needed = tl.where(choice % 2 == 0, 1, _waves(items, _waves(items, capacity.programs)))
    programs = tl.maximum(capacity.programs - decode_programs, needed)

    waves, overhead = _waves(items, programs), tl.where(splits > 1, PARTIAL_COST, WHOLE_COST) / config.kv_tokens
    full_item = split_tiles + overhead
    # The program that opens the last wave has had an item of each earlier one.
    earlier_waves = (waves - 1) * (full_item - _missing_tiles(long, items - waves * programs / 2, config))
    all_waves = earlier_waves + full_item - _missing_tiles(long, items - (waves - 1) * programs, config)
    all_tiles = (long.number * (long.longest - long.spread / 2) + long.others) * config.kv_heads
    mean_time = (all_tiles + items * overhead) / programs
    with_decodes = _time_with_decodes(mean_time, load, capacity.programs - programs, capacity, config)
    time = tl.maximum(tl.maximum(full_item, all_waves), with_decodes)
    read: tl.constexpr = READ_COST_SHARED if config.hopper or config.step else READ_COST_ALONE
    time += tl.where(splits > 1, MERGE_COST + read * splits, 0) / config.kv_tokens

    # A tile with several splits has fewer than twice as many as it has full ones.
    fits = (splits == 1) | (long.number * splits + 2 * long.others / split_tiles <= capacity.slots)
    order = tl.where(fits, time, float("inf")).to(tl.int32, bitcast=True).to(tl.int64)
    best = tl.min(order << 32 | (splits << 16 | programs.to(tl.int32))).to(tl.int32)
    return tl.cdiv(long.longest, best >> 16), capacity.programs - (best & 0xFFFF)


@triton.jit
def choose_prefill_splits(
    lengths: Lengths, load: Load, decode_programs: tl.tensor, capacity: Capacity, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the most KV tiles in a split, and the programs that start on decodes: `decode_programs`, or fewer.

    `lengths` need only include the longest prefill.
    """
    query_tiles, kv_tiles = prefill_extent(lengths, config)
    split_tiles = tl.max(tl.where(query_tiles > 0, kv_tiles, 1))
    if split_tiles > 2 * PARTIAL_COST // config.kv_tokens:  # or no split could pay
        long = _long_tiles(lengths, split_tiles, load, config)
        split_tiles, decode_programs = _fastest_choice(long, load, decode_programs, capacity, config)
    return split_tiles, decode_programs
