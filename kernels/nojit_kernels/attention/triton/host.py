"""The host side of the three attention ops: run on tensors it is the JIT path, and traced it is the launch plan."""

from typing import Any, NamedTuple

import triton.language as tl

from nojit_aot import Gpu, Size, cdiv, maximum
from nojit_kernels.attention.params import PagedParams, RaggedParams, ReadonlyParams
from nojit_kernels.attention.triton.attend import attend_gluon, attend_triton
from nojit_kernels.attention.triton.config import Config, configure
from nojit_kernels.attention.triton.hopper import attend_hopper
from nojit_kernels.attention.triton.merge import PARTS, Partials
from nojit_kernels.attention.triton.plan import PLANNERS
from nojit_kernels.attention.triton.portable import attend_portable
from nojit_kernels.attention.triton.prepare import prepare
from nojit_kernels.attention.triton.queues import RECORD
from nojit_kernels.common.triton.launch import Constants

# The last programs start late, where the planners were in their way. Memory is kept busy without them.
_LATE_PROGRAMS = 4
# The scratch has room for so many, and more waves than this would gain little.
_SPLIT_PIECES_PER_PROGRAM = 4


class _Cache(NamedTuple):
    keys: Any
    values: Any
    # Of pages, slots and heads: for keys and then for values. Constants count elements, and others 16 bytes.
    strides: tuple[Any, ...]
    # Elements from `values` to the first value.
    value_offset: int = 0


class _IndexArrays(NamedTuple):
    kv_lens: Any
    tables: Any
    # Both None where each sequence has one token and all are live. The count is the last element of `live`.
    query_starts: Any = None
    live: Any = None


def ragged_paged_attention(
    gpu: Gpu, params: RaggedParams, *, queries: Any, keys: Any, values: Any, kv_cache: Any, kv_lens: Any,
    block_tables: Any, query_start_loc: Any, distribution: Any, attention_sink: Any, **scales_and_results: Any,
) -> None:  # fmt: skip
    config = configure(params, gpu)
    slot = config.slot_heads * 2 * config.lanes
    kv_cache = _stored(gpu, config, kv_cache)
    cache = _Cache(kv_cache, kv_cache, _constants(params.page_size * slot, slot, 2 * config.lanes) * 2, config.lanes)
    new = (keys, values) if params.quantize_on_write else (_stored(gpu, config, keys), _stored(gpu, config, values))
    batch = _IndexArrays(kv_lens, block_tables, query_start_loc, distribution)
    _launch(gpu, config, queries, cache, batch, new=new, sink=attention_sink, **scales_and_results)


def ragged_paged_attention_readonly(
    gpu: Gpu, params: ReadonlyParams, *, q: Any, k_pages: Any, v_pages: Any, kv_lens: Any, page_indices: Any,
    cu_q_lens: Any, num_seqs: Any, attention_sink: Any, **scales_and_results: Any,
) -> None:  # fmt: skip
    config = configure(params, gpu)
    strides = tuple(pages.stride(axis) // config.cache_vector for pages in (k_pages, v_pages) for axis in range(3))
    cache = _Cache(_stored(gpu, config, k_pages), _stored(gpu, config, v_pages), strides)
    batch = _IndexArrays(kv_lens, page_indices, cu_q_lens, num_seqs)
    _launch(gpu, config, q, cache, batch, sink=attention_sink, **scales_and_results)


def paged_attention(
    gpu: Gpu, params: PagedParams, *, q: Any, k_cache: Any, v_cache: Any, block_tables: Any, context_lens: Any,
    alibi_slopes: Any, **results: Any,
) -> None:  # fmt: skip
    head = params.head_dim * params.page_size
    page = params.kv_heads * head
    cache = _Cache(k_cache, v_cache, _constants(page, params.key_pack, head, page, 1, head))
    batch = _IndexArrays(gpu.view(context_lens, "int32"), gpu.view(block_tables, "int32"))
    _launch(gpu, configure(params, gpu), q, cache, batch, slopes=alibi_slopes, **results)


def _constants(*values: int) -> tuple[Any, ...]:
    return tuple(map(tl.constexpr, values))


def _stored(gpu: Gpu, config: Config, array: Any) -> Any:
    return gpu.view(array, "uint8") if config.fp8 else array


def _allocate(gpu: Gpu, config: Config, tokens: Size, seqs: Size) -> tuple[Any, Partials, tuple[Size, ...]]:
    """The queues, the partial results, and the fields of their `Room`."""
    programs = gpu.multiprocessors * config.programs_per_multiprocessor
    runs = maximum((programs - _LATE_PROGRAMS) // config.kv_heads, 1) * config.runs_per_program
    slots = cdiv(programs * _SPLIT_PIECES_PER_PROGRAM, config.kv_heads)
    first_wide_record = runs + seqs
    records = first_wide_record + tokens // config.wide_tokens + seqs + slots
    partial_rows = 2 * runs * config.narrow_tokens + slots * config.slot_tokens
    work = gpu.empty((1 + records, RECORD.value), "int32")
    partials = Partials(
        sums=gpu.empty((partial_rows, config.q_heads, config.head_dim), "float32"),
        statistics=gpu.empty((partial_rows, config.q_heads, 2), "float32"),
        counters=gpu.empty((runs + slots, config.kv_heads, PARTS.value), "int32"),
    )
    return work, partials, (runs, first_wide_record, records, slots, programs, partials.counters.numel())


def _launch(
    gpu: Gpu, config: Config, queries: Any, cache: _Cache, batch: _IndexArrays, *, out: Any, lse: Any = None,
    new: tuple[Any, Any] = (None, None), sink: Any = None, slopes: Any = None,
    k_scale: float = 1.0, v_scale: float = 1.0, q_scale: float = 0.0,
) -> None:  # fmt: skip
    tokens, (seqs, pages_per_seq), num_pages = queries.shape[0], batch.tables.shape, cache.keys.shape[0]
    work, partials, room = _allocate(gpu, config, tokens, seqs)
    options = {"config": Constants(config), "launch_pdl": config.starts_early, "enable_fp_fusion": True}

    live_at = None if batch.live is None else batch.live.shape[0] - 1
    new_strides = (0 if array is None else array.stride(0) for array in new)
    prepare[(PLANNERS.value + cdiv(tokens, config.write_tokens),)](
        *new, cache.keys, *batch, out, lse, work, partials.counters, *new_strides, batch.tables.stride(0),
        out.stride(0), tokens, seqs, pages_per_seq * config.page_size, num_pages, *room, k_scale, v_scale, live_at,
        **options,
    )  # fmt: skip

    entry, loop = (attend_gluon, attend_hopper) if config.hopper else (attend_triton, attend_portable)
    entry[(gpu.multiprocessors * config.programs_per_multiprocessor,)](
        queries, cache.keys, cache.values, batch.tables, sink, slopes, out, lse, work, partials, *cache.strides,
        cache.value_offset, queries.stride(0), batch.tables.stride(0), out.stride(0), num_pages,
        k_scale, v_scale, q_scale, loop, **options,
    )  # fmt: skip
