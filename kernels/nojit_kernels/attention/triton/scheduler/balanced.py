"""Weigh a batch's decodes and prefills, and cut both so that all programs end at about the same time."""

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import LengthArrays, Lengths
from nojit_kernels.attention.triton.capacity import Capacity
from nojit_kernels.attention.triton.scheduler.cost_model import Load, choose_prefill_splits
from nojit_kernels.attention.triton.scheduler.decodes import (
    decode_tiles,
    range_tiles_alone,
    range_tiles_beside_prefills,
    schedule_decodes,
)
from nojit_kernels.attention.triton.scheduler.prefills import prefill_extent, schedule_prefills
from nojit_kernels.attention.triton.scheduler.spans import SpanTable, lengths_to_schedule
from nojit_kernels.attention.triton.work import open_queues

SCHEDULER_PROGRAMS = tl.constexpr(2)


@triton.jit
def _prefill_tiles(lengths: Lengths, config: tl.constexpr) -> tl.tensor:
    """Return an upper bound. It grows as the square of a length, which int32 might not hold."""
    query_tiles, kv_tiles = prefill_extent(lengths, config)
    return query_tiles.to(tl.float32) * kv_tiles


@triton.jit
def _longer_prefill(one: Lengths, other: Lengths, config: tl.constexpr) -> Lengths:
    """Return, in each lane, the prefill with more keys."""
    takes = (other.q_len > config.decode_tokens) & ((one.q_len <= config.decode_tokens) | (other.kv_len > one.kv_len))
    return Lengths(one.first_token, tl.where(takes, other.q_len, one.q_len), tl.where(takes, other.kv_len, one.kv_len))


@triton.jit
def schedule_balanced(
    program: tl.tensor, work: tl.tensor, batch: LengthArrays | SpanTable, capacity: Capacity, config: tl.constexpr
) -> None:
    """Both programs weigh the batch alike. Program 0 then queues the prefills, and program 1 the decodes."""
    block = tl.arange(0, config.seq_block)
    lengths = lengths_to_schedule(batch, block, config)
    each_decode, each_prefill, longest = decode_tiles(lengths, config), _prefill_tiles(lengths, config), lengths
    for first_seq in range(config.seq_block, batch.live, config.seq_block):
        more = lengths_to_schedule(batch, first_seq + block, config)
        each_decode += decode_tiles(more, config)
        each_prefill += _prefill_tiles(more, config)
        longest = _longer_prefill(longest, more, config)
    # No sequence starts after the last.
    decodes, prefills = tl.maximum(tl.sum(each_decode) - config.start_tiles, 0), tl.sum(each_prefill)

    range_tiles = range_tiles_alone(decodes, capacity.ranges // config.ranges_per_program)
    decode_programs = capacity.programs
    if prefills > 0:
        # Decodes wait for memory and prefills for the matrix units, so some programs start on each kind.
        weighed = decodes * (config.decode_percent / 100)
        decode_programs = (capacity.programs * weighed / (weighed + prefills) + 0.5).to(tl.int32)
        range_tiles = range_tiles_beside_prefills(decodes, decode_programs, capacity, config)
    if program > 0:
        schedule_decodes(range_tiles, decodes, lengths, work, batch, capacity, config)
    else:
        ranges, splits = tl.cdiv(decodes, range_tiles), tl.zeros_like(decodes)
        if prefills > 0:
            load = Load(prefills, decodes.to(tl.float32), ranges)
            split_tiles, decode_programs = choose_prefill_splits(longest, load, decode_programs, capacity, config)
            splits = schedule_prefills(split_tiles, lengths, work, batch, capacity, config)
        open_queues(work, ranges, splits, decode_programs, capacity, config)
