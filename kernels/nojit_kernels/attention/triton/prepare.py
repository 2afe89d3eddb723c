"""The first launch of a single call: write the new tokens, blank the rows of no sequence, and schedule `attend`."""

import triton.language as tl

from nojit_kernels.attention.triton.batch import LengthArrays, count_live, locate_tokens
from nojit_kernels.attention.triton.capacity import Capacity
from nojit_kernels.attention.triton.scheduler.balanced import SCHEDULER_PROGRAMS, schedule_balanced
from nojit_kernels.attention.triton.write import NewRows, blank_results, write_tokens
from nojit_kernels.common.triton.launch import admit_next, await_previous, unspecialized

_CLEAR_BLOCK = tl.constexpr(1024)


@unspecialized("kv_lens", "block_tables", "query_start_loc", "counts", "lse")
def prepare(
    kv_lens: tl.tensor,  # [seqs]
    block_tables: tl.tensor,  # [seqs, pages_per_seq]
    query_start_loc: tl.tensor,  # [seqs + 1]
    counts: tl.tensor,  # the live sequences, at `live_at`
    live_at: tl.constexpr,
    table_stride: tl.int32,
    token_count: tl.int32,
    seqs: tl.int32,
    longest_context: tl.int32,
    keys: tl.tensor,  # [token_count, kv_heads, head_dim], or None if the op writes nothing
    values: tl.tensor,  # likewise
    kv_cache: tl.tensor,  # see `Interleaved`
    out: tl.tensor,  # [token_count, q_heads, head_dim]
    lse: tl.tensor,  # [token_count, q_heads]
    work: tl.tensor,  # [1 + records, RECORD]
    counters: tl.tensor,  # [counter_count]; see `Partials`
    key_stride: tl.int32,
    value_stride: tl.int32,
    out_stride: tl.int32,
    num_pages: tl.int32,
    counter_count: tl.int32,
    ranges: tl.int32,  # these are a `Capacity`
    first_prefill_record: tl.int32,
    records: tl.int32,
    slots: tl.int32,
    programs: tl.int32,
    partial_rows: tl.int32,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    config: tl.constexpr,
) -> None:
    await_previous(config)
    admit_next(config)
    program = tl.program_id(0)
    batch = LengthArrays(
        kv_lens, query_start_loc, count_live(counts, live_at, seqs), seqs, token_count, longest_context
    )
    if program < SCHEDULER_PROGRAMS:
        capacity = Capacity(ranges, first_prefill_record, records, slots, programs, partial_rows)
        schedule_balanced(program, work, batch, capacity, config)
    else:
        if program == SCHEDULER_PROGRAMS:
            for first in range(0, counter_count, _CLEAR_BLOCK):
                counter = first + tl.arange(0, _CLEAR_BLOCK)
                tl.store(counters + counter, 0, counter < counter_count)
        token = (program - SCHEDULER_PROGRAMS) * config.write_tokens + tl.arange(0, config.write_tokens)
        exists, found = token < token_count, locate_tokens(batch, block_tables, table_stride, token, config)
        if config.layout.written:
            new_keys, new_values = NewRows(keys, key_stride, k_scale), NewRows(values, value_stride, v_scale)
            write_tokens(kv_cache, num_pages, new_keys, new_values, token, exists, found.page, found.slot, config)
        blank_results(out, out_stride, lse, token, exists & ~found.has_sequence, config)
