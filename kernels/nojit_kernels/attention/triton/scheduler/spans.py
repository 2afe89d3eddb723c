"""What the scheduler reads: a single call's sequences, or a step's spans.

A span is some tokens and a range of keys that they attend to. A sequence that shares nothing is one span. The scheduler
takes each span for a sequence whose keys start at 0, and `queue_splits` moves its splits to where the span is.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import LengthArrays, Lengths, read_lengths
from nojit_kernels.attention.triton.work import PARTIAL_TILE_COUNT, WHOLE, Split, is_partial, store_splits


class Span(NamedTuple):
    # These have the meaning of `Split`'s fields. `kv_begin` is a multiple of the KV tile.
    first_token: tl.tensor
    token_count: tl.tensor
    seq: tl.tensor
    first_position: tl.tensor
    kv_begin: tl.tensor
    kv_end: tl.tensor
    kind: tl.tensor
    # Partial rows that are set aside for it, unless it is WHOLE.
    first_row: tl.tensor


SPAN_RECORD = tl.constexpr(len(Span._fields))


class SpanTable(NamedTuple):
    records: tl.tensor  # [spans, SPAN_RECORD]
    live: tl.tensor
    # The scheduler lists here the first record of each tile whose results are partial.
    partial_tiles: tl.tensor  # [records]


@triton.jit
def store_spans(records: tl.tensor, index: tl.tensor, span: Span, mask: tl.tensor) -> None:
    for field in tl.static_range(len(span)):
        tl.store(records + index * SPAN_RECORD + field, span[field], mask)


@triton.jit
def load_spans(table: SpanTable, index: tl.tensor) -> Span:
    """Past the live spans, the result has no tokens."""
    at, live = table.records + index * SPAN_RECORD, index < table.live
    return Span(
        tl.load(at, live, 0), tl.load(at + 1, live, 0), tl.load(at + 2, live, 0), tl.load(at + 3, live, 0),
        tl.load(at + 4, live, 0), tl.load(at + 5, live, 0), tl.load(at + 6, live, 0), tl.load(at + 7, live, 0),
    )  # fmt: skip


@triton.jit
def lengths_to_schedule(batch: LengthArrays | SpanTable, index: tl.tensor, config: tl.constexpr) -> Lengths:
    if config.step:
        span = load_spans(batch, index)
        lengths = Lengths(span.first_token, span.token_count, span.kv_end - span.kv_begin)
    else:
        lengths = read_lengths(batch, index)
    return lengths


@triton.jit
def _within_span(split: Split, span: Span) -> Split:
    return Split(
        split.first_token,
        split.token_count,
        span.seq,
        tl.where(span.kind == WHOLE, split.first_position, span.first_position),
        span.kv_begin + split.kv_begin,
        span.kv_begin + split.kv_end,
        split.next_record,
        split.number,
        split.num_splits,
        tl.where(split.num_splits == 1, span.first_row, split.first_row),
        split.counter,
        span.kind,
    )


@triton.jit
def store_listed(
    work: tl.tensor, record: tl.tensor, split: Split, mask: tl.tensor, table: SpanTable, config: tl.constexpr
) -> None:
    """Store each `split` in its `record`, and list the tiles whose results are partial."""
    store_splits(work, record, split, mask)
    listed = mask & (split.number == 0) & is_partial(split, config)
    place = tl.atomic_add(work + PARTIAL_TILE_COUNT + tl.zeros_like(record), 1, listed, sem="relaxed")
    tl.store(table.partial_tiles + place, record, listed)


@triton.jit
def queue_splits(
    work: tl.tensor,
    record: tl.tensor,
    split: Split,
    mask: tl.tensor,
    batch: LengthArrays | SpanTable,
    config: tl.constexpr,
    is_listed: tl.constexpr = False,
) -> None:
    """Store each `split` in its `record`. `is_listed` says that another record already stands for its tile."""
    if config.step:
        split = _within_span(split, load_spans(batch, split.seq))
    if config.step and not is_listed:
        store_listed(work, record, split, mask, batch, config)
    else:
        store_splits(work, record, split, mask)
