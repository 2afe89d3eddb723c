"""The host side of the three attention ops: run on tensors it is the JIT path, and traced it is the launch plan."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from triton import next_power_of_2

from nojit_aot import Gpu, Size, cdiv, maximum, minimum
from nojit_kernels.attention.params import RAGGED_NAMES, AttentionParams
from nojit_kernels.attention.triton import capacity as capacities
from nojit_kernels.attention.triton.attend import attend_gluon, attend_triton
from nojit_kernels.attention.triton.config import Config, OpConfig, configure, configure_op
from nojit_kernels.attention.triton.finish import HEADS_PER_PROGRAM, finish
from nojit_kernels.attention.triton.hopper import attend_hopper
from nojit_kernels.attention.triton.layouts import CacheArguments
from nojit_kernels.attention.triton.merge import PARTS, Partials
from nojit_kernels.attention.triton.portable import attend_portable
from nojit_kernels.attention.triton.prepare import prepare
from nojit_kernels.attention.triton.scheduler import step as scheduler
from nojit_kernels.attention.triton.scheduler.balanced import SCHEDULER_PROGRAMS
from nojit_kernels.attention.triton.scheduler.spans import SPAN_RECORD
from nojit_kernels.attention.triton.write import write
from nojit_kernels.common.triton.launch import Constants

# About as many of `finish`'s programs as fit on a multiprocessor.
_FINISH_PROGRAMS = 6
# Left to itself, ptxas may spill to stay within 64.
_PREPARE_REGISTERS = 72


class _Batch(NamedTuple):
    """The index arrays and their sizes, as the first parameters of each kernel that reads them."""

    kv_lens: Any
    tables: Any
    # These three are None where each sequence has one token and all are live.
    query_starts: Any
    counts: Any
    live_at: int | None
    table_stride: Size
    tokens: Size
    seqs: Size
    longest_context: Size


class _Step(NamedTuple):
    """See `capacity.step_shapes`."""

    tables: Any
    tokens: Any
    work: Any


class _Layer(NamedTuple):
    """The arguments that change from layer to layer."""

    queries: Any
    new_keys: Any
    new_values: Any
    cache: CacheArguments
    sink: Any
    slopes: Any
    out: Any
    lse: Any
    k_scale: float
    v_scale: float
    q_scale: float

    @property
    def new_strides(self) -> tuple[Size, Size]:
        return (0, 0) if self.new_keys is None else (self.new_keys.stride(0), self.new_values.stride(0))


def attend_once(gpu: Gpu, params: AttentionParams, **arguments: Any) -> None:
    """Schedule the batch and attend, in a single call."""
    config = configure(params, gpu, step=params.batch_invariant)
    layer = _layer(gpu, params, config, arguments)
    batch = _batch(gpu, params, arguments, layer.queries.shape[0])
    if not params.batch_invariant:
        _prepare_and_attend(gpu, params, config, batch, layer)
        return
    declared = capacities.step_shapes(params, batch.tokens, *batch.tables.shape)
    step = _Step(*(gpu.empty(shape, "int32") for shape in declared.values()))
    _schedule(gpu, params, config, batch, step)
    _attend_step(gpu, params, config, step, layer)


def schedule_step(gpu: Gpu, params: AttentionParams, **arguments: Any) -> None:
    """Schedule the batch into the step's arrays."""
    batch = _batch(gpu, params, arguments, arguments.get("tokens"))
    _schedule(gpu, params, configure(params, gpu, step=True), batch, _step(arguments))


def attend_layer(gpu: Gpu, params: AttentionParams, **arguments: Any) -> None:
    """Attend for one layer, as the step's arrays say."""
    config = configure(params, gpu, step=True)
    _attend_step(gpu, params, config, _step(arguments), _layer(gpu, params, config, arguments))


