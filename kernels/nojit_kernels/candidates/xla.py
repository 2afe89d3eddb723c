"""The two ops in `jax.numpy`. `width` is the caller's width, and the arrays are padded to the bucket's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nojit_aot import Xla
from nojit_kernels.candidates import ranks
from nojit_kernels.candidates.params import CandidateParams

_NEVER = np.uint32(ranks.NEVER)
_INFINITY_BITS = 0x7F800000


def select_candidate_blocks(
    xla: Xla, params: CandidateParams, *, logits: Array, row_ks: Array | None, row_ke: Array, width: Array
) -> tuple[Array]:
    def select(row: Array, start: Array, end: Array) -> Array:
        return _lowest(_block_ranks(params, row, start, end, width), params)

    return (jax.vmap(select)(logits, *_bounds(params, len(logits), row_ks, row_ke)),)


def apply_candidate_mask(
    xla: Xla,
    params: CandidateParams,
    *,
    logits: Array,
    row_ks: Array | None,
    row_ke: Array,
    candidate_blocks: Array,
    width: Array,
) -> tuple[Array]:
    bounds = _bounds(params, len(logits), row_ks, row_ke)
    kept = jax.vmap(functools.partial(_kept_columns, params, logits.shape[1], width))(candidate_blocks, *bounds)
    # As integers, since a bfloat16 select may pass through float32 and change a NaN's bits.
    bits = functools.partial(lax.bitcast_convert_type, new_dtype=f"uint{8 * logits.dtype.itemsize}")
    return (jnp.where(kept, bits(logits), bits(jnp.array(-jnp.inf, logits.dtype))).view(logits.dtype),)


def _bounds(params: CandidateParams, rows: int, row_ks: Array | None, row_ke: Array) -> tuple[Array, Array]:
    def each_row(bounds: Array) -> Array:
        return jnp.maximum(bounds, 0)[np.arange(rows) // params.row_repeat]

    return each_row(jnp.zeros_like(row_ke) if row_ks is None else row_ks), each_row(row_ke)


def _clamp(start: Array, end: Array, width: Array) -> tuple[Array, Array]:
    return jnp.minimum(start, width).astype(jnp.int32), jnp.minimum(end, width).astype(jnp.int32)


def _ranks(logits: Array) -> Array:
    """Compute ranks from the bits, because XLA's float comparisons treat subnormal numbers as zero."""
    wide = logits.view(f"uint{8 * logits.dtype.itemsize}").astype(jnp.uint32) << (32 - 8 * logits.dtype.itemsize)
    size = wide & ranks.ZERO
    negative = (wide != size) & (size != 0)
    rank = jnp.where(negative, jnp.where(size == _INFINITY_BITS, _NEVER, wide), ranks.ZERO - size)
    return jnp.where(size > _INFINITY_BITS, np.uint32(ranks.NAN), rank)


def _block_ranks(params: CandidateParams, row: Array, start: Array, end: Array, width: Array) -> Array:
    size = params.block_size
    blocks = -(-len(row) // size)
    first, last = _clamp(start, end, width)
    row = jnp.pad(row, (0, blocks * size - len(row)))
    if params.row_starts:
        row = lax.dynamic_slice(jnp.pad(row, (0, len(row))), (first,), (len(row),))
    rank = jnp.where(jnp.arange(len(row)) < last - first, _ranks(row), _NEVER).reshape(blocks, size).min(axis=1)
    block = jnp.arange(blocks)
    is_newest = (end > start) & (block == (end - start - 1) // size) & (block * size < width)
    return jnp.where(is_newest, np.uint32(ranks.NEWEST), rank)


def _lowest(rank: Array, params: CandidateParams) -> Array:
    """Return the ids of the `topk_blocks` lowest ranks, ascending, padded with -1."""
    wanted, bits = params.topk_blocks, ranks.significant_bits(params.dtype)
    eligible, rank = rank != _NEVER, rank >> (32 - bits)

    def refine(step: Array, threshold: Array) -> Array:
        trial = threshold | np.uint32(1 << (bits - 1)) >> step.astype(jnp.uint32)
        return jnp.where(jnp.sum(rank < trial, dtype=jnp.int32) < wanted, trial, threshold)

    threshold = lax.fori_loop(0, bits, refine, jnp.uint32(0))
    lower, tied = rank < threshold, rank == threshold
    remaining = wanted - jnp.sum(lower, dtype=jnp.int32)
    chosen = eligible & (lower | tied & (jnp.cumsum(tied, dtype=jnp.int32) <= remaining))
    ids = jnp.searchsorted(jnp.cumsum(chosen, dtype=jnp.int32), jnp.arange(wanted, dtype=jnp.int32), side="right")
    return jnp.where(ids < len(rank), ids, -1).astype(jnp.int32)


def _kept_columns(params: CandidateParams, columns: int, width: Array, ids: Array, start: Array, end: Array) -> Array:
    size = params.block_size
    blocks = -(-columns // size)
    first, last = _clamp(start, end, width)
    listed = jnp.zeros(blocks, bool).at[ids].set(True, mode="drop", wrap_negative_indices=False)
    column = jnp.arange(columns, dtype=jnp.int32)
    kept = jnp.repeat(listed, size)
    if params.row_starts:
        kept = lax.dynamic_slice(jnp.pad(kept, (columns, 0)), (columns - first,), (columns,))
    past_width = jnp.any(ids > (width - 1 - first) // size)
    return (kept[:columns] | past_width & (column == width - 1)) & (column >= first) & (column < last)
