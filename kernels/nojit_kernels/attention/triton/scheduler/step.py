"""The five launches that schedule a step, in their order."""

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import LengthArrays, count_live, locate_tokens, position_of, read_lengths
from nojit_kernels.attention.triton.capacity import Capacity
from nojit_kernels.attention.triton.scheduler.balanced import schedule_balanced
from nojit_kernels.attention.triton.scheduler.invariant import schedule_invariant
from nojit_kernels.attention.triton.scheduler.merge_lists import list_partial_rows
from nojit_kernels.attention.triton.scheduler.prefixes import Sharing, Tables, shared_end, sort_key
from nojit_kernels.attention.triton.scheduler.spans import Span, SpanTable, store_spans
from nojit_kernels.attention.triton.scheduler.tree import Budget, share_prefixes
from nojit_kernels.attention.triton.work import (
    PAGE,
    RECORD,
    SLOT,
    SPAN_COUNT,
    TOKEN_COUNT,
    TOKEN_RECORD,
    WHOLE,
    locate_record,
)
from nojit_kernels.common.triton.launch import admit_next, await_previous, unspecialized

_COPY_BLOCK = tl.constexpr(1024)
# So far below 0 that no offset into a sequence reaches a sorted token.
_UNSORTED = tl.constexpr(-(2**30))
_INDEX_ARRAYS = ("kv_lens", "block_tables", "query_start_loc", "counts")


@triton.jit
def _begin(config: tl.constexpr) -> None:
    """Wait first, so that when a launch starts, all but the one before it are complete. `attend` relies on that."""
    await_previous(config)
    admit_next(config)


