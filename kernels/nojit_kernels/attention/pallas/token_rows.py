"""Separate key and value caches, each [num_pages, page_size, kv_heads, head_dim], fetched token by token."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from nojit_aot import ITEMSIZES
from nojit_kernels.attention.pallas.cache import Cache, VisibleKeys, padded_to
from nojit_kernels.attention.pallas.machine import Int, Ref
from nojit_kernels.attention.pallas.schedule import BatchIndices, KvRange
from nojit_kernels.attention.pallas.tiles import SUBLANES, Tile, round_up
from nojit_kernels.attention.params import LANES, AttentionParams


class TokenRows(Cache[AttentionParams]):
    @property
    def token_shape(self) -> tuple[int, int]:
        """The heads and channels that the arrays must have. A TPU's DMA moves whole tiles of 32-bit words."""
        params = self.params
        if self.machine.is_cpu:
            return params.kv_heads, params.head_dim
        pack = 4 // ITEMSIZES[params.cache_dtype]
        words = pl.cdiv(params.kv_heads, pack)
        words = pl.next_power_of_2(words) if words < SUBLANES else round_up(words, SUBLANES)
        return words * pack, round_up(params.head_dim, LANES)

    @property
    def token_bytes(self) -> int:
        heads, channels = self.token_shape
        return 2 * heads * channels * ITEMSIZES[self.params.cache_dtype]

    @property
    def _lane_chunks(self) -> int:
        """A TPU's strided load needs rows of 128 lanes, so each 128 channels get their own buffer."""
        return 1 if self.machine.is_cpu else self.token_shape[1] // LANES

    def buffers(self, tile: Tile) -> list[Any]:
        heads, channels = self.token_shape
        shape = tile.slots, tile.key_rows, heads, channels // self._lane_chunks
        return [pltpu.VMEM(shape, self.machine.buffer_dtype(self.params.cache_dtype))] * (2 * self._lane_chunks)

    def fetch(
        self, pages: list[Ref], buffers: list[Ref], slot: Int, semaphore: Ref, batch: BatchIndices, kv_range: KvRange
    ) -> None:
        super().fetch(self.split_lanes(pages), buffers, slot, semaphore, batch, kv_range)

    def split_lanes(self, arrays: list[Ref]) -> list[Ref]:
        """Split the keys and values in `arrays` into one view for each buffer."""
        if self._lane_chunks == 1:
            return arrays
        return [array.at[..., pl.ds(chunk * LANES, LANES)] for array in arrays for chunk in range(self._lane_chunks)]

    def load(
        self, buffers: list[Ref], slot: Int, head: Int, visible: VisibleKeys | None, dtype: Any
    ) -> tuple[jax.Array, jax.Array]:
        keys, values = self.load_packed(buffers, slot, head)
        return self.operands(keys, values, visible, dtype)

    def load_packed(self, buffers: list[Ref], slot: Int, head: Int) -> list[jax.Array]:
        """Return a head's keys and values in the form of `Machine.load_packed`."""
        chunks = [self.machine.load_packed(buffer, slot, head, 1)[0] for buffer in buffers]
        lanes, count = round_up(self.params.head_dim, LANES), self._lane_chunks
        return [padded_to(jnp.hstack(half), lanes) for half in (chunks[:count], chunks[count:])]
