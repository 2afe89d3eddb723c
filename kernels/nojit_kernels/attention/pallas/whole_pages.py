"""A cache whose pages hold each head's tokens together, so that a DMA can only move whole pages."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from nojit_aot import ITEMSIZES
from nojit_kernels.attention.pallas.cache import Cache, VisibleKeys, padded_to
from nojit_kernels.attention.pallas.machine import Int, Ref, Rows
from nojit_kernels.attention.pallas.tiles import SUBLANES, Tile, round_up
from nojit_kernels.attention.params import LANES, AttentionParams


def fills_tiles(params: AttentionParams, rows: int, lanes: int) -> bool:
    """Say whether a [rows, lanes] matrix of the cache's dtype is whole tiles of 32-bit words, as a DMA needs."""
    return rows * ITEMSIZES[params.cache_dtype] % (4 * SUBLANES) == 0 and lanes % LANES == 0


@dataclass(frozen=True)
class WholePages(Cache[AttentionParams]):
    """Keys are [num_pages, kv_heads, channels / key_pack, page_size, key_pack].

    Values are the same, or if `transposed` [num_pages, kv_heads, head_dim, page_size].
    """

    key_pack: int
    transposed: bool

    @property
    def dma_tokens(self) -> int:
        return self.params.page_size

    @property
    def value_axis(self) -> int:
        return int(self.transposed)

    @property
    def page_shapes(self) -> list[tuple[int, ...]]:
        heads, channels, tokens = self.params.kv_heads, self.params.head_dim, self.params.page_size
        keys = heads, math.ceil(channels / self.key_pack), tokens, self.key_pack
        return [keys, (heads, channels, tokens) if self.transposed else keys]

    @property
    def token_bytes(self) -> int:
        return sum(map(math.prod, self.page_shapes)) // self.dma_tokens * ITEMSIZES[self.params.cache_dtype]

    def buffers(self, tile: Tile) -> list[Any]:
        dtype = self.machine.buffer_dtype(self.params.cache_dtype)
        return [pltpu.VMEM((tile.slots, tile.keys // self.dma_tokens, *shape), dtype) for shape in self.page_shapes]

    def source(self, array: Ref, page: Int, first: Int) -> Rows:
        return Rows(array, page)

    def load(
        self, buffers: list[Ref], slot: Int, head: Int, visible: VisibleKeys | None, dtype: Any
    ) -> tuple[jax.Array, jax.Array]:
        keys, values = (self.machine.load_bits(buffer, (slot, slice(None), head)) for buffer in buffers)
        rows, lanes = round_up(len(keys) * self.dma_tokens, LANES), round_up(self.params.head_dim, LANES)
        if self.transposed:
            values = padded_to(self._side_by_side(values), lanes, rows)
        else:
            values = padded_to(self._by_token(values), rows, lanes)
        return self.operands(padded_to(self._by_token(keys), rows, lanes), values, visible, dtype)

    def _by_token(self, pages: jax.Array) -> jax.Array:
        """Turn [pages, parts, page_size, key_pack] into [tokens, channels]."""
        return self._side_by_side(pages).reshape(len(pages) * self.dma_tokens, -1)

    def _side_by_side(self, matrices: jax.Array) -> jax.Array:
        """Turn [..., count, rows, columns] into [..., rows, count * columns]. On a TPU that moves no data."""
        if self.machine.is_cpu:
            return matrices.swapaxes(-3, -2).reshape(*matrices.shape[:-3], matrices.shape[-2], -1)
        return jnp.concatenate([matrices[..., index, :, :] for index in range(matrices.shape[-3])], axis=-1)
