"""Write the new tokens to the cache. Every write ends before any page is read, so no fetch sees stale data."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from nojit_kernels.attention.pallas.floats import as_bits
from nojit_kernels.attention.pallas.interleaved import InterleavedCache
from nojit_kernels.attention.pallas.machine import HBM, Int, Machine, Ref, Rows
from nojit_kernels.attention.pallas.schedule import BatchIndices, KvRange
from nojit_kernels.attention.pallas.tiles import Tile, Tiling
from nojit_kernels.attention.pallas.token_rows import TokenRows
from nojit_kernels.attention.params import LANES, RaggedParams

# The new tokens are interleaved this many at a time, while the next are fetched.
_CHUNK = Tile(queries=1, keys=LANES, min_q_len=1, max_q_len=1)


def write_pages(machine: Machine, batch: BatchIndices, slots: Ref, kv_cache: Ref, semaphore: Ref) -> None:
    """Copy `slots`, the new tokens in the cache's layout, into `kv_cache`, with one DMA for each page."""
    num_pages, page_size = kv_cache.shape[:2]

    def write_sequence(seq: Int, written: Int) -> Int:
        kv_len = batch.kv_len(seq)
        new = jnp.minimum(batch.q_len(seq), kv_len)
        row = batch.end(seq) - new

        def write_page(page: Int, slot: Int, before: Int, count: Int, written: Int) -> Int:
            count = jnp.where((page >= 0) & (page < num_pages), count, 0)
            machine.start_copy(Rows(slots, row + before), Rows(kv_cache, slot, (page,)), count, semaphore)
            return written + count

        return batch.for_each_page(seq, kv_len - new, new, page_size, write_page, written)

    machine.await_copies(Rows(slots), lax.fori_loop(0, batch.live[0], write_sequence, 0), semaphore)


def write_first(
    machine: Machine, params: RaggedParams, batch: BatchIndices, keys: jax.Array, values: jax.Array, kv_cache: jax.Array
) -> jax.Array:
    """Write `keys` and `values` to `kv_cache` in a separate kernel. This works for any shape and device."""
    words, pack, lanes = params.slot_shape
    rows = jnp.stack([as_bits(keys), as_bits(values)], axis=2).reshape(len(keys), -1, params.head_dim)
    rows = jnp.pad(rows, ((0, 0), (0, words * pack - rows.shape[1]), (0, lanes - params.head_dim)))
    written: jax.Array = pl.pallas_call(
        lambda batch, slots, _, kv_cache, semaphore: write_pages(machine, batch, slots, kv_cache, semaphore),
        out_shape=jax.ShapeDtypeStruct(kv_cache.shape, kv_cache.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(1,),
            in_specs=(HBM, HBM),
            out_specs=HBM,
            scratch_shapes=[pltpu.SemaphoreType.DMA(())],
        ),
        input_output_aliases={len(batch) + 1: 0},
        interpret=machine.interpret,
        name="write_kv",
    )(batch, lax.bitcast_convert_type(rows.reshape(-1, words, pack, lanes), keys.dtype), kv_cache)
    return written


class WritingCache(InterleavedCache):
    """Interleaves the new tokens in VMEM, writes them to the cache, and keeps them in VMEM for attention.

    Its `pages` are the cache, the keys and the values.
    """

    updated = 1

    @property
    def needs_no_conversion(self) -> bool:
        """False if XLA must pad or quantize the new tokens. It then interleaves them in the same pass."""
        params = self.params
        return self._new.token_shape == (params.kv_heads, params.head_dim) and not params.quantize_on_write

    @property
    def _new(self) -> TokenRows:
        return TokenRows(self.machine, self.params)

    def held(self, tiling: Tiling) -> list[Any]:
        dtype = self.machine.buffer_dtype(self.params.cache_dtype)
        return [pltpu.VMEM((tiling.held_tokens, *self.params.slot_shape), dtype)]

    def prepare(self, batch: BatchIndices, pages: list[Ref]) -> list[Ref]:
        kv_cache, keys, values, held = pages
        interleave = functools.partial(self._interleave, batch.starts[batch.live[0]], [keys, values], held)
        pl.run_scoped(interleave, self._new.buffers(_CHUNK), pltpu.SemaphoreType.DMA((_CHUNK.slots,)))
        pl.run_scoped(functools.partial(write_pages, self.machine, batch, held, kv_cache), pltpu.SemaphoreType.DMA(()))
        return [kv_cache, held]

    def fetch(
        self, pages: list[Ref], buffers: list[Ref], slot: Int, semaphore: Ref, batch: BatchIndices, kv_range: KvRange
    ) -> None:
        kv_cache, held = pages
        first_new = batch.kv_len(kv_range.seq) - batch.q_len(kv_range.seq)
        old = jnp.clip(first_new - kv_range.start, 0, kv_range.tokens)
        super().fetch([kv_cache], buffers, slot, semaphore, batch, kv_range._replace(tokens=old))
        row = batch.starts[kv_range.seq] + (kv_range.start + old - first_new)
        self.machine.start_copy(Rows(held, row), Rows(buffers[0], old, (slot,)), kv_range.tokens - old, semaphore)

    def _interleave(self, tokens: Int, arrays: list[Ref], held: Ref, buffers: list[Ref], semaphores: Ref) -> None:
        machine, size = self.machine, _CHUNK.keys
        # The heads whose keys and values fill whole words.
        together = max(held.shape[2] // 2, 1)

        def chunk(index: Int) -> tuple[Int, Int]:
            return lax.rem(index, _CHUNK.slots), jnp.clip(tokens - index * size, 0, size)

        def fetch(index: Int) -> None:
            slot, count = chunk(index)
            for array, buffer in zip(self._new.split_lanes(arrays), buffers, strict=True):
                machine.start_copy(Rows(array, index * size), Rows(buffer, 0, (slot,)), count, semaphores.at[slot])

        def step(index: Int) -> None:
            fetch(index + 1)
            slot, count = chunk(index)
            for buffer in buffers:
                machine.await_copies(Rows(buffer, 0, (slot,)), count, semaphores.at[slot])

            @pl.loop(0, self.params.kv_heads, step=together)
            def _(head: Int) -> None:
                rows = [row for at in range(together) for row in self._new.load_packed(buffers, slot, head + at)]
                machine.store_packed(held, index * size, 2 * head, rows)

        fetch(0)
        pl.loop(0, lax.div(tokens + size - 1, size))(step)
