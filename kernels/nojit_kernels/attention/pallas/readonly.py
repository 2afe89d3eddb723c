"""`ragged_paged_attention_readonly` in Pallas."""

from collections.abc import Mapping
from typing import Any

import jax

from nojit_aot import Target, Xla
from nojit_kernels.attention.pallas.cache import gather_table_pages, padded_to
from nojit_kernels.attention.pallas.core import Scalars, attend
from nojit_kernels.attention.pallas.machine import Machine
from nojit_kernels.attention.pallas.schedule import BatchIndices
from nojit_kernels.attention.pallas.tiles import Tiling, choose_tiling
from nojit_kernels.attention.pallas.token_rows import TokenRows
from nojit_kernels.attention.pallas.whole_pages import WholePages, fills_tiles
from nojit_kernels.attention.params import ReadonlyParams


def cache_for(machine: Machine, params: ReadonlyParams) -> TokenRows | WholePages:
    rows = TokenRows(machine, params)
    # A single 16-bit or 8-bit head does not fill a row of 32-bit words, but its page may be whole tiles.
    if params.kv_heads == 1 < rows.token_shape[0] and fills_tiles(params, params.page_size, params.head_dim):
        return WholePages(machine, params, key_pack=params.head_dim, transposed=False)
    return rows


def tiling_for(params: ReadonlyParams, target: Target, sizes: Mapping[str, int]) -> Tiling:
    cache = cache_for(Machine.of(target), params)
    return choose_tiling(params, target, sizes, cache.token_bytes, cache.dma_tokens)


def ragged_paged_attention_readonly(xla: Xla, params: ReadonlyParams, **arguments: Any) -> tuple[jax.Array, ...]:
    return attend_readonly(Machine.of(xla.target), params, tiling_for(params, xla.target, xla.bucket), **arguments)


def attend_readonly(
    machine: Machine,
    params: ReadonlyParams,
    tiling: Tiling,
    *,
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    kv_lens: jax.Array,
    page_indices: jax.Array,
    cu_q_lens: jax.Array,
    num_seqs: jax.Array,
    attention_sink: jax.Array | None,
    **scales: jax.Array,
) -> tuple[jax.Array, ...]:
    """Run `ragged_paged_attention_readonly` on `machine` with `tiling`."""
    batch = BatchIndices.of(num_seqs[0], cu_q_lens, kv_lens, page_indices, len(q), params.page_size)
    cache, pages = cache_for(machine, params), [k_pages, v_pages]
    if isinstance(cache, WholePages):
        pages = [array.reshape(-1, *shape) for array, shape in zip(pages, cache.page_shapes, strict=True)]
    elif cache.token_shape != k_pages.shape[2:]:
        batch, pages = gather_table_pages(batch, pages)
        pages = [padded_to(array, *cache.token_shape) for array in pages]
    scalars = Scalars.scaled(params, attention_sink, **scales)
    return attend(machine, params, tiling, cache, batch=batch, scalars=scalars, queries=q, pages=pages)
