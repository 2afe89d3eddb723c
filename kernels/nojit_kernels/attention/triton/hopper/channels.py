"""The shared memory through which the warpgroups pass items and tiles."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from nojit_kernels.attention.triton.work import RECORD, Split

# Triton 3.6 has the longer names.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

CONSUMER_ROWS = gl.constexpr(64)
_CONSUMERS = gl.constexpr(2)
_THREADS = gl.constexpr(128)  # of a warpgroup
# Every thread holds the one element.
_SCALAR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
# Each 16 columns of all rows are adjacent, as a page's values are in the classic cache.
_BY_16_COLUMNS = gl.constexpr(gl.NVMMASharedLayout(32, 16, rank=2))
_WORDS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Of a block's 227 KB, less the barriers.
_TILE_BYTES = gl.constexpr(224 * 1024)


class Ring(NamedTuple):
    """Tile `n` of all that a program reads goes through stage `n % stages`."""

    tiles: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor


class Channels(NamedTuple):
    # One stage, with a tile for each consumer. The item and its record go with it; records take two places by turns.
    queries: Ring
    item: gl.shared_memory_descriptor
    records: gl.shared_memory_descriptor
    # What the consumers read, and what the producer fills. They are the same, except for an fp8 cache.
    keys: Ring
    vals: Ring
    stored_keys: Ring
    stored_vals: Ring


@gluon.constexpr_function
def has_small_heads(dim_block: int) -> bool:
    """Say whether a consumer has the registers to hold its queries, and the shared memory to reorder its output."""
    return dim_block <= 128


@gluon.constexpr_function
def _tiles_that_fit(stages: int, kv_tokens: int, dim_block: int) -> int:
    """Return how many tiles, of keys and values together, fit beside the queries and the output."""
    reserved = 128 * dim_block * 2 * (2 if dim_block <= 128 else 1)
    return min(2 * stages, (_TILE_BYTES.value - reserved) // (kv_tokens * dim_block * 2))


@gluon.constexpr_function
def _by_8_columns(rows: int, columns: int) -> Any:
    """Return a layout in which each 8 columns of all rows are adjacent, as in the classic cache. It has no swizzle."""
    down = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    across = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)]
    return gl.SharedLinearLayout([*across[:3], *down, *across[3:]], alignment=128)


@gluon.constexpr_function
def row_layout(rows: int, dim_block: int, vector: int = 8) -> Any:
    """Return a layout for accesses of `vector` elements. A thread has neighbouring rows, mostly of one page."""
    across = dim_block // vector
    return gl.BlockedLayout([rows * across // 128, vector], [32 // across, across], [4, 1], [1, 0])


@gluon.constexpr_function
def mma_layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(barriers.index(index), arrivals)
    return barriers


@gluon.jit
def _ring(
    dtype: gl.constexpr, shape: gl.constexpr, layout: gl.constexpr, fillers: gl.constexpr, readers: gl.constexpr
) -> Ring:
    tiles = gl.allocate_shared_memory(dtype, shape, layout)
    return Ring(tiles, _barriers(shape[0], fillers), _barriers(shape[0], readers))


@gluon.jit
def open_channels(dtype: gl.constexpr, config: gl.constexpr) -> Channels:
    """Allocate the rings. Each thread that copies arrives at `filled`; a warpgroup that reads arrives once."""
    tokens: gl.constexpr = config.kv_tokens
    dims: gl.constexpr = config.dim_block
    query_tiles = gl.allocate_shared_memory(dtype, [_CONSUMERS, CONSUMER_ROWS, dims], _SWIZZLED)
    queries = Ring(query_tiles, _barriers(1, _THREADS + 1), _barriers(1, _CONSUMERS + config.fp8))
    item, records = (
        gl.allocate_shared_memory(gl.int32, [1], _WORDS),
        gl.allocate_shared_memory(gl.int32, [2, RECORD], _WORDS),
    )
    if config.fp8:
        # From fp8, float16 is one instruction away and bfloat16 four.
        keys = _ring(gl.float16, [2, tokens, dims], _SWIZZLED, 1, _CONSUMERS)
        vals = _ring(gl.float16, [2, tokens, dims], _SWIZZLED, 1, _CONSUMERS)
        plain: gl.constexpr = gl.SwizzledSharedLayout(16, 1, 1, [1, 0])
        stored_keys = _ring(gl.uint8, [config.stages, tokens, dims], plain, _THREADS, 1)
        stored_vals = _ring(gl.uint8, [config.stages, tokens, dims], plain, _THREADS, 1)
    else:
        tiles: gl.constexpr = _tiles_that_fit(config.stages, tokens, dims)  # an odd one goes to values, held longer
        if config.layout.by_channel:
            keys = _ring(dtype, [tiles // 2, tokens, dims], _by_8_columns(tokens, dims), _THREADS, _CONSUMERS)
            vals = _ring(dtype, [tiles - tiles // 2, dims, tokens], _BY_16_COLUMNS, _THREADS, _CONSUMERS)
        else:
            keys = _ring(dtype, [tiles // 2, tokens, dims], _SWIZZLED, _THREADS, _CONSUMERS)
            vals = _ring(dtype, [tiles - tiles // 2, tokens, dims], _SWIZZLED, _THREADS, _CONSUMERS)
        stored_keys, stored_vals = keys, vals
    return Channels(queries, item, records, keys, vals, stored_keys, stored_vals)


@gluon.jit
def _place(ring: Ring, count: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return the stage of tile number `count`, and the parity of that stage's use."""
    stages: gl.constexpr = ring.filled.shape[0]
    count = count.to(gl.uint32)
    return (count % stages).to(gl.int32), (count // stages & 1).to(gl.int32)


@gluon.jit
def await_freed(ring: Ring, count: gl.tensor) -> gl.tensor:
    stage, parity = _place(ring, count)
    mbarrier.wait(ring.freed.index(stage), parity ^ 1)  # passes at once the first time round
    return stage


@gluon.jit
def await_filled(ring: Ring, count: gl.tensor) -> gl.tensor:
    stage, parity = _place(ring, count)
    mbarrier.wait(ring.filled.index(stage), parity)
    return stage


@gluon.jit
def arrive(barriers: gl.shared_memory_descriptor, stage: gl.tensor) -> None:
    """Arrive at a barrier once, when all four warps are here."""
    barrier()
    mbarrier.arrive(barriers.index(stage))


@gluon.jit
def copy_tile(ring: Ring, count: gl.tensor, bases: gl.tensor, offsets: gl.tensor, mask: gl.tensor) -> None:
    """Start to copy a tile from `bases + offsets`, 16 bytes at a time. What is masked becomes 0."""
    vector: gl.constexpr = 128 // ring.tiles.dtype.primitive_bitwidth
    pointers = gl.max_contiguous(gl.multiple_of(bases + offsets, [16, 16]), [1, vector])
    stage = await_freed(ring, count)
    async_load(ring.tiles.index(stage), pointers, mask)
    async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)


