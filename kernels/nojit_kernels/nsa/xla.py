"""`nsa_block_mask` in `jax.numpy`."""

import functools

import jax.numpy as jnp
from jax import Array

from nojit_aot import Xla
from nojit_kernels.nsa.params import NsaParams


def nsa_block_mask(
    xla: Xla, params: NsaParams, *, block_indices: Array, block_counts: Array, max_seqlen: Array
) -> tuple[Array]:
    """Return the mask for all of the bucket's blocks. The loader cuts off those past `max_seqlen`."""
    tokens = block_indices.shape[1]
    last_visible = jnp.arange(tokens)[:, None, None] // params.block_size
    is_counted = jnp.arange(params.selected) < block_counts[..., None]
    is_visible = (block_indices >= 0) & (block_indices <= last_visible)
    ids = jnp.where(is_counted & is_visible, block_indices, -1).astype(jnp.int32)
    block = jnp.arange(-(-tokens // params.block_size), dtype=jnp.int32)
    # One fused pass over the mask: a scatter is serial on a TPU, and `any` may first store every comparison.
    return (functools.reduce(jnp.logical_or, (ids[..., slot, None] == block for slot in range(params.selected))),)
