"""Weigh a batch on the device, and decide how finely to cut it. Work is counted in KV tiles of one KV head."""

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import Batch, Lengths, read_lengths
from nojit_kernels.attention.triton.plan_narrow import narrow_tiles, plan_narrow, run_length
from nojit_kernels.attention.triton.plan_wide import plan_wide, wide_extent
from nojit_kernels.attention.triton.queues import Room, open_queues

PLANNERS = tl.constexpr(2)
_CLEAR_BLOCK = tl.constexpr(1024)
# Once every program has a piece, a cut only evens out the ends. That pays for its merge if it leaves so many keys.
_FINE_KEYS = tl.constexpr(2048)


@triton.jit
def _wide_tiles(lengths: Lengths, config: tl.constexpr) -> tl.tensor:
    """At most. It grows as the square of a length, which int32 might not hold."""
    query_tiles, kv_tiles = wide_extent(lengths, config)
    return query_tiles.to(tl.float32) * kv_tiles


@triton.jit
def plan(
    planner: tl.tensor, work: tl.tensor, counters: tl.tensor, batch: Batch, room: Room, config: tl.constexpr
) -> None:
    """Both planners weigh the batch alike. One then queues the narrow pieces, and the other the wide."""
    block = tl.arange(0, config.seq_block)
    lengths = read_lengths(batch, block)
    each_narrow, each_wide = narrow_tiles(lengths, config), _wide_tiles(lengths, config)
    for first_seq in range(config.seq_block, batch.live, config.seq_block):
        more = read_lengths(batch, first_seq + block)
        each_narrow, each_wide = each_narrow + narrow_tiles(more, config), each_wide + _wide_tiles(more, config)
    # The last sequence has no other to start on.
    narrow, wide = tl.maximum(tl.sum(each_narrow) - config.start_tiles, 0), tl.sum(each_wide)

    run_tiles = run_length(narrow, wide > 0, room, config)
    if planner > 0:
        plan_narrow(run_tiles, narrow, lengths, work, batch, room, config)
    else:
        for first in range(0, room.counters, _CLEAR_BLOCK):
            counter = first + tl.arange(0, _CLEAR_BLOCK)
            tl.store(counters + counter, 0, counter < room.counters)
        weighed = narrow * (config.narrow_percent / 100)
        pieces = tl.zeros_like(narrow)
        if wide > 0:
            load = (weighed + wide) * config.kv_heads / room.programs
            share = tl.maximum(load / config.wide_pieces_per_program, tl.minimum(load, _FINE_KEYS / config.kv_tokens))
            # Rounded up, since the scratch has room for so many shares and no more.
            pieces = plan_wide(tl.minimum(share * 1.0001, 2.0**30).to(tl.int32) + 1, lengths, work, batch, room, config)
        # Narrow pieces wait for memory and wide ones for the matrix units, so some programs start on each kind.
        narrow_programs = (room.programs * weighed / tl.maximum(weighed + wide, 1.0) + 0.5).to(tl.int32)
        open_queues(work, tl.cdiv(narrow, run_tiles), pieces, narrow_programs, room, config)
