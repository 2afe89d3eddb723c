"""The interface between the attention kernel and a cache layout."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from nojit_kernels.attention.pallas.machine import Int, Machine, Ref, Rows
from nojit_kernels.attention.pallas.schedule import BatchIndices, KvRange
from nojit_kernels.attention.pallas.tiles import Tile, Tiling
from nojit_kernels.attention.params import AttentionParams

P = TypeVar("P", bound=AttentionParams, covariant=True)


class VisibleKeys(NamedTuple):
    """The range of a KV tile that some query sees. The rest of the buffer holds stale data."""

    first: Int | None
    end: Int

    def keep(self, values: jax.Array, axis: int) -> jax.Array:
        """Zero `values` outside the range along `axis`, since a weight of 0 does not cancel NaN."""
        index = jnp.dtype(f"int{8 * values.dtype.itemsize}")
        token = lax.broadcasted_iota(index, values.shape, axis)
        kept = token < jnp.full(values.shape, self.end, jnp.int32).astype(index)
        if self.first is not None:
            kept &= token >= jnp.full(values.shape, jnp.maximum(self.first, 0), jnp.int32).astype(index)
        return jnp.where(kept, values, 0)


@dataclass(frozen=True)
class Cache(ABC, Generic[P]):
    """A cache layout. `pages` are its arrays in HBM. Each has a VMEM buffer, [slots, DMA units, ...], of KV tiles."""

    machine: Machine
    params: P
    # How many of `pages`, from the first on, `prepare` writes in place.
    updated: ClassVar[int] = 0

    @property
    def dma_tokens(self) -> int:
        """The fewest tokens that a DMA can move: one DMA unit."""
        return 1

    @property
    def value_axis(self) -> int:
        """The token axis of the values that `load` returns."""
        return 0

    @property
    @abstractmethod
    def token_bytes(self) -> int:
        """The VMEM bytes of one token's keys and values."""

    @abstractmethod
    def buffers(self, tile: Tile) -> list[Any]:
        """Return the VMEM buffers to allocate for `tile`."""

    @abstractmethod
    def load(
        self, buffers: list[Ref], slot: Int, head: Int, visible: VisibleKeys | None, dtype: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Return a head's keys, [tile.key_rows, lanes], and its values, zeroed outside `visible` if that is given."""

    def held(self, tiling: Tiling) -> list[Any]:
        """Return the VMEM buffers that last for the whole kernel."""
        return []

    def prepare(self, batch: BatchIndices, pages: list[Ref]) -> list[Ref]:
        """Run before attention, on `pages` followed by the `held` buffers. Return the `pages` for `fetch`."""
        return pages

    def fetch(
        self, pages: list[Ref], buffers: list[Ref], slot: Int, semaphore: Ref, batch: BatchIndices, kv_range: KvRange
    ) -> None:
        """Start copying `kv_range` from `pages` to the front of `slot` in `buffers`."""

        def fetch_page(page: Int, first: Int, before: Int, count: Int, _: None) -> None:
            page = jnp.clip(page, 0, pages[0].shape[0] - 1)
            for array, buffer in zip(pages, buffers, strict=True):
                source, target = self.source(array, page, first), Rows(buffer, self._dma_units(before), (slot,))
                self.machine.start_copy(source, target, self._dma_units(count), semaphore)

        batch.for_each_page(*kv_range, self.params.page_size, fetch_page, None)

    def wait(self, buffers: list[Ref], slot: Int, semaphore: Ref, kv_range: KvRange) -> None:
        for buffer in buffers:
            self.machine.await_copies(Rows(buffer, 0, (slot,)), self._dma_units(kv_range.tokens), semaphore)

    def source(self, array: Ref, page: Int, first: Int) -> Rows:
        """Return the DMA units of `page` from its token `first` on."""
        return Rows(array, first, (page,))

    def _dma_units(self, tokens: Int) -> Int:
        return tokens if self.dma_tokens == 1 else lax.div(tokens + self.dma_tokens - 1, self.dma_tokens)

    def operands(
        self, keys: jax.Array, values: jax.Array, visible: VisibleKeys | None, dtype: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Convert loaded bits to matmul operands of `dtype`, and zero the values outside `visible`."""
        convert = functools.partial(self.machine.to_operand, stored=jnp.dtype(self.params.cache_dtype), operand=dtype)
        if visible is None:
            return convert(keys), convert(values)
        if self.machine.compares_16_bits and dtype == jnp.bfloat16 and len(keys) < 2**15:  # half the registers
            return convert(keys), visible.keep(convert(values), self.value_axis)
        return convert(keys), convert(visible.keep(values.astype(jnp.uint32), self.value_axis))


def padded_to(array: jax.Array, *shape: int) -> jax.Array:
    """Pad the last axes of `array` with zeros, up to `shape`."""
    missing = [size - found for size, found in zip(shape, array.shape[-len(shape) :], strict=True)]
    return (
        jnp.pad(array, [(0, 0)] * (array.ndim - len(shape)) + [(0, count) for count in missing])
        if any(missing)
        else array
    )


def gather_table_pages(batch: BatchIndices, pages: list[jax.Array]) -> tuple[BatchIndices, list[jax.Array]]:
    """Gather the table's pages, if they are fewer than the cache's, so that a relayout copies less."""
    if len(batch.pages) >= len(pages[0]):
        return batch, pages
    gathered = [jnp.take(array, batch.pages, axis=0, mode="clip") for array in pages]
    return batch._replace(pages=jnp.arange(len(batch.pages), dtype=jnp.int32)), gathered
