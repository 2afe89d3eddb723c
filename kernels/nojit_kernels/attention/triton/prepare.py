"""The first launch: write the new tokens, blank the rows of no sequence, and plan the second launch."""

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import LengthArrays, find_sequences, read_lengths
from nojit_kernels.attention.triton.plan import PLANNERS, plan
from nojit_kernels.attention.triton.quantize import quantize
from nojit_kernels.attention.triton.queues import Room
from nojit_kernels.common.triton.launch import admit_next, aligned_stride, await_previous

_BLANK_BLOCK = tl.constexpr(1024)


@triton.jit
def _blank_rows(rows: tl.tensor, blank: tl.tensor, width: tl.constexpr, value: tl.constexpr) -> None:
    for first in range(0, width, _BLANK_BLOCK):
        column = first + tl.arange(0, _BLANK_BLOCK)[None, :]
        tl.store(rows[:, None] + column, value, blank[:, None] & (column < width))


@triton.jit
def _load_new(
    rows: tl.tensor, head: tl.tensor, lane: tl.tensor, mask: tl.tensor, scale: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """[tokens, heads, lanes] as the cache holds them, with zeros for its padding."""
    mask &= (head < config.kv_heads) & (lane < config.head_dim)
    new = tl.load(rows[:, None, None] + (head * config.head_dim + lane), mask, other=0)
    if config.quantize_on_write:
        new = quantize(new, scale, config)
    return new


@triton.jit
def _write_tokens(
    kv_cache: tl.tensor,
    page: tl.tensor,
    position: tl.tensor,
    key_rows: tl.tensor,
    value_rows: tl.tensor,
    exists: tl.tensor,
    writes: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    config: tl.constexpr,
) -> None:
    """The loads need only `exists`, so they do not wait for the page table."""
    slot = page.to(tl.int64) * config.page_size + position % config.page_size
    slot_start = kv_cache + slot[:, None, None] * (config.slot_heads * 2 * config.lanes)
    for first_head in range(0, config.slot_heads, config.write_heads):
        head = first_head + tl.arange(0, config.write_heads)[None, :, None]
        lane = tl.arange(0, config.lanes)[None, None, :]
        key = _load_new(key_rows, head, lane, exists[:, None, None], k_scale, config)
        value = _load_new(value_rows, head, lane, exists[:, None, None], v_scale, config)
        mask = writes[:, None, None] & (head < config.slot_heads)
        tl.store(slot_start + (head * 2 * config.lanes + lane), key, mask)
        tl.store(slot_start + ((head * 2 + 1) * config.lanes + lane), value, mask)


@triton.jit(
    do_not_specialize=[
        "kv_lens", "block_tables", "query_start_loc", "counts", "lse", "key_stride", "value_stride",
        "table_stride", "out_stride", "tokens", "seqs", "longest_context", "num_pages",
        "runs", "first_wide_record", "records", "slots", "programs", "counter_count",
    ]
)  # fmt: skip
def prepare(
    keys: tl.tensor,
    values: tl.tensor,
    kv_cache: tl.tensor,
    kv_lens: tl.tensor,
    block_tables: tl.tensor,
    query_start_loc: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    work: tl.tensor,
    counters: tl.tensor,
    key_stride: tl.int32,
    value_stride: tl.int32,
    table_stride: tl.int32,
    out_stride: tl.int32,
    tokens: tl.int32,
    seqs: tl.int32,
    longest_context: tl.int32,
    num_pages: tl.int32,
    runs: tl.int32,
    first_wide_record: tl.int32,
    records: tl.int32,
    slots: tl.int32,
    programs: tl.int32,
    counter_count: tl.int32,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    live_at: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """`counts[live_at]` sequences are live. An op that writes nothing has no `keys` and no `values`."""
    await_previous(config)
    admit_next(config)
    live = seqs if counts is None else tl.minimum(tl.load(counts + live_at), seqs)
    batch = LengthArrays(kv_lens, query_start_loc, live, seqs, tokens, longest_context)
    if tl.program_id(0) < PLANNERS:
        room = Room(runs, first_wide_record, records, slots, programs, counter_count)
        plan(tl.program_id(0), work, counters, batch, room, config)
    else:
        token = (tl.program_id(0) - PLANNERS) * config.write_tokens + tl.arange(0, config.write_tokens)
        seq = token if query_start_loc is None else find_sequences(batch, token, config)
        start, q_len, kv_len = read_lengths(batch, seq)
        exists, owned = token < tokens, (token >= start) & (token < start + q_len)
        if keys is not None:
            position = kv_len - q_len + token - start
            entry = block_tables + seq.to(tl.int64) * table_stride + position // config.page_size
            page = tl.load(entry, owned & (position >= 0), other=-1)
            key_rows = keys + token * aligned_stride(key_stride, keys)
            value_rows = values + token * aligned_stride(value_stride, values)
            writes = (page >= 0) & (page < num_pages)
            _write_tokens(kv_cache, page, position, key_rows, value_rows, exists, writes, k_scale, v_scale, config)
        blank = exists & ~owned
        _blank_rows(out + token * aligned_stride(out_stride, out), blank, config.q_heads * config.head_dim, 0.0)
        if lse is not None:
            _blank_rows(lse + token.to(tl.int64) * config.q_heads, blank, config.q_heads, -float("inf"))
