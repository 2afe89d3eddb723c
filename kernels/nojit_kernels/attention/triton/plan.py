"""Weigh a batch on the device, and decide how finely to cut it. Work is counted in KV tiles of one KV head."""

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import LengthArrays, Lengths, read_lengths
from nojit_kernels.attention.triton.plan_cut import Load, choose_cut
from nojit_kernels.attention.triton.plan_narrow import narrow_tiles, plan_narrow, run_length, run_length_beside_wide
from nojit_kernels.attention.triton.plan_wide import plan_wide, wide_extent
from nojit_kernels.attention.triton.queues import Room, open_queues

PLANNERS = tl.constexpr(2)
_CLEAR_BLOCK = tl.constexpr(1024)


@triton.jit
def _wide_tiles(lengths: Lengths, config: tl.constexpr) -> tl.tensor:
    """At most. It grows as the square of a length, which int32 might not hold."""
    query_tiles, kv_tiles = wide_extent(lengths, config)
    return query_tiles.to(tl.float32) * kv_tiles


@triton.jit
def _longer(one: Lengths, other: Lengths, config: tl.constexpr) -> Lengths:
    """At each place, the wide sequence with more keys."""
    takes = (other.q_len > config.narrow_tokens) & ((one.q_len <= config.narrow_tokens) | (other.kv_len > one.kv_len))
    return Lengths(one.first_token, tl.where(takes, other.q_len, one.q_len), tl.where(takes, other.kv_len, one.kv_len))


@triton.jit
def plan(
    planner: tl.tensor, work: tl.tensor, counters: tl.tensor, batch: LengthArrays, room: Room, config: tl.constexpr
) -> None:
    """Both planners weigh the batch alike. One then queues the narrow pieces, and the other the wide."""
    block = tl.arange(0, config.seq_block)
    lengths = read_lengths(batch, block)
    each_narrow, each_wide, longest = narrow_tiles(lengths, config), _wide_tiles(lengths, config), lengths
    for first_seq in range(config.seq_block, batch.live, config.seq_block):
        more = read_lengths(batch, first_seq + block)
        each_narrow, each_wide = each_narrow + narrow_tiles(more, config), each_wide + _wide_tiles(more, config)
        longest = _longer(longest, more, config)
    # The last sequence has no other to start on.
    narrow, wide = tl.maximum(tl.sum(each_narrow) - config.start_tiles, 0), tl.sum(each_wide)

    # Alone, narrow work is one run for each program.
    run_tiles, starters = run_length(narrow, room.runs // config.runs_per_program), room.programs
    if wide > 0:
        # Narrow pieces wait for memory and wide ones for the matrix units, so some programs start on each kind.
        weighed = narrow * (config.narrow_percent / 100)
        starters = (room.programs * weighed / (weighed + wide) + 0.5).to(tl.int32)
        run_tiles = run_length_beside_wide(narrow, starters, room, config)
    if planner > 0:
        plan_narrow(run_tiles, narrow, lengths, work, batch, room, config)
    else:
        for first in range(0, room.counters, _CLEAR_BLOCK):
            counter = first + tl.arange(0, _CLEAR_BLOCK)
            tl.store(counters + counter, 0, counter < room.counters)
        runs, pieces = tl.cdiv(narrow, run_tiles), tl.zeros_like(narrow)
        if wide > 0:
            share, starters = choose_cut(longest, Load(wide, narrow.to(tl.float32), runs), starters, room, config)
            pieces = plan_wide(share, lengths, work, batch, room, config)
        open_queues(work, runs, pieces, starters, room, config)
