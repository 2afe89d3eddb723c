"""`ragged_paged_attention` in Pallas: write the new tokens, and then attend."""

from collections.abc import Mapping
from typing import Any

import jax

from nojit_aot import Target, Xla
from nojit_kernels.attention.pallas.core import Scalars, attend
from nojit_kernels.attention.pallas.floats import quantize
from nojit_kernels.attention.pallas.interleaved import InterleavedCache
from nojit_kernels.attention.pallas.machine import Machine
from nojit_kernels.attention.pallas.schedule import BatchIndices
from nojit_kernels.attention.pallas.tiles import Tiling, choose_tiling
from nojit_kernels.attention.pallas.write import WritingCache, write_first
from nojit_kernels.attention.params import RaggedParams


def tiling_for(params: RaggedParams, target: Target, sizes: Mapping[str, int]) -> Tiling:
    cache = WritingCache(Machine.of(target), params)
    return choose_tiling(params, target, sizes, cache.token_bytes, can_hold=cache.needs_no_conversion)


def ragged_paged_attention(xla: Xla, params: RaggedParams, **arguments: Any) -> tuple[jax.Array, ...]:
    return write_and_attend(Machine.of(xla.target), params, tiling_for(params, xla.target, xla.bucket), **arguments)


def write_and_attend(
    machine: Machine,
    params: RaggedParams,
    tiling: Tiling,
    *,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    kv_cache: jax.Array,
    kv_lens: jax.Array,
    block_tables: jax.Array,
    query_start_loc: jax.Array,
    distribution: jax.Array,
    attention_sink: jax.Array | None,
    k_scale: jax.Array,
    v_scale: jax.Array,
    q_scale: jax.Array,
) -> tuple[jax.Array, ...]:
    """Run `ragged_paged_attention` on `machine` with `tiling`."""
    # Each sequence's own length picks its tile, so the hints in `distribution` are not needed.
    batch = BatchIndices.of(distribution[2], query_start_loc, kv_lens, block_tables, len(queries), params.page_size)
    if params.quantize_on_write:
        keys = quantize(keys, k_scale, kv_cache.dtype).astype(kv_cache.dtype)
        values = quantize(values, v_scale, kv_cache.dtype).astype(kv_cache.dtype)
    scalars = Scalars.scaled(params, attention_sink, k_scale, v_scale, q_scale)
    if tiling.held_tokens:
        writing, pages = WritingCache(machine, params), [kv_cache, keys, values]
        return attend(machine, params, tiling, writing, batch=batch, scalars=scalars, queries=queries, pages=pages)
    cache = InterleavedCache(machine, params)
    kv_cache = write_first(machine, params, batch, keys, values, kv_cache)
    out, *lse = attend(machine, params, tiling, cache, batch=batch, scalars=scalars, queries=queries, pages=[kv_cache])
    return out, kv_cache, *lse
