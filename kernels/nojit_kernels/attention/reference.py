"""The specification of attention, in NumPy and float64."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nojit_kernels.attention.params import AttentionParams, PagedParams, RaggedParams, ReadonlyParams

Array = NDArray[Any]
# For each sequence with queries: its rows of the batch, and the page and the slot of each key that they see.
Sequences = Iterator[tuple[Array, Array, Array]]
# (pages, slots) -> the keys and the values there, each [slots, kv_heads, head_dim].
Reader = Callable[[Array, Array], tuple[Array, Array]]


def quantize(array: Array, scale: float, dtype: Any) -> Array:
    import ml_dtypes  # imported late, since it is slow to import and a cached build needs none of it

    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(array.astype(np.float32) / np.float32(scale), -largest, largest).astype(dtype)


def first_visible(params: AttentionParams, position: int) -> int:
    """Return the first key that the query at `position` sees."""
    return max(position - params.sliding_window + 1, 0) if params.sliding_window else 0


def attend(
    params: AttentionParams,
    queries: Array,
    keys: Array,
    values: Array,
    scale: float,
    sink: Array | None,
    slopes: Array | None,
) -> tuple[Array, Array]:
    """Return one sequence's output and lse. Its `queries` are the last positions of its `keys` and `values`.

    `queries` is [q_len, q_heads, head_dim], and the other two are [kv_len, kv_heads, head_dim].
    """
    queries, keys, values = (array.astype(np.float64) for array in (queries, keys, values))
    distance = np.arange(len(keys) - len(queries), len(keys))[:, None] - np.arange(len(keys))
    visible = ((distance >= 0) | (not params.causal)) & (distance < (params.sliding_window or np.inf))
    out, lse = np.zeros(queries.shape), np.zeros(queries.shape[:2])
    for head in range(params.q_heads):
        scores = queries[:, head] @ keys[:, head // params.group].T * scale
        if cap := params.logits_soft_cap:
            scores = cap * np.tanh(scores / cap)
        if slopes is not None:
            scores -= float(slopes[head]) * distance
        scores = np.where(visible, scores, -np.inf)
        sink_logit = -np.inf if sink is None else float(sink[head])
        row_max = scores.max(axis=1, initial=sink_logit, keepdims=True)
        row_max[row_max == -np.inf] = 0  # a row that sees nothing
        weights = np.exp(scores - row_max)
        denominator = weights.sum(axis=1, keepdims=True) + np.exp(sink_logit - row_max)
        out[:, head] = weights @ values[:, head // params.group] / np.where(denominator == 0, 1, denominator)
        with np.errstate(divide="ignore"):
            lse[:, head] = (row_max + np.log(denominator))[:, 0]
    return out, lse


def sequences(params: AttentionParams, live: int, starts: Array, kv_lens: Array, tables: Array) -> Sequences:
    for seq in range(live):
        table = tables.reshape(len(kv_lens), tables.size // len(kv_lens))[seq]
        # Tokens past the end of the table have no page. They are dropped from the sequence.
        dropped = max(int(kv_lens[seq]) - len(table) * params.page_size, 0)
        rows, kv_len = np.arange(starts[seq], int(starts[seq + 1]) - dropped), int(kv_lens[seq]) - dropped
        if len(rows):
            pages, slots = np.divmod(np.arange(first_visible(params, kv_len - len(rows)), kv_len), params.page_size)
            yield rows, table[pages], slots


def attend_batch(
    params: AttentionParams,
    queries: Array,
    batch: Sequences,
    read: Reader,
    *,
    sink: Array | None = None,
    slopes: Array | None = None,
    k_scale: float = 1,
    v_scale: float = 1,
    q_scale: float = 0,
) -> tuple[Array, ...]:
    """Attend for each sequence of `batch`, whose keys and values `read` gives. Return the output and any lse."""
    if q_scale:
        queries = quantize(queries, q_scale, params.cache_dtype)
    scale = params.softmax_scale * k_scale * (q_scale or 1)
    out, lse = np.zeros(queries.shape), np.full(queries.shape[:2], -np.inf)
    for rows, pages, slots in batch:
        out[rows], lse[rows] = attend(params, queries[rows], *read(pages, slots), scale, sink, slopes)
    return (out * v_scale, lse) if params.return_lse else (out * v_scale,)


def ragged_paged_attention(
    params: RaggedParams,
    *,
    queries: Array,
    keys: Array,
    values: Array,
    kv_cache: Array,
    kv_lens: Array,
    block_tables: Array,
    query_start_loc: Array,
    distribution: Array,
    attention_sink: Array | None,
    **scales: Any,
) -> tuple[Array, ...]:
    if params.quantize_on_write:
        keys = quantize(keys, scales["k_scale"], kv_cache.dtype)
        values = quantize(values, scales["v_scale"], kv_cache.dtype)
    kv_cache = kv_cache.copy()
    words, pack, lanes = params.slot_shape
    cache = kv_cache.reshape(*kv_cache.shape[:2], words * pack, lanes)
    k_pages, v_pages = (cache[:, :, first : 2 * params.kv_heads : 2, : params.head_dim] for first in (0, 1))

    def write_each_sequence() -> Sequences:
        for rows, pages, slots in sequences(params, distribution[2], query_start_loc, kv_lens, block_tables):
            if len(slots):
                new = pages[-len(rows) :], slots[-len(rows) :]
                cache[new] = 0
                k_pages[new], v_pages[new] = keys[rows], values[rows]
            yield rows, pages, slots

    read = _reader(k_pages, v_pages)
    out, *lse = attend_batch(params, queries, write_each_sequence(), read, sink=attention_sink, **scales)
    return out, kv_cache, *lse


def ragged_paged_attention_readonly(
    params: ReadonlyParams,
    *,
    q: Array,
    k_pages: Array,
    v_pages: Array,
    kv_lens: Array,
    page_indices: Array,
    cu_q_lens: Array,
    num_seqs: Array,
    attention_sink: Array | None,
    **scales: Any,
) -> tuple[Array, ...]:
    batch = sequences(params, num_seqs[0], cu_q_lens, kv_lens, page_indices)
    return attend_batch(params, q, batch, _reader(k_pages, v_pages), sink=attention_sink, **scales)


def paged_attention(
    params: PagedParams,
    *,
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_tables: Array,
    context_lens: Array,
    alibi_slopes: Array | None,
    **scales: Any,
) -> tuple[Array, ...]:
    def read(pages: Array, slots: Array) -> tuple[Array, Array]:
        values = v_cache[pages, :, :, slots]
        return k_cache[pages, :, :, slots].reshape(values.shape), values

    batch = sequences(params, len(q), np.arange(len(q) + 1), context_lens, block_tables)
    return attend_batch(params, q, batch, read, slopes=alibi_slopes, **scales)


def _reader(k_pages: Array, v_pages: Array) -> Reader:
    return lambda pages, slots: (k_pages[pages, slots], v_pages[pages, slots])