@unspecialized(*_INDEX_ARRAYS)
def sort_sequences(
    kv_lens: tl.tensor,  # [seqs]
    block_tables: tl.tensor,  # [seqs, pages_per_seq]
    query_start_loc: tl.tensor,  # [seqs + 1]
    counts: tl.tensor,  # the live sequences, at `live_at`
    live_at: tl.constexpr,
    table_stride: tl.int32,
    token_count: tl.int32,
    seqs: tl.int32,
    longest_context: tl.int32,
    unit_keys: tl.int32,
    tile_tokens: tl.int32,
    step_tables: tl.tensor,  # [max_seqs, max_pages_per_seq]
    step_table_stride: tl.int32,
    work: tl.tensor,
    spans: tl.tensor,  # [spans, SPAN_RECORD]
    sort_keys: tl.tensor,  # [lanes]
    sorted_starts: tl.tensor,  # [seqs]
    lanes: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """For one sequence: copy its table, make it one span, and find its place among the first `lanes`."""
    _begin(config)
    seq = tl.program_id(0)
    batch = LengthArrays(
        kv_lens, query_start_loc, count_live(counts, live_at, seqs), seqs, token_count, longest_context
    )
    if seq == 0:
        word = tl.arange(0, RECORD)
        tl.store(work + word, tl.where(word == TOKEN_COUNT, token_count, 0))
    if seq < batch.live:
        lengths, zero = read_lengths(batch, seq), tl.zeros_like(seq)
        pages = tl.cdiv(lengths.kv_len, config.page_size)
        for first in range(0, pages, _COPY_BLOCK):
            entry = first + tl.arange(0, _COPY_BLOCK)
            page = tl.load(block_tables + seq.to(tl.int64) * table_stride + entry, entry < pages)
            tl.store(step_tables + seq.to(tl.int64) * step_table_stride + entry, page, entry < pages)
        position = position_of(lengths, 0, config)
        span = Span(lengths.first_token, lengths.q_len, seq, position, zero, lengths.kv_len, zero + WHOLE, zero)
        store_spans(spans, seq, span, seq >= 0)
        tl.store(sorted_starts + seq, _UNSORTED)
        if seq < lanes:
            tables, sharing = Tables(block_tables, table_stride), Sharing(unit_keys, tile_tokens)
            tl.store(sort_keys + seq, sort_key(batch, tables, seq, sharing, lanes, config))


@unspecialized(*_INDEX_ARRAYS)
def compare_neighbours(
    kv_lens: tl.tensor,  # these are as in `sort_sequences`
    block_tables: tl.tensor,
    query_start_loc: tl.tensor,
    counts: tl.tensor,
    live_at: tl.constexpr,
    table_stride: tl.int32,
    token_count: tl.int32,
    seqs: tl.int32,
    longest_context: tl.int32,
    unit_keys: tl.int32,
    tile_tokens: tl.int32,
    sort_keys: tl.tensor,  # [lanes]
    sorted_seqs: tl.tensor,  # [lanes]
    shared_ends: tl.tensor,  # [lanes]
    lanes: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """For one sequence: put it in its place, beside how far it shares its keys with the sequence before it."""
    _begin(config)
    seq = tl.program_id(0)
    batch = LengthArrays(
        kv_lens, query_start_loc, count_live(counts, live_at, seqs), seqs, token_count, longest_context
    )
    if seq < batch.live:
        other = tl.arange(0, lanes)
        keys = tl.load(sort_keys + other, other < batch.live, 2**31 - 1)
        is_before = keys < tl.load(sort_keys + seq)
        place, previous = tl.sum(is_before.to(tl.int32)), tl.max(tl.where(is_before, keys, 0)) % lanes
        end = shared_end(
            batch, Tables(block_tables, table_stride), seq, previous, Sharing(unit_keys, tile_tokens), config
        )
        tl.store(sorted_seqs + place, seq)
        tl.store(shared_ends + place, tl.where(place > 0, end, 0))


@unspecialized(*_INDEX_ARRAYS)
def build_tree(
    kv_lens: tl.tensor,  # these are as in `sort_sequences`
    block_tables: tl.tensor,
    query_start_loc: tl.tensor,
    counts: tl.tensor,
    live_at: tl.constexpr,
    table_stride: tl.int32,
    token_count: tl.int32,
    seqs: tl.int32,
    longest_context: tl.int32,
    unit_keys: tl.int32,
    tile_tokens: tl.int32,
    sorted_seqs: tl.tensor,  # [lanes]
    shared_ends: tl.tensor,  # [lanes]
    work: tl.tensor,
    tokens: tl.tensor,  # [max_tokens, TOKEN_RECORD]
    spans: tl.tensor,  # [spans, SPAN_RECORD]
    sorted_starts: tl.tensor,  # [seqs]
    sharing_tokens: tl.int32,  # these three are a `Budget`
    shared_rows: tl.int32,
    first_row: tl.int32,
    lanes: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """In one program: move the keys that sequences share into spans of their own."""
    _begin(config)
    batch = LengthArrays(
        kv_lens, query_start_loc, count_live(counts, live_at, seqs), seqs, token_count, longest_context
    )
    place, count, span_count = tl.arange(0, lanes), tl.minimum(batch.live, lanes), tl.maximum(batch.live, 0)
    ends = tl.load(shared_ends + place, place < count, 0)
    if tl.max(ends) > 0:
        seq = tl.load(sorted_seqs + place, place < count, seqs)
        span_count = share_prefixes(
            seq, read_lengths(batch, seq), ends, count, spans, span_count, tokens, sorted_starts,
            Sharing(unit_keys, tile_tokens), Budget(sharing_tokens, shared_rows, first_row), config,
        )  # fmt: skip
    tl.store(work + SPAN_COUNT, span_count)


@unspecialized()
def schedule_spans(
    work: tl.tensor,
    spans: tl.tensor,  # [spans, SPAN_RECORD]
    partial_tiles: tl.tensor,  # [records]
    ranges: tl.int32,  # these are a `Capacity`
    first_prefill_record: tl.int32,
    records: tl.int32,
    slots: tl.int32,
    programs: tl.int32,
    partial_rows: tl.int32,
    config: tl.constexpr,
) -> None:
    """Cut the spans into splits, and queue them."""
    _begin(config)
    table = SpanTable(spans, tl.load(work + SPAN_COUNT), partial_tiles)
    capacity = Capacity(ranges, first_prefill_record, records, slots, programs, partial_rows)
    if config.batch_invariant:
        schedule_invariant(work, table, capacity, config)
    else:
        schedule_balanced(tl.program_id(0), work, table, capacity, config)


@unspecialized(*_INDEX_ARRAYS)
def describe_tokens(
    kv_lens: tl.tensor,  # these are as in `sort_sequences`
    block_tables: tl.tensor,
    query_start_loc: tl.tensor,
    counts: tl.tensor,
    live_at: tl.constexpr,
    table_stride: tl.int32,
    token_count: tl.int32,
    seqs: tl.int32,
    longest_context: tl.int32,
    work: tl.tensor,
    tokens: tl.tensor,  # [max_tokens, TOKEN_RECORD]
    sorted_starts: tl.tensor,  # [seqs]
    partial_tiles: tl.tensor,  # [records]
    records: tl.int32,
    config: tl.constexpr,
) -> None:
    """For one token: find its slot in the cache, and list its partial rows."""
    _begin(config)
    if token_count == 0:
        return
    token = tl.program_id(0) + tl.arange(0, 1)
    batch = LengthArrays(
        kv_lens, query_start_loc, count_live(counts, live_at, seqs), seqs, token_count, longest_context
    )
    found = locate_tokens(batch, block_tables, table_stride, token, config)
    tl.store(tokens + token * TOKEN_RECORD + PAGE, found.page)
    tl.store(tokens + token * TOKEN_RECORD + SLOT, found.slot)
    sorted_place = tl.load(sorted_starts + found.seq, found.has_sequence, _UNSORTED) + found.offset
    has_sequence = tl.max(found.has_sequence.to(tl.int32)) != 0
    listed_rows = locate_record(work, records)
    list_partial_rows(
        tl.program_id(0), tl.max(sorted_place), has_sequence, work, tokens, partial_tiles, listed_rows, config
    )