@gluon.jit
def announce(channels: Channels, item: gl.tensor) -> None:
    """Pass `item` to the consumers. They get it once the copies of its queries and record have landed."""
    channels.item.store(gl.full([1], item, gl.int32, _SCALAR))
    async_copy.mbarrier_arrive(channels.queries.filled.index(0), increment_count=False)
    arrive(channels.queries.filled, 0)


@gluon.jit
def await_item(channels: Channels, items: gl.tensor) -> gl.tensor:
    await_filled(channels.queries, items)
    return gl.max(channels.item.load(_SCALAR), axis=0)


@gluon.jit
def _pick(vector: gl.tensor, position: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, vector.shape[0], vector.type.layout) == position, vector, 0), axis=0)


@gluon.jit
def read_split(channels: Channels, items: gl.tensor) -> Split:
    record = channels.records.index(items & 1).load(gl.BlockedLayout([RECORD], [32], [4], [0]))
    return Split(
        _pick(record, 0), _pick(record, 1), _pick(record, 2), _pick(record, 3), _pick(record, 4), _pick(record, 5),
        _pick(record, 6), _pick(record, 7), _pick(record, 8), _pick(record, 9), _pick(record, 10), _pick(record, 11),
    )  # fmt: skip


@gluon.jit
def tile_range(split: Split, config: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return a split's first and last KV tile. A split with no keys has one, which is all masked."""
    first = split.kv_begin // config.kv_tokens
    return first, gl.maximum((split.kv_end - 1) // config.kv_tokens, first)
