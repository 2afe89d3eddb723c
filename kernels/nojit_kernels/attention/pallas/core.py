"""The attention kernel for any paged cache. A `Cache` says how to fetch pages and how to read a head from them."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from nojit_kernels.attention.pallas.cache import Cache, VisibleKeys
from nojit_kernels.attention.pallas.floats import quantize
from nojit_kernels.attention.pallas.machine import HBM, Int, Machine, Ref, Rows
from nojit_kernels.attention.pallas.schedule import MAX_KV_LEN, BatchIndices, Block, Core, KvRange, Schedule, select
from nojit_kernels.attention.pallas.softmax import Softmax, matmul, repeat_lanes
from nojit_kernels.attention.pallas.tiles import Tile, Tiling, query_shape, round_up
from nojit_kernels.attention.params import LANES, AttentionParams


class Scalars(NamedTuple):
    """The float32 inputs in scalar memory."""

    scales: Ref  # [3]: the score scale, the output scale and `q_scale`
    sinks: Ref | None = None  # [q_heads]
    slopes: Ref | None = None  # [q_heads], for ALiBi

    @staticmethod
    def scaled(
        params: AttentionParams, sinks: jax.Array | None, k_scale: jax.Array, v_scale: jax.Array, q_scale: jax.Array
    ) -> "Scalars":
        score_scale = params.softmax_scale * k_scale * jnp.where(q_scale == 0, 1, q_scale)
        return Scalars(jnp.stack([score_scale, v_scale, q_scale]), sinks)


class _Arrays(NamedTuple):
    batch: BatchIndices
    scalars: Scalars
    queries: Ref  # [tokens, heads, lanes]
    pages: list[Ref]
    results: tuple[Ref, ...]  # the output, shaped like the queries; then any lse, [tokens, 1, padded heads]


class _Scratch(NamedTuple):
    queries: Ref  # one part of a block, in HBM's layout
    results: tuple[Ref, ...]  # likewise
    staged: Ref  # float32 [lanes / 128, queries * heads, 128], for regrouping rows by KV head
    grouped: Ref  # float32 [parts * kv_heads, rows, lanes]: each query head of a group in turn
    slopes: Ref | None  # [parts * kv_heads, rows, 128]
    softmax: Softmax
    kv: list[Ref]
    kv_semaphores: Ref
    query_semaphore: Ref
    result_semaphores: Ref


def attend(
    machine: Machine,
    params: AttentionParams,
    tiling: Tiling,
    cache: Cache[AttentionParams],
    *,
    batch: BatchIndices,
    scalars: Scalars,
    queries: jax.Array,
    pages: list[jax.Array],
) -> tuple[jax.Array, ...]:
    """Attend with `queries` over `pages`. Return the output, the `pages` that `cache` updates, and any lse."""
    tokens, (heads, lanes) = len(queries), query_shape(params)
    # A TPU's vector unit has no float16.
    moved = jnp.bfloat16 if params.dtype == "bfloat16" else jnp.float32
    padded = jnp.pad(queries.astype(moved), ((0, 0), (0, heads - params.q_heads), (0, lanes - params.head_dim)))
    shapes = [jax.ShapeDtypeStruct(padded.shape, moved)]
    if params.return_lse:
        shapes.append(jax.ShapeDtypeStruct((tokens, 1, round_up(heads, LANES)), jnp.float32))

    def kernel(
        batch: BatchIndices,
        scalars: Scalars,
        queries: Ref,
        pages: list[Ref],
        results: list[Ref],
        updated: list[Ref],
        *held: Ref,
    ) -> None:
        pages = cache.prepare(batch, [*updated, *pages[cache.updated :], *held])
        arrays = _Arrays(batch, scalars, queries, pages, tuple(results))
        core = Core(pl.program_id(0) if tiling.cores > 1 else 0, tiling.cores)

        def run(tile: Tile, scratch: _Scratch) -> None:
            work = _TileLoop(machine, params, cache, tile, core, arrays, scratch)
            work.attend_blocks()
            if tile is tiling.tiles[-1]:
                work.blank_unused_rows()

        # Scoped, so that the tile shapes reuse the same VMEM.
        for tile in tiling.tiles:
            pl.run_scoped(functools.partial(run, tile), _allocate(machine, params, cache, tile, arrays))

    first_page = len(jax.tree.leaves((batch, scalars, padded)))
    (out, *lse), updated = pl.pallas_call(
        kernel,
        out_shape=(shapes, [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in pages[: cache.updated]]),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(tiling.cores,),
            in_specs=(HBM, [HBM] * len(pages)),
            out_specs=([HBM] * len(shapes), [HBM] * cache.updated),
            scratch_shapes=cache.held(tiling),
        ),
        input_output_aliases={first_page + at: len(shapes) + at for at in range(cache.updated)},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel",), vmem_limit_bytes=tiling.vmem_limit_bytes
        ),
        interpret=machine.interpret,
        name="paged_attention",
    )(batch, scalars, padded, pages)
    out = out[:, : params.q_heads, : params.head_dim].astype(params.dtype)
    return out, *updated, *(array[:, 0, : params.q_heads] for array in lse)


def _allocate(
    machine: Machine, params: AttentionParams, cache: Cache[AttentionParams], tile: Tile, arrays: _Arrays
) -> _Scratch:
    heads, lanes = query_shape(params)

    def block_of(array: Ref) -> Any:
        return pltpu.VMEM((tile.query_rows, *array.shape[1:]), array.dtype)

    def per_row(width: int) -> Any:
        return pltpu.VMEM((tile.parts * params.kv_heads, tile.head_rows(params.group), width), jnp.float32)

    statistic = per_row(1 if machine.is_cpu else LANES)
    return _Scratch(
        queries=block_of(arrays.queries),
        results=tuple(map(block_of, arrays.results)),
        staged=pltpu.VMEM((lanes // LANES, tile.query_rows * heads, LANES), jnp.float32),
        grouped=per_row(lanes),
        slopes=None if arrays.scalars.slopes is None else statistic,
        softmax=Softmax(statistic, statistic, per_row(lanes)),
        kv=cache.buffers(tile),
        kv_semaphores=pltpu.SemaphoreType.DMA((tile.slots,)),
        query_semaphore=pltpu.SemaphoreType.DMA(()),
        result_semaphores=pltpu.SemaphoreType.DMA((len(arrays.results),)),
    )


@dataclass(frozen=True)
class _TileLoop:
    """One loop over the batch, for the sequences that use `tile`."""

    machine: Machine
    params: AttentionParams
    cache: Cache[AttentionParams]
    tile: Tile
    core: Core
    arrays: _Arrays
    scratch: _Scratch

    @property
    def schedule(self) -> Schedule:
        window = self.params.sliding_window
        window = window and min(window, MAX_KV_LEN)
        alignment = self.tile.keys if self.params.batch_invariant else self.cache.dma_tokens
        return Schedule(self.arrays.batch, self.tile, window, self.core, alignment, self.params.causal)

    def attend_blocks(self) -> None:
        """Attend to each KV tile while prefetching the next, also across blocks and sequences."""
        schedule = self.schedule

        def attend_block(state: tuple[Block, jax.Array]) -> tuple[Block, jax.Array]:
            block, rows_in_flight = state
            following = schedule.after(block)

            def begin(number: Int, _: None) -> None:
                self.group_queries(schedule.part(block, number), number)
                self.fetch_queries(schedule.part_after(block, number, following))

            def step(index: Int) -> None:
                self.fetch_tile(*select(index + 1 < block.tiles, (block, index + 1), (following, 0)))
                self.attend_tile(block, index)

            def end(number: Int, rows_in_flight: jax.Array) -> jax.Array:
                part = schedule.part(block, number)
                self.await_results(rows_in_flight)
                self.ungroup_results(number)
                self.send_results(part.row, part.queries)
                return part.queries

            schedule.for_each_part(block, begin, None)
            pl.loop(0, block.tiles)(step)
            return following, schedule.for_each_part(block, end, rows_in_flight)

        first = schedule.first()
        self.fetch_queries(schedule.part(first, 0))
        self.fetch_tile(first, 0)
        _, rows_in_flight = lax.while_loop(lambda state: state[0].queries > 0, attend_block, (first, jnp.int32(0)))
        self.await_results(rows_in_flight)

    def fetch_tile(self, block: Block, index: Int) -> None:
        slot, kv_range = self.schedule.slot(block, index), self.schedule.range_to_fetch(block, index)
        semaphore = self.scratch.kv_semaphores.at[slot]
        self.cache.fetch(self.arrays.pages, self.scratch.kv, slot, semaphore, self.arrays.batch, kv_range)

    def attend_tile(self, block: Block, index: Int) -> None:
        schedule = self.schedule
        slot, kv_range = schedule.slot(block, index), schedule.kv_range(block, index)
        semaphore = self.scratch.kv_semaphores.at[slot]
        self.cache.wait(self.scratch.kv, slot, semaphore, schedule.range_to_fetch(block, index))

        def attend_part(number: Int, _: None) -> None:
            part = schedule.part(block, number)
            attend = functools.partial(self.attend_heads, part, number, kv_range, slot)
            if self.machine.is_cpu:  # masks are cheap there, and a second copy of the code slows the build
                attend(masked=True)
            else:
                lax.cond(schedule.sees_all(part, kv_range), lambda: attend(masked=False), lambda: attend(masked=True))

        schedule.for_each_part(block, attend_part, None, seeing=kv_range)

    def attend_heads(self, part: Block, number: Int, kv_range: KvRange, slot: Int, masked: bool) -> None:
        params, scratch, window = self.params, self.scratch, self.schedule.window
        # XLA multiplies float32 faster than bfloat16 on a CPU.
        operand = jnp.float32 if self.machine.is_cpu else scratch.queries.dtype
        shape = scratch.grouped.shape[1], self.tile.key_rows
        key = lax.broadcasted_iota(jnp.int32, shape, 1)
        query = lax.rem(lax.broadcasted_iota(jnp.int32, shape, 0), self.tile.query_rows)
        query += part.position - kv_range.start
        visible = key <= jnp.minimum(query, kv_range.tokens - 1) if params.causal else key < kv_range.tokens
        if window:
            visible &= key > query - window
        visible_keys = VisibleKeys(self.schedule.first_visible(kv_range), kv_range.tokens) if masked else None

        def attend_head(head: Int) -> None:
            keys, values = self.cache.load(scratch.kv, slot, head, visible_keys, operand)
            place = self.place_of(number, head)
            scores = matmul(scratch.grouped[place].astype(operand), keys, contract=1)
            scale, cap = self.arrays.scalars.scales[0], params.logits_soft_cap
            scores = cap * jnp.tanh(scores * (scale * (1 / cap))) if cap else scores * scale
            if scratch.slopes is not None:
                scores += repeat_lanes(scratch.slopes[place], scores) * (key - query).astype(jnp.float32)
            scores = jnp.where(visible, scores, -jnp.inf) if masked else scores
            scratch.softmax.update(place, scores, values, self.cache.value_axis)

        # One head of a decode is too little work to fill a TPU's pipelines.
        pl.loop(0, params.kv_heads, unroll=self.tile.queries == 1 and not self.machine.interpret)(attend_head)

    def place_of(self, number: Int, kv_head: Int) -> Int:
        """Return the index of a KV head of part `number` in the buffers that are grouped by KV head."""
        return kv_head if self.tile.parts == 1 else number * self.params.kv_heads + kv_head

    def rows_of(self, number: Int, q_head: Int) -> tuple[Int, Any]:
        group, rows = self.params.group, self.tile.query_rows
        place = self.place_of(number, lax.div(q_head, group))
        return place, pl.ds(pl.multiple_of(lax.rem(q_head, group) * rows, rows), rows)

    def fetch_queries(self, part: Block) -> None:
        source, target = Rows(self.arrays.queries, part.row), Rows(self.scratch.queries)
        self.machine.start_copy(source, target, part.queries, self.scratch.query_semaphore)

    def group_queries(self, part: Block, number: Int) -> None:
        scratch, scalars = self.scratch, self.arrays.scalars
        self.machine.await_copies(Rows(scratch.queries), part.queries, scratch.query_semaphore)
        chunks, heads = range(scratch.staged.shape[0]), scratch.queries.shape[1]
        for chunk in chunks:
            channels = scratch.queries[:, :, pl.ds(chunk * LANES, LANES)]
            scratch.staged[chunk] = channels.astype(jnp.float32).reshape(-1, LANES)

        def quantize_queries() -> None:
            scratch.staged[...] = quantize(scratch.staged[...], scalars.scales[2], self.params.cache_dtype)

        def move(q_head: Int) -> None:
            rows = self.rows_of(number, q_head)
            channels = [self.machine.load_strided(scratch.staged, chunk, q_head, heads) for chunk in chunks]
            scratch.grouped[rows] = jnp.hstack(channels)
            if scratch.slopes is not None and scalars.slopes is not None:
                scratch.slopes[rows] = jnp.full((self.tile.query_rows, scratch.slopes.shape[2]), scalars.slopes[q_head])

        pl.when(scalars.scales[2] != 0)(quantize_queries)
        pl.loop(0, self.params.q_heads)(move)
        pl.loop(0, self.params.kv_heads)(lambda head: scratch.softmax.reset(self.place_of(number, head)))

    def ungroup_results(self, number: Int) -> None:
        scratch, scalars = self.scratch, self.arrays.scalars
        chunks, heads = range(scratch.staged.shape[0]), scratch.queries.shape[1]
        out, *lse = scratch.results

        def move(q_head: Int, logs: list[jax.Array]) -> list[jax.Array]:
            sink = None if scalars.sinks is None else scalars.sinks[q_head]
            rows, log = scratch.softmax.finish(self.rows_of(number, q_head), sink, scalars.scales[1])
            for chunk in chunks:
                channels = rows[:, chunk * LANES : (chunk + 1) * LANES]
                self.machine.store_strided(scratch.staged, chunk, q_head, heads, channels)
            return [
                jnp.where(lax.broadcasted_iota(int, of.shape, 1) == q_head, repeat_lanes(log, of), of) for of in logs
            ]

        blank = [jnp.zeros((ref.shape[0], ref.shape[2]), jnp.float32) for ref in lse]
        for ref, logs in zip(lse, lax.fori_loop(0, self.params.q_heads, move, blank), strict=True):
            ref[...] = logs[:, None, :]
        for chunk in chunks:
            out[:, :, pl.ds(chunk * LANES, LANES)] = scratch.staged[chunk].reshape(-1, heads, LANES).astype(out.dtype)

    def send_results(self, row: Int, count: Int) -> None:
        for index, (buffer, array) in enumerate(zip(self.scratch.results, self.arrays.results, strict=True)):
            self.machine.start_copy(Rows(buffer), Rows(array, row), count, self.scratch.result_semaphores.at[index])

    def await_results(self, count: Int) -> None:
        for index, buffer in enumerate(self.scratch.results):
            self.machine.await_copies(Rows(buffer), count, self.scratch.result_semaphores.at[index])

    def blank_unused_rows(self) -> None:
        """Blank the rows of no sequence: before the first, after the last, and tokens that have no page."""
        batch, size = self.arrays.batch, self.tile.query_rows
        for buffer, value in zip(self.scratch.results, (0, -jnp.inf), strict=False):
            buffer[...] = jnp.full(buffer.shape, value, buffer.dtype)

        @pl.loop(0, jnp.where(self.core.number == 0, batch.live[0] + 1, 0))
        def _(seq: Int) -> None:
            first = jnp.where(seq == 0, 0, batch.end(jnp.maximum(seq - 1, 0)))
            end = jnp.where(seq == batch.live[0], self.arrays.queries.shape[0], batch.starts[seq])

            @pl.loop(0, lax.div(end - first + size - 1, size))
            def _(index: Int) -> None:
                row = first + index * size
                count = jnp.minimum(end - row, size)
                self.send_results(row, count)
                self.await_results(count)
