"""Random batches. Unused memory holds NaN and unused indices junk, so that reading them shows in the result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nojit_kernels.attention.params import AttentionParams, PagedParams, RaggedParams, ReadonlyParams
from nojit_kernels.attention.reference import first_visible
from nojit_kernels.attention.testing.prefixes import Prefixes, number_pages

# These keep the reference fast. Only an example's first sequence, if it has few queries, has a longer context.
_MAX_PREFILL, _USUAL_CONTEXT, _FEW_QUERIES = 1024, 300, 8
_SHARING_SEQS, _MAX_SHARED = 4, 2048
_DEFAULT_PAGES = 4096
_JUNK = 2**31 - 1


@dataclass(frozen=True)
class _BatchBuilder:
    """Places sequences in random pages. `sizes` has `tokens`, `seqs`, `pages_per_seq` and `num_pages`."""

    params: AttentionParams
    q_lens: Sequence[int]
    kv_lens: Sequence[int]
    rng: np.random.Generator
    sizes: Mapping[str, int]
    prefixes: Prefixes

    @staticmethod
    def of(
        params: AttentionParams,
        q_lens: Sequence[int],
        kv_lens: Sequence[int],
        rng: np.random.Generator,
        sizes: Mapping[str, int] | None,
        prefixes: Prefixes,
    ) -> "_BatchBuilder":
        import ml_dtypes  # noqa: F401 (gives NumPy the names of bfloat16 and fp8; late, since it is slow to import)

        numbers = number_pages(kv_lens, prefixes, params.page_size)
        needed = {"tokens": sum(q_lens), "seqs": len(q_lens), "pages_per_seq": max(map(len, numbers), default=0)}
        needed["num_pages"] = max((int(row.max(initial=-1)) for row in numbers), default=-1) + 2
        return _BatchBuilder(params, q_lens, kv_lens, rng, {**needed, **(sizes or {})}, prefixes)

    def normal(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.rng.standard_normal(shape, np.float32).astype(dtype)

    def rows(self, heads: int, dtype: str) -> Any:
        array = self.normal((self.sizes["tokens"], heads, self.params.head_dim), dtype)
        array[sum(self.q_lens) :] = np.nan
        return array

    def cache(self, slot_shape: tuple[int, ...], *, written: bool) -> tuple[Any, Any]:
        """Return a cache, [num_pages, page_size, *slot_shape], and its table. It has the new tokens if `written`."""
        params, sizes, rng = self.params, self.sizes, self.rng
        cache = np.full((sizes["num_pages"], params.page_size, *slot_shape), np.nan, params.cache_dtype)
        tables = rng.choice(np.array([-1, _JUNK], np.int32), (sizes["seqs"], sizes["pages_per_seq"]))
        page_ids, numbers = (
            rng.permutation(sizes["num_pages"]),
            number_pages(self.kv_lens, self.prefixes, params.page_size),
        )
        for seq, (q_len, kv_len, own) in enumerate(zip(self.q_lens, self.kv_lens, numbers, strict=False)):
            tables[seq, : len(own)] = pages = page_ids[own]
            past = np.arange(first_visible(params, kv_len - q_len), kv_len if written else kv_len - q_len)
            history = self.normal((len(past), *slot_shape), params.cache_dtype)
            history[..., params.head_dim :] = 0
            cache[pages[past // params.page_size], past % params.page_size] = history
        return cache, tables

    def lengths(self, filler: int = _JUNK) -> Any:
        return _padded(self.kv_lens, self.sizes["seqs"], filler)

    def starts(self) -> Any:
        return _padded([0, *np.cumsum(self.q_lens, dtype=int)], self.sizes["seqs"] + 1, _JUNK)

    def sink(self, present: bool) -> dict[str, Any]:
        return {"attention_sink": self.normal((self.params.q_heads,), "float32")} if present else {}


def _padded(entries: Sequence[int], length: int, filler: int) -> Any:
    return np.array([*entries, *[filler] * (length - len(entries))], np.int32)


def ragged_batch(
    params: RaggedParams,
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    rng: np.random.Generator,
    sizes: Mapping[str, int] | None = None,
    prefixes: Prefixes = (),
) -> dict[str, Any]:
    """Return arguments of `ragged_paged_attention` for sequences with these `q_lens` and `kv_lens`.

    `sizes` pads the batch to more `tokens`, `seqs`, `pages_per_seq` or `num_pages` than it needs. `prefixes` says
    which sequences share pages.
    """
    batch, live = _BatchBuilder.of(params, q_lens, kv_lens, rng, sizes, prefixes), len(q_lens)
    kv_cache, block_tables = batch.cache(params.slot_shape, written=False)
    decodes = next((seq for seq, q_len in enumerate(q_lens) if q_len != 1), live)
    return {
        "queries": batch.rows(params.q_heads, params.dtype),
        "keys": batch.rows(params.kv_heads, params.new_kv_dtype),
        "values": batch.rows(params.kv_heads, params.new_kv_dtype),
        "kv_cache": kv_cache,
        "kv_lens": batch.lengths(),
        "block_tables": block_tables,
        "query_start_loc": batch.starts(),
        "distribution": np.array([decodes, decodes, live], np.int32),
        **batch.sink(params.attention_sink),
    }


def readonly_batch(
    params: ReadonlyParams,
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    rng: np.random.Generator,
    sizes: Mapping[str, int] | None = None,
    prefixes: Prefixes = (),
) -> dict[str, Any]:
    """Return arguments of `ragged_paged_attention_readonly`, as `ragged_batch` does."""
    batch = _BatchBuilder.of(params, q_lens, kv_lens, rng, sizes, prefixes)
    cache, page_indices = batch.cache((2, params.kv_heads, params.head_dim), written=True)
    return {
        "q": batch.rows(params.q_heads, params.dtype),
        "k_pages": cache[:, :, 0].copy(),
        "v_pages": cache[:, :, 1].copy(),
        "kv_lens": batch.lengths(),
        "page_indices": page_indices,
        "cu_q_lens": batch.starts(),
        "num_seqs": np.array([len(q_lens)], np.int32),
        **batch.sink(params.attention_sink),
    }


def paged_batch(
    params: PagedParams,
    kv_lens: Sequence[int],
    rng: np.random.Generator,
    sizes: Mapping[str, int] | None = None,
    prefixes: Prefixes = (),
) -> dict[str, Any]:
    """Return arguments of `paged_attention`, as `ragged_batch` does. Padding sequences have length 0."""
    rows = (sizes or {}).get("seqs", len(kv_lens))
    batch = _BatchBuilder.of(params, [1] * len(kv_lens), kv_lens, rng, {**(sizes or {}), "tokens": rows}, prefixes)
    cache, block_tables = batch.cache((2, params.kv_heads, params.head_dim), written=True)
    packed = cache.reshape(*cache.shape[:-1], params.head_dim // params.key_pack, params.key_pack)
    arguments = {
        "q": batch.rows(params.q_heads, params.dtype),
        "k_cache": np.moveaxis(packed[:, :, 0], 1, 3).copy(),
        "v_cache": np.moveaxis(cache[:, :, 1], 1, 3).copy(),
        "block_tables": block_tables.astype(params.index_dtype),
        "context_lens": batch.lengths(filler=0).astype(params.index_dtype),
    }
    if params.alibi:
        arguments["alibi_slopes"] = np.exp2(rng.uniform(-10, -1, params.q_heads)).astype(np.float32)
    return arguments


def batch_for(
    params: AttentionParams,
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    rng: np.random.Generator,
    sizes: Mapping[str, int] | None = None,
    prefixes: Prefixes = (),
) -> dict[str, Any]:
    """Return arguments of whichever op takes these `params`. `paged_attention` ignores `q_lens`."""
    if isinstance(params, PagedParams):
        return paged_batch(params, kv_lens, rng, sizes, prefixes)
    if isinstance(params, RaggedParams):
        return ragged_batch(params, q_lens, kv_lens, rng, sizes, prefixes)
    assert isinstance(params, ReadonlyParams)
    return readonly_batch(params, q_lens, kv_lens, rng, sizes, prefixes)


def example(params: AttentionParams, sizes: Mapping[str, int], rng: np.random.Generator) -> dict[str, Any]:
    """Return a random batch of these `sizes`. Often some of its sequences share the first one's pages."""
    q_lens, kv_lens = _random_lengths(params, {"tokens": sizes["seqs"], **sizes}, rng)
    q_lens, prefixes = q_lens if "tokens" in sizes else [1] * len(q_lens), list[list[tuple[int, int]]]()
    if len(q_lens) > 1 and rng.random() < 0.5:
        room = sizes["pages_per_seq"] * params.page_size - max(kv_lens[1:_SHARING_SEQS])
        shared = min(kv_lens[0] - q_lens[0], room, _MAX_SHARED) // params.page_size * params.page_size
        prefixes = [[(0, shared)]] * min(len(q_lens), _SHARING_SEQS)
        kv_lens[1:_SHARING_SEQS] = [kv_len + shared for kv_len in kv_lens[1:_SHARING_SEQS]]
    return batch_for(params, q_lens, kv_lens, rng, sizes, prefixes)


