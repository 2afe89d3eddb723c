"""Read the index arrays. Whatever they hold, the lengths that come out stay inside the caller's arrays."""

from typing import NamedTuple

import triton
import triton.language as tl


class LengthArrays(NamedTuple):
    kv_lens: tl.tensor
    # None where each sequence has one token.
    query_start_loc: tl.tensor
    live: tl.tensor
    seqs: tl.tensor
    tokens: tl.tensor
    longest_context: tl.tensor


class Lengths(NamedTuple):
    first_token: tl.tensor
    q_len: tl.tensor
    kv_len: tl.tensor


class TokenPlaces(NamedTuple):
    has_sequence: tl.tensor
    seq: tl.tensor
    # Among the sequence's queries.
    offset: tl.tensor
    # Where its key and value go. The page is -1 if they go nowhere.
    page: tl.tensor
    slot: tl.tensor


@triton.jit
def count_live(counts: tl.tensor, live_at: tl.constexpr, seqs: tl.tensor) -> tl.tensor:
    """Return the number of live sequences: `counts[live_at]`, or all if `counts` is None."""
    return seqs if counts is None else tl.minimum(tl.load(counts + live_at), seqs)


@triton.jit
def read_lengths(batch: LengthArrays, seq: tl.tensor) -> Lengths:
    """Return the lengths of each `seq`. One that is not live has no queries. The loads do not wait for `live`."""
    exists = seq < batch.seqs
    kv_len = tl.load(batch.kv_lens + seq, exists, other=0)
    if batch.query_start_loc is None:
        # Servers pad with empty sequences. Their rows are blanked, and take no share of the programs.
        start, end = seq, seq + (kv_len > 0)
    else:
        start = tl.load(batch.query_start_loc + seq, exists, other=0)
        end = tl.load(batch.query_start_loc + seq + 1, exists, other=0)
    start = tl.minimum(tl.maximum(start, 0), batch.tokens)
    end = tl.minimum(tl.maximum(end, start), batch.tokens)
    # Tokens past the end of the table have no page. Dropped from the sequence, they write nothing and are blanked.
    kv_len = tl.maximum(kv_len, 0)
    dropped = tl.maximum(kv_len - batch.longest_context, 0)
    return Lengths(start, tl.where(seq < batch.live, tl.maximum(end - start - dropped, 0), 0), kv_len - dropped)


@triton.jit
def position_of(lengths: Lengths, offset: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return the position of a sequence's query number `offset`. Without a causal mask, each counts as the last."""
    return lengths.kv_len - lengths.q_len + offset if config.causal else lengths.kv_len - 1


@triton.jit
def keys_end(lengths: Lengths, queries: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return the end of the keys that a sequence's first `queries` see."""
    return position_of(lengths, queries - 1, config) + 1


@triton.jit
def first_visible(position: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return the first key that the query at `position` sees."""
    return tl.maximum(position - config.window + 1, 0) if config.window else tl.zeros_like(position)


@triton.jit
def kv_tile_range(first_position: tl.tensor, end: tl.tensor, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the first KV tile that the queries from `first_position` up to `end` see, and how many: at least one."""
    first = first_visible(first_position, config) // config.kv_tokens
    return first, tl.maximum(tl.cdiv(end, config.kv_tokens) - first, 1)


@triton.jit
def _find_sequences(batch: LengthArrays, token: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return the last live sequence that starts at or before each token, or 0."""
    seq = tl.zeros_like(token)
    for level in tl.static_range(config.search_levels):
        step = config.seq_block ** (config.search_levels - 1 - level)
        probe = seq[:, None] + tl.arange(0, config.seq_block)[None, :] * step
        start = tl.load(batch.query_start_loc + probe, probe < batch.seqs, other=0)
        seq = tl.max(tl.where((probe < batch.live) & (start <= token[:, None]), probe, 0), axis=1)
    return seq


@triton.jit
def locate_tokens(
    batch: LengthArrays, tables: tl.tensor, table_stride: tl.tensor, token: tl.tensor, config: tl.constexpr
) -> TokenPlaces:
    seq = token if batch.query_start_loc is None else _find_sequences(batch, token, config)
    start, q_len, kv_len = read_lengths(batch, seq)
    has_sequence, position = (token >= start) & (token < start + q_len), kv_len - q_len + token - start
    entry = tables + seq.to(tl.int64) * table_stride + position // config.page_size
    page = tl.load(entry, has_sequence & (position >= 0), other=-1)
    return TokenPlaces(has_sequence, seq, token - start, page, position % config.page_size)


@triton.jit
def gather_lengths(lengths: Lengths, seq: tl.tensor) -> Lengths:
    return Lengths(
        tl.gather(lengths.first_token, seq, 0), tl.gather(lengths.q_len, seq, 0), tl.gather(lengths.kv_len, seq, 0)
    )


@triton.jit
def count_below(ascending: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Count the entries of `ascending`, except its last, that are at most each `value`."""
    count = tl.zeros_like(value)
    step = ascending.shape[0] // 2
    for _ in tl.static_range(ascending.shape[0].value.bit_length() - 1):
        count = tl.where(tl.gather(ascending, count + (step - 1), 0) <= value, count + step, count)
        step //= 2
    return count
