"""`paged_attention` in Pallas."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nojit_aot import Target, Xla
from nojit_kernels.attention.pallas.cache import gather_table_pages, padded_to
from nojit_kernels.attention.pallas.core import Scalars, attend
from nojit_kernels.attention.pallas.machine import Machine
from nojit_kernels.attention.pallas.schedule import BatchIndices
from nojit_kernels.attention.pallas.tiles import Tiling, choose_tiling, round_up
from nojit_kernels.attention.pallas.token_rows import TokenRows
from nojit_kernels.attention.pallas.whole_pages import WholePages, fills_tiles
from nojit_kernels.attention.params import LANES, PagedParams


def cache_for(machine: Machine, params: PagedParams) -> TokenRows | WholePages:
    """Return the layout to fetch from: the caller's own, if `machine` can fetch it."""
    if machine.is_cpu:
        return WholePages(machine, params, params.key_pack, transposed=True)
    if fills_tiles(params, params.head_dim, params.page_size):
        return WholePages(machine, params, round_up(params.key_pack, LANES), transposed=True)
    return TokenRows(machine, params)


def tiling_for(params: PagedParams, target: Target, sizes: Mapping[str, int]) -> Tiling:
    cache = cache_for(Machine.of(target), params)
    # No sequence has more than one query.
    return choose_tiling(params, target, {**sizes, "tokens": 1}, cache.token_bytes, cache.dma_tokens)


def paged_attention(xla: Xla, params: PagedParams, **arguments: Any) -> tuple[jax.Array, ...]:
    return attend_paged(Machine.of(xla.target), params, tiling_for(params, xla.target, xla.bucket), **arguments)


def attend_paged(
    machine: Machine,
    params: PagedParams,
    tiling: Tiling,
    *,
    q: jax.Array,
    k_cache: jax.Array,
    v_cache: jax.Array,
    block_tables: jax.Array,
    context_lens: jax.Array,
    alibi_slopes: jax.Array | None,
    k_scale: jax.Array | float = 1.0,
    v_scale: jax.Array | float = 1.0,
) -> tuple[jax.Array, ...]:
    """Run `paged_attention` on `machine` with `tiling`."""
    seqs, lengths, tables = len(q), context_lens.astype(jnp.int32), block_tables.astype(jnp.int32)
    batch = BatchIndices.of(
        jnp.int32(seqs), jnp.arange(seqs + 1, dtype=jnp.int32), lengths, tables, seqs, params.page_size
    )
    cache, pages = cache_for(machine, params), [k_cache, v_cache]
    if isinstance(cache, TokenRows):
        batch, pages = gather_table_pages(batch, pages)
        by_token = (
            jnp.moveaxis(array, 3, 1).reshape(-1, params.page_size, params.kv_heads, params.head_dim) for array in pages
        )
        pages = [padded_to(array, *cache.token_shape) for array in by_token]
    elif cache.key_pack != params.key_pack:
        batch, pages = gather_table_pages(batch, pages)
        pages[0] = _repack(pages[0], cache.key_pack)
    scalars = Scalars(jnp.array([params.softmax_scale * k_scale, v_scale, 0], jnp.float32), slopes=alibi_slopes)
    return attend(machine, params, tiling, cache, batch=batch, scalars=scalars, queries=q, pages=pages)


def _repack(k_cache: jax.Array, key_pack: int) -> jax.Array:
    pages, heads, parts, tokens, pack = k_cache.shape
    keys = padded_to(k_cache.swapaxes(2, 3).reshape(pages, heads, tokens, -1), round_up(parts * pack, key_pack))
    return keys.reshape(pages, heads, tokens, -1, key_pack).swapaxes(2, 3)
