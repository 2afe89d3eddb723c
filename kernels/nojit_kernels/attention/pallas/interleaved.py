"""The cache layout of `ragged_paged_attention`."""

import math
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu

from nojit_aot import ITEMSIZES
from nojit_kernels.attention.pallas.cache import Cache, VisibleKeys
from nojit_kernels.attention.pallas.machine import Int, Ref
from nojit_kernels.attention.pallas.tiles import Tile
from nojit_kernels.attention.params import RaggedParams


class InterleavedCache(Cache[RaggedParams]):
    """Pages of [page_size, words, pack, lanes], where each head's key and value are neighbouring rows."""

    @property
    def token_bytes(self) -> int:
        return math.prod(self.params.slot_shape) * ITEMSIZES[self.params.cache_dtype]

    def buffers(self, tile: Tile) -> list[Any]:
        dtype = self.machine.buffer_dtype(self.params.cache_dtype)
        return [pltpu.VMEM((tile.slots, tile.key_rows, *self.params.slot_shape), dtype)]

    def load(
        self, buffers: list[Ref], slot: Int, head: Int, visible: VisibleKeys | None, dtype: Any
    ) -> tuple[jax.Array, jax.Array]:
        keys, values = self.machine.load_packed(buffers[0], slot, 2 * head, 2)
        return self.operands(keys, values, visible, dtype)
