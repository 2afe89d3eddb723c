"""The last launch of a step's layer: merge each token's partial results, and ready the step for the next layer."""

import triton
import triton.language as tl

from nojit_kernels.attention.triton.softmax import NO_PEAK, fold
from nojit_kernels.attention.triton.tiles import Results, Rows, finish_rows, locate_rows
from nojit_kernels.attention.triton.work import (
    FIRST_LISTED,
    MERGE_COUNT,
    MERGED_TOKEN,
    ROW_COUNT,
    TOKEN_COUNT,
    TOKEN_RECORD,
    locate_record,
    rewind_queues,
)
from nojit_kernels.attention.triton.write import blank_results
from nojit_kernels.common.triton.launch import admit_next, aligned_stride, await_previous, unspecialized

# One for each warp.
HEADS_PER_PROGRAM = tl.constexpr(4)


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor = None, other: tl.tensor = None) -> tl.tensor:
    """Load from L2. This launch starts early, when L1 may still hold what an earlier layer or step wrote."""
    return tl.load(pointer, mask, other, cache_modifier=".cg")


@triton.jit
def _merge_heads(
    token: tl.tensor,
    first_head: tl.tensor,
    listed_rows: tl.tensor,  # [row_count]
    row_count: tl.tensor,
    partial_sums: tl.tensor,
    statistics: tl.tensor,
    results: Results,
    dim_block: tl.constexpr,
    rows_in_flight: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """Fold the rows one by one in the order of their list, as `batch_invariant` needs, but load several at once."""
    head, dim = first_head + tl.arange(0, HEADS_PER_PROGRAM), tl.arange(0, dim_block)
    sums = tl.zeros([HEADS_PER_PROGRAM, dim_block], tl.float32)
    peak, total = tl.full([HEADS_PER_PROGRAM], NO_PEAK, tl.float32), tl.zeros([HEADS_PER_PROGRAM], tl.float32)
    for first in range(0, row_count, rows_in_flight):
        rows, parts = (), ()  # Triton cannot compile an annotation on these
        for at in tl.static_range(rows_in_flight):
            rows += (_load(listed_rows + first + at, first + at < row_count, 0),)  # type: ignore[assignment]
        await_previous(config)
        for at in tl.static_range(rows_in_flight):
            cell, valid = rows[at] * config.q_heads + head, (first + at < row_count) & (head < config.q_heads)
            pointers = partial_sums + cell[:, None] * config.head_dim + dim[None, :]
            parts += (  # type: ignore[assignment]
                _load(pointers, valid[:, None] & (dim < config.head_dim)[None, :], 0.0),
                _load(statistics + cell * 2, valid, NO_PEAK),
                _load(statistics + cell * 2 + 1, valid, 0.0),
            )
        for at in tl.static_range(rows_in_flight):
            sums, peak, total = fold(sums, peak, total, parts[3 * at], parts[3 * at + 1], parts[3 * at + 2])
    heads = Rows(tl.zeros_like(head), head, head < config.q_heads)
    pointers, mask = locate_rows(results.out, results.out_stride, token, heads, dim, config)
    tl.store(pointers, sums * finish_rows(results, token, heads, peak, total, config)[:, None], mask)


@unspecialized("lse", "sink")
def finish(
    out: tl.tensor,  # [token_count, q_heads, head_dim]
    lse: tl.tensor,  # [token_count, q_heads]
    sink: tl.tensor,  # [q_heads]
    work: tl.tensor,
    tokens: tl.tensor,  # [max_tokens, TOKEN_RECORD]
    partial_sums: tl.tensor,  # these two are as in `Partials`
    statistics: tl.tensor,
    out_stride: tl.int32,
    token_count: tl.int32,
    records: tl.int32,
    attend_programs: tl.int32,
    v_scale: tl.tensor,
    dim_block: tl.constexpr,
    rows_in_flight: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """`attend` admits this launch only once the schedule is complete, so that can be read before the wait."""
    admit_next(config)
    results = Results(out, aligned_stride(out_stride, out), v_scale, lse, sink)
    head_blocks: tl.constexpr = (config.q_heads + HEADS_PER_PROGRAM - 1) // HEADS_PER_PROGRAM
    merges, scheduled_tokens, one = _load(work + MERGE_COUNT), _load(work + TOKEN_COUNT), tl.arange(0, 1)
    for job in range(tl.program_id(0), merges * head_blocks, tl.num_programs(0)):
        index = job // head_blocks
        merge, first_head = tokens + index * TOKEN_RECORD, (job - index * head_blocks) * HEADS_PER_PROGRAM
        token, row_count = _load(merge + MERGED_TOKEN), _load(merge + ROW_COUNT)
        listed_rows = locate_record(work, records) + _load(merge + FIRST_LISTED)
        if row_count > 0:
            _merge_heads(
                token, first_head, listed_rows, row_count, partial_sums, statistics, results, dim_block,
                rows_in_flight, config,
            )  # fmt: skip
        elif first_head == 0:
            blank_results(out, out_stride, lse, token + one, one == 0, config)
    # A captured layer may have more rows than the step has since been refilled with.
    for token in range(scheduled_tokens + tl.program_id(0), token_count, tl.num_programs(0)):
        blank_results(out, out_stride, lse, token + one, one == 0, config)
    await_previous(config)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        rewind_queues(work, attend_programs)
