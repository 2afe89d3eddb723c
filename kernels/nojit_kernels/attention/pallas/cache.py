"""What the core needs of a cache's layout."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from nojit_kernels.attention.pallas.machine import Int, Machine, Ref, Rows
from nojit_kernels.attention.pallas.schedule import BatchIndices, Span
from nojit_kernels.attention.pallas.tiles import Tile, Tiling
from nojit_kernels.attention.params import AttentionParams

P = TypeVar("P", bound=AttentionParams, covariant=True)


class Live(NamedTuple):
    """The tokens of a tile that some query sees. The rest of its slot holds another sequence's, or anything."""

    first: Int | None
    end: Int

    def keep(self, values: jax.Array, axis: int) -> jax.Array:
        """Zero the rest of 16-bit or 32-bit values, since a weight of 0 does not cancel NaN."""
        index = jnp.dtype(f"int{8 * values.dtype.itemsize}")
        token = lax.broadcasted_iota(index, values.shape, axis)
        kept = token < jnp.full(values.shape, self.end, jnp.int32).astype(index)
        if self.first is not None:
            kept &= token >= jnp.full(values.shape, jnp.maximum(self.first, 0), jnp.int32).astype(index)
        return jnp.where(kept, values, 0)


@dataclass(frozen=True)
class Cache(ABC, Generic[P]):
    """`pages` are its arrays in HBM. Each has a buffer of [slots, granules, ...], with a tile in each slot."""

    machine: Machine
    params: P
    # How many of `pages`, from the first on, `prepare` writes in place.
    updated: ClassVar[int] = 0

    @property
    def granule(self) -> int:
        """The fewest tokens that a DMA can move."""
        return 1

    @property
    def value_axis(self) -> int:
        """The axis of the tokens in the values that `load` gives."""
        return 0

    @property
    @abstractmethod
    def token_bytes(self) -> int:
        """What a token's keys and values take in VMEM."""

    @abstractmethod
    def buffers(self, tile: Tile) -> list[Any]:
        """What to allocate in VMEM."""

    @abstractmethod
    def load(
        self, buffers: list[Ref], slot: Int, head: Int, live: Live | None, dtype: Any
    ) -> tuple[jax.Array, jax.Array]:
        """A head's keys, [tile.key_rows, lanes], and its values, which are zero outside `live` if that is given."""

    def held(self, tiling: Tiling) -> list[Any]:
        """What to allocate in VMEM for all of the kernel."""
        return []

    def prepare(self, batch: BatchIndices, pages: list[Ref]) -> list[Ref]:
        """Runs first, on `pages` and then the `held` buffers. It gives what `fetch` takes as its `pages`."""
        return pages

    def fetch(
        self, pages: list[Ref], buffers: list[Ref], slot: Int, semaphore: Ref, batch: BatchIndices, span: Span
    ) -> None:
        """Start to copy a span to the front of a slot."""

        def fetch_page(page: Int, first: Int, before: Int, count: Int, _: None) -> None:
            page = jnp.clip(page, 0, pages[0].shape[0] - 1)
            for array, buffer in zip(pages, buffers, strict=True):
                source, target = self.source(array, page, first), Rows(buffer, self._granules(before), (slot,))
                self.machine.start_copy(source, target, self._granules(count), semaphore)

        batch.fold_pages(*span, self.params.page_size, fetch_page, None)

    def wait(self, buffers: list[Ref], slot: Int, semaphore: Ref, span: Span) -> None:
        for buffer in buffers:
            self.machine.await_copies(Rows(buffer, 0, (slot,)), self._granules(span.tokens), semaphore)

    def source(self, array: Ref, page: Int, first: Int) -> Rows:
        """The granules of a page from its token `first` on."""
        return Rows(array, first, (page,))

    def _granules(self, tokens: Int) -> Int:
        return tokens if self.granule == 1 else lax.div(tokens + self.granule - 1, self.granule)

    def operands(
        self, keys: jax.Array, values: jax.Array, live: Live | None, dtype: Any
    ) -> tuple[jax.Array, jax.Array]:
        """For `load`, from the bits that the machine has loaded."""
        convert = functools.partial(self.machine.to_operand, stored=jnp.dtype(self.params.cache_dtype), operand=dtype)
        if live is None:
            return convert(keys), convert(values)
        if self.machine.compares_16_bits and dtype == jnp.bfloat16 and len(keys) < 2**15:  # half the registers
            return convert(keys), live.keep(convert(values), self.value_axis)
        return convert(keys), convert(live.keep(values.astype(jnp.uint32), self.value_axis))


def padded_to(array: jax.Array, *shape: int) -> jax.Array:
    """With zeros at the ends of its last axes."""
    missing = [size - found for size, found in zip(shape, array.shape[-len(shape) :], strict=True)]
    return (
        jnp.pad(array, [(0, 0)] * (array.ndim - len(shape)) + [(0, count) for count in missing])
        if any(missing)
        else array
    )


def only_listed(batch: BatchIndices, pages: list[jax.Array]) -> tuple[BatchIndices, list[jax.Array]]:
    """For a cache that XLA must copy into whole tiles: just the table's pages, where those are fewer."""
    if len(batch.pages) >= len(pages[0]):
        return batch, pages
    gathered = [jnp.take(array, batch.pages, axis=0, mode="clip") for array in pages]
    return batch._replace(pages=jnp.arange(len(batch.pages), dtype=jnp.int32)), gathered