def _random_lengths(
    params: AttentionParams, sizes: Mapping[str, int], rng: np.random.Generator
) -> tuple[list[int], list[int]]:
    """Draw decodes and then prefills. Half of the time they fill `tokens` and `seqs`; the first may fill its table."""
    pages_left = sizes.get("num_pages", _DEFAULT_PAGES)
    tokens_left, live = sizes["tokens"], min(sizes["tokens"], sizes["seqs"], pages_left)
    if live and rng.random() < 0.5:
        live = int(rng.integers(1, live + 1))
        tokens_left = int(rng.integers(live, tokens_left + 1))
    decodes = int(rng.integers(live)) if live else 0
    q_lens, kv_lens = [], []
    for seq in range(live):
        later = live - seq - 1
        max_kv_len = min(sizes["pages_per_seq"], pages_left - later) * params.page_size
        drawn = 1 if seq < decodes else int(rng.integers(1, (tokens_left - later) * 2 // (later + 2) + 2))
        q_len = min(drawn if later else tokens_left, tokens_left - later, max_kv_len, _MAX_PREFILL)
        is_long = seq == 0 and q_len <= _FEW_QUERIES
        half_of_cache = (pages_left - later + 1) // 2 * params.page_size
        past = min(max_kv_len, half_of_cache) if is_long else rng.integers(_USUAL_CONTEXT)
        kv_len = min(q_len + int(past), max_kv_len)
        tokens_left, pages_left = tokens_left - q_len, pages_left - math.ceil(kv_len / params.page_size)
        q_lens.append(q_len)
        kv_lens.append(kv_len)
    return q_lens, kv_lens