def _by_ragged_names(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {RAGGED_NAMES.get(name, name): value for name, value in arguments.items()}


def _batch(gpu: Gpu, params: AttentionParams, arguments: Mapping[str, Any], tokens: Size | None) -> _Batch:
    named = _by_ragged_names(arguments)
    kv_lens, tables = gpu.view(named["kv_lens"], "int32"), gpu.view(named["block_tables"], "int32")
    counts, (seqs, pages_per_seq) = named.get("distribution", named.get("num_seqs")), tables.shape
    live_at = None if counts is None else counts.shape[0] - 1
    sizes = tables.stride(0), seqs if tokens is None else tokens, seqs, pages_per_seq * params.page_size
    return _Batch(kv_lens, tables, named.get("query_start_loc"), counts, live_at, *sizes)


def _step(arguments: Mapping[str, Any]) -> _Step:
    return _Step(*(arguments[f"step_{name}"] for name in _Step._fields))


def _layer(gpu: Gpu, params: AttentionParams, config: Config, arguments: Mapping[str, Any]) -> _Layer:
    named, layout = _by_ragged_names(arguments), config.layout
    new_keys, new_values = layout.new_tokens(gpu, arguments)
    return _Layer(
        named["queries"], new_keys, new_values, layout.cache(gpu, params, arguments),
        named.get("attention_sink"), named.get("alibi_slopes"), named["out"], named.get("lse"),
        named.get("k_scale", 1.0), named.get("v_scale", 1.0), named.get("q_scale", 0.0),
    )  # fmt: skip


def _options(config: OpConfig) -> dict[str, Any]:
    # The compiler might fuse one copy of an expression and not another, which would change the bits.
    fuses = not config.batch_invariant
    return {"config": Constants(config), "launch_pdl": config.starts_early, "enable_fp_fusion": fuses}


def _programs(gpu: Gpu, config: Config) -> Size:
    return gpu.multiprocessors * config.programs_per_multiprocessor


def _step_capacity(gpu: Gpu, params: AttentionParams, config: Config, step: _Step) -> capacities.StepCapacity:
    sizes = step.tokens.shape[0], *step.tables.shape
    return capacities.step_capacity(params, config.tile_sizes, _programs(gpu, config), *sizes)


def _partials(gpu: Gpu, config: Config, rows: Size, counters: Any = None) -> Partials:
    sums = gpu.empty((rows, config.q_heads, config.head_dim), "float32")
    statistics, carried = gpu.empty((rows, config.q_heads, 2), "float32"), None
    if config.batch_invariant and config.hopper:
        carried = gpu.empty((_programs(gpu, config), config.tile_rows, config.dim_block), "float32")
    return Partials(sums, statistics, counters, carried)


def _prepare_and_attend(gpu: Gpu, params: AttentionParams, config: Config, batch: _Batch, layer: _Layer) -> None:
    capacity = capacities.batch_capacity(params, config.tile_sizes, _programs(gpu, config), batch.tokens, batch.seqs)
    work = gpu.empty((1 + capacity.records, capacities.RECORD_WORDS), "int32")
    counters = gpu.empty((capacity.ranges + capacity.slots, config.kv_heads, PARTS.value), "int32")
    prepare[(SCHEDULER_PROGRAMS.value + cdiv(batch.tokens, config.write_tokens),)](
        *batch, layer.new_keys, layer.new_values, layer.cache.keys, layer.out, layer.lse, work, counters,
        *layer.new_strides, layer.out.stride(0), layer.cache.keys.shape[0], counters.numel(), *capacity,
        layer.k_scale, layer.v_scale, maxnreg=_PREPARE_REGISTERS, **_options(config),
    )  # fmt: skip
    _attend(gpu, config, layer, batch.tables, work, None, _partials(gpu, config, capacity.partial_rows, counters))


def _attend(gpu: Gpu, config: Config, layer: _Layer, tables: Any, work: Any, tokens: Any, partials: Partials) -> None:
    entry, loop = (attend_gluon, attend_hopper) if config.hopper else (attend_triton, attend_portable)
    cache = layer.cache
    entry[(_programs(gpu, config),)](
        layer.queries, cache.keys, cache.values, tables, layer.sink, layer.slopes, layer.out, layer.lse, work, tokens,
        partials, *cache.strides, cache.value_offset, layer.queries.stride(0), tables.stride(0), layer.out.stride(0),
        cache.keys.shape[0], layer.k_scale, layer.v_scale, layer.q_scale, loop, **_options(config),
    )  # fmt: skip


def _schedule(gpu: Gpu, params: AttentionParams, config: Config, batch: _Batch, step: _Step) -> None:
    capacity, options = _step_capacity(gpu, params, config, step), _options(configure_op(params, gpu, step=True))
    lanes = config.seq_block if gpu.bucket["seqs"] <= config.seq_block else capacities.MAX_SHARING_SEQS
    sort_keys, sorted_seqs, shared_ends = (gpu.empty((lanes,), "int32") for _ in range(3))
    spans, sorted_starts = gpu.empty((capacity.spans, SPAN_RECORD.value), "int32"), gpu.empty((batch.seqs,), "int32")
    partial_tiles = gpu.empty((capacity.scheduler.records,), "int32")
    # ALiBi would need each row's position, so no sequence may share.
    sharing = (
        config.segment_keys if config.batch_invariant else config.kv_tokens,
        0 if config.alibi else config.decode_tokens,
    )

    scheduler.sort_sequences[(maximum(batch.seqs, 1),)](
        *batch, *sharing, step.tables, step.tables.stride(0), step.work, spans, sort_keys, sorted_starts, lanes,
        **options,
    )  # fmt: skip
    scheduler.compare_neighbours[(minimum(batch.seqs, lanes),)](
        *batch, *sharing, sort_keys, sorted_seqs, shared_ends, lanes, **options
    )
    scheduler.build_tree[(1,)](
        *batch, *sharing, sorted_seqs, shared_ends, step.work, step.tokens, spans, sorted_starts,
        capacity.sharing_tokens, capacity.shared_rows, capacity.scheduler.partial_rows, lanes, num_warps=8, **options,
    )  # fmt: skip
    scheduler.schedule_spans[(1 if config.batch_invariant else SCHEDULER_PROGRAMS.value,)](
        step.work, spans, partial_tiles, *capacity.scheduler, **_options(config)
    )
    # Also for an empty batch, since its wait completes the schedule before any layer starts.
    scheduler.describe_tokens[(maximum(batch.tokens, 1),)](
        *batch, step.work, step.tokens, sorted_starts, partial_tiles, capacity.scheduler.records, **options
    )


def _attend_step(gpu: Gpu, params: AttentionParams, config: Config, step: _Step, layer: _Layer) -> None:
    capacity, options = _step_capacity(gpu, params, config, step), _options(configure_op(params, gpu, step=True))
    tokens, partials = layer.queries.shape[0], _partials(gpu, config, capacity.partial_rows)
    if config.layout.written:
        write[(cdiv(tokens, config.write_tokens),)](
            layer.new_keys, layer.new_values, layer.cache.keys, step.work, step.tokens, *layer.new_strides, tokens,
            layer.cache.keys.shape[0], layer.k_scale, layer.v_scale, config.write_tokens, **options,
        )  # fmt: skip
    _attend(gpu, config, layer, step.tables, step.work, step.tokens, partials)
    merges = tokens * cdiv(config.q_heads, HEADS_PER_PROGRAM.value)
    # With few KV heads, a decode has many splits.
    dim_block, rows_in_flight = next_power_of_2(config.head_dim), 8 if config.kv_heads >= 8 else 16
    finish[(minimum(merges, gpu.multiprocessors * _FINISH_PROGRAMS),)](
        layer.out, layer.lse, layer.sink, step.work, step.tokens, partials.sums, partials.statistics,
        layer.out.stride(0), tokens, capacity.scheduler.records, _programs(gpu, config), layer.v_scale, dim_block,
        rows_in_flight, **options,
    )  # fmt: skip
