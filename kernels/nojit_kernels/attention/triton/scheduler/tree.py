"""Turn sorted sequences into the tree of their shared prefixes, and that into spans.

`shared_ends[k]` is how far the sequences at places `k - 1` and `k` share their keys. A node of the tree is a longest
stretch of places that all share up to some position, as in the LCP intervals of a suffix array. It is held in the lane
of its first `k` that has exactly this position.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import Lengths, first_visible, position_of
from nojit_kernels.attention.triton.scheduler.prefixes import Sharing, shareable_keys
from nojit_kernels.attention.triton.scheduler.spans import Span, store_spans
from nojit_kernels.attention.triton.work import SHARED, SORTED_TOKEN, TOKEN_RECORD, UNSHARED

# A node is read once for all its sequences only if that spares this many reads of a key, and this many more for each of
# its tokens, whose partial results must be written and read back.
MIN_SAVED_KEYS, PARTIAL_ROW_KEYS = tl.constexpr(256), tl.constexpr(16)
# All lanes are compared with this many at once.
_BLOCK = tl.constexpr(16)


class Budget(NamedTuple):
    # Only this many sorted tokens can share.
    tokens: tl.tensor
    shared_rows: tl.tensor
    # Partial rows from here on: one for each of those tokens, a second with a window, and then the shared rows.
    first_row: tl.tensor


class Nodes(NamedTuple):
    exists: tl.tensor
    # Its places.
    left: tl.tensor
    right: tl.tensor
    kv_end: tl.tensor


@triton.jit
def _find_nodes(shared_ends: tl.tensor, count: tl.tensor) -> tuple[Nodes, tl.tensor]:
    """Return the nodes among `count` places, and where each one's parent ends."""
    place = tl.arange(0, shared_ends.shape[0])
    left, right, same = tl.zeros_like(place), tl.zeros_like(place) + count, tl.zeros_like(place)
    for first in range(0, count, _BLOCK):
        other = first + tl.arange(0, _BLOCK)
        other_end, other = tl.gather(shared_ends, other, 0)[:, None], other[:, None]
        is_less, is_before = other_end < shared_ends[None, :], other < place[None, :]
        left = tl.maximum(left, tl.max(tl.where(is_less & is_before, other, 0), axis=0))
        right = tl.minimum(right, tl.min(tl.where(is_less & ~is_before, other, count), axis=0))
        same = tl.maximum(same, tl.max(tl.where((other_end == shared_ends[None, :]) & is_before, other, 0), axis=0))
    after = tl.where(right < count, tl.gather(shared_ends, tl.minimum(right, count - 1), 0), 0)
    nodes = Nodes((shared_ends > 0) & (same <= left), left, right, shared_ends)
    return nodes, tl.maximum(tl.gather(shared_ends, left, 0), after)


