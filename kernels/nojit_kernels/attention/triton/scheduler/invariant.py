"""The scheduler for `batch_invariant`.

Keys are cut into segments at fixed positions. Each segment's result is computed alone, and a token's results are folded
from its last segment to its first. `attend` folds them if one split has several segments, and `finish` otherwise, with
the same arithmetic. So the choice between the two, which depends on the batch, changes only the time.
"""

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import count_below, first_visible
from nojit_kernels.attention.triton.capacity import Capacity
from nojit_kernels.attention.triton.scheduler.prefills import rank_longest_first
from nojit_kernels.attention.triton.scheduler.spans import Span, SpanTable, load_spans, store_listed
from nojit_kernels.attention.triton.work import SHARED, Split, open_queues


@triton.jit
def _keys_of(
    span: Span, offset: tl.tensor, token_count: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For a span's tokens from `offset` on, return their first position, their range of keys, and its segments."""
    position, end = span.first_position, span.kv_end
    if config.causal:
        position += tl.where(span.kind == SHARED, 0, offset)
        end = tl.minimum(position + token_count, end)
    begin = tl.maximum(first_visible(position, config) // config.kv_tokens * config.kv_tokens, span.kv_begin)
    return position, begin, end, tl.maximum(tl.cdiv(end, config.segment_keys) - begin // config.segment_keys, 1)


@triton.jit
def _split_at(
    index: tl.tensor,  # within its span
    span: Span,
    max_splits: tl.tensor,  # of one tile of the span
    first_row: tl.tensor,  # of the span
    config: tl.constexpr,
) -> Split:
    """Return a span's split number `index`. Its last tile, which has the most keys, comes first."""
    number = index % max_splits
    offset = (tl.cdiv(span.token_count, config.tile_tokens) - 1 - index // max_splits) * config.tile_tokens
    token_count = tl.minimum(span.token_count - offset, config.tile_tokens)
    position, begin, end, segments = _keys_of(span, offset, token_count, config)
    num_splits = tl.where(max_splits > 1, segments, 1)
    segment_begin = (begin // config.segment_keys + number) * config.segment_keys
    return Split(
        first_token=span.first_token + offset,
        token_count=tl.where(number < num_splits, token_count, 0),
        seq=span.seq,
        first_position=position,
        kv_begin=tl.maximum(segment_begin, begin),
        kv_end=tl.where(num_splits > 1, tl.minimum(segment_begin + config.segment_keys, end), end),
        next_record=tl.zeros_like(index),
        number=number,
        num_splits=num_splits,
        first_row=first_row + offset * max_splits,
        counter=tl.zeros_like(index),
        kind=span.kind,
    )


@triton.jit
def schedule_invariant(work: tl.tensor, table: SpanTable, capacity: Capacity, config: tl.constexpr) -> None:
    """Give each segment its own split while partial rows last, except in prefills whose tiles alone fill the GPU."""
    record, used_rows = tl.zeros_like(table.live), tl.zeros_like(table.live)
    for first_span in range(0, table.live, config.seq_block):
        spans = load_spans(table, first_span + tl.arange(0, config.seq_block))
        query_tiles = tl.cdiv(spans.token_count, config.tile_tokens)
        segments = _keys_of(spans, 0, spans.token_count, config)[3]
        wants_rows = (segments > 1) & (spans.kind != SHARED) & (query_tiles * config.kv_heads < capacity.programs)
        wants_rows &= spans.token_count <= capacity.partial_rows // segments
        rows = tl.where(wants_rows, spans.token_count * segments, 0)
        row_ends = used_rows + tl.cumsum(rows, 0)
        has_rows = wants_rows & (row_ends <= capacity.partial_rows)
        # Only a token's last segments can be folded within `attend`, so a shared prefix has rows for each of its own.
        max_splits = tl.where(has_rows | (spans.kind == SHARED), segments, 1)
        first_rows = tl.where(has_rows, row_ends - rows, spans.first_row)
        counts = query_tiles * max_splits
        ends, total = tl.cumsum(counts, 0), tl.sum(counts)
        for first in range(0, total, config.split_block):
            place = first + tl.arange(0, config.split_block)
            at = count_below(ends, place)
            index, span = place - tl.gather(ends - counts, at, 0), load_spans(table, first_span + at)
            split = _split_at(index, span, tl.gather(max_splits, at, 0), tl.gather(first_rows, at, 0), config)
            exists = (place < total) & (split.token_count > 0)
            count = tl.minimum(tl.sum(exists.to(tl.int32)), capacity.records - record)
            rank = rank_longest_first(split, exists, config)
            store_listed(work, record + rank, split, exists & (rank < count), table, config)
            record += count
        used_rows = tl.minimum(tl.max(row_ends), capacity.partial_rows)
    open_queues(work, 0, record, 0, capacity, config)