@triton.jit
def _covered_keys(nodes: Nodes, kept: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return how far the `kept` nodes reach: those above each lane's node, and all that hold each lane's place."""
    place, kept_ends = tl.arange(0, kept.shape[0]), tl.where(kept, nodes.kv_end, 0)
    above_node, above_place = tl.zeros_like(place), tl.zeros_like(place)
    for first in range(0, count, _BLOCK):
        other = first + tl.arange(0, _BLOCK)
        left, right = tl.gather(nodes.left, other, 0)[:, None], tl.gather(nodes.right, other, 0)[:, None]
        end = tl.where((left <= place[None, :]) & (place[None, :] < right), tl.gather(kept_ends, other, 0)[:, None], 0)
        above_node = tl.maximum(above_node, tl.max(tl.where(end < nodes.kv_end[None, :], end, 0), axis=0))
        above_place = tl.maximum(above_place, tl.max(end, axis=0))
    return above_node, above_place


@triton.jit
def _rows_per_token(begin: tl.tensor, end: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return (end - begin) // config.segment_keys if config.batch_invariant else tl.zeros_like(end) + 1


@triton.jit
def _store_own_spans(
    spans: tl.tensor,
    span_count: tl.tensor,
    seq: tl.tensor,
    lengths: Lengths,
    shared_begin: tl.tensor,
    shared_end: tl.tensor,
    first_row: tl.tensor,
    sharing: Sharing,
    budget: Budget,
    config: tl.constexpr,
) -> tl.tensor:
    """Leave each sharing sequence the keys that it does not share. Return the new number of spans."""
    shares, position, kind = shared_end > 0, position_of(lengths, 0, config), tl.zeros_like(seq) + UNSHARED
    rest = Span(lengths.first_token, lengths.q_len, seq, position, shared_end, lengths.kv_len, kind, first_row)
    store_spans(spans, seq, rest, shares)
    if config.window:
        begin = first_visible(position, config) // sharing.unit_keys * sharing.unit_keys
        has_front = (shares & (begin < shared_begin)).to(tl.int32)
        rows = first_row + budget.tokens
        front = Span(lengths.first_token, lengths.q_len, seq, position, begin, shared_begin, kind, rows)
        store_spans(spans, span_count + tl.cumsum(has_front, 0) - 1, front, has_front != 0)
        span_count += tl.sum(has_front)
    return span_count


@triton.jit
def share_prefixes(
    seq: tl.tensor,  # at each place
    lengths: Lengths,  # of those
    shared_ends: tl.tensor,
    count: tl.tensor,  # of places
    spans: tl.tensor,  # [spans, SPAN_RECORD], which begins with one for each sequence
    span_count: tl.tensor,
    tokens: tl.tensor,  # [tokens, TOKEN_RECORD]
    sorted_starts: tl.tensor,  # [seqs]: gets the place of a sharing sequence's first token among the sorted tokens
    sharing: Sharing,
    budget: Budget,
    config: tl.constexpr,
) -> tl.tensor:
    """Add a span for each tile of each node that pays, and shorten its sequences' own. Return the number of spans."""
    nodes, parent_end = _find_nodes(shared_ends, count)
    first_key, last_key = shareable_keys(lengths, sharing, config)
    q_len = tl.where(last_key > 0, lengths.q_len, 0)
    token_ends = tl.cumsum(q_len, 0)
    first_token = tl.gather(token_ends - q_len, nodes.left, 0)
    token_count = tl.gather(token_ends, nodes.right - 1, 0) - first_token
    tiles = tl.cdiv(token_count, sharing.tile_tokens)

    saved_keys = (nodes.right - nodes.left - tiles).to(tl.int64) * (nodes.kv_end - tl.maximum(parent_end, first_key))
    kept = nodes.exists & (saved_keys >= MIN_SAVED_KEYS + PARTIAL_ROW_KEYS * token_count)
    kept &= first_token + token_count <= budget.tokens
    # The keys of a node that is left out go to the nodes below it, which may then need more rows.
    begin, own_begin, rows, is_settled = first_key, first_key, first_key, count < 0
    while not is_settled:
        begin, own_begin = _covered_keys(nodes, kept, count)
        begin = tl.maximum(begin, first_key)
        rows = tl.where(kept, token_count * _rows_per_token(begin, nodes.kv_end, config), 0)
        is_settled = tl.sum(rows) <= budget.shared_rows
        kept &= tl.cumsum(rows, 0) <= budget.shared_rows

    sorted_start = token_ends - q_len
    tl.store(sorted_starts + seq, sorted_start, own_begin > 0)
    for offset in range(tl.max(tl.where(own_begin > 0, q_len, 0))):
        entry = tokens + (sorted_start + offset) * TOKEN_RECORD + SORTED_TOKEN
        tl.store(entry, lengths.first_token + offset, (own_begin > 0) & (offset < q_len))
    span_count = _store_own_spans(
        spans, span_count, seq, lengths, first_key, own_begin, budget.first_row + sorted_start, sharing, budget, config
    )

    tiles = tl.where(kept, tiles, 0)
    first_span = span_count + tl.cumsum(tiles, 0) - tiles
    first_row = budget.first_row + (2 if config.window else 1) * budget.tokens + tl.cumsum(rows, 0) - rows
    for tile in range(tl.max(tiles)):
        before = tile * sharing.tile_tokens
        span = Span(
            first_token=first_token + before,
            token_count=tl.minimum(token_count - before, sharing.tile_tokens),
            seq=seq,
            # Every row stands for a query just past the prefix, which sees all of it.
            first_position=nodes.kv_end - 1,
            kv_begin=begin,
            kv_end=nodes.kv_end,
            kind=tl.zeros_like(seq) + SHARED,
            first_row=first_row + before * _rows_per_token(begin, nodes.kv_end, config),
        )
        store_spans(spans, first_span + tile, span, tile < tiles)
    return span_count + tl.sum(tiles)
