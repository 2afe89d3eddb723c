"""A warpgroup that attends with 64 rows of each item."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from nojit_kernels.attention.triton.hopper.channels import (
    CONSUMER_ROWS,
    Channels,
    arrive,
    await_filled,
    await_item,
    barrier,
    has_small_heads,
    mma_layout,
    read_split,
    row_layout,
    tile_range,
)
from nojit_kernels.attention.triton.hopper.epilogue import row_numbers, store_sums
from nojit_kernels.attention.triton.hopper.queries import take_queries
from nojit_kernels.attention.triton.merge import Partials
from nojit_kernels.attention.triton.softmax import NO_PEAK, fold, score, score_factor, softmax_step, to_peak
from nojit_kernels.attention.triton.tiles import (
    Queries,
    Results,
    is_seen,
    load_slopes,
    name_rows,
    relative_positions,
    segment_begin,
)
from nojit_kernels.attention.triton.work import NO_ITEM, Split


class _Task(NamedTuple):
    """What stays the same through an item."""

    split: Split
    queries: gl.tensor
    score_scale: gl.tensor
    # Each row's position past the split's first, and its ALiBi slope.
    offset: gl.tensor
    slopes: gl.tensor
    # The number, among all of this program's, of the item's KV tile 0; they are counted downwards.
    tile_zero: gl.tensor


class _State(NamedTuple):
    # Still without the latest tile, whose `weights` and `decay` are waiting.
    sums: gl.tensor
    weights: gl.tensor
    decay: gl.tensor
    largest: gl.tensor
    # [rows, 8]: each thread keeps its own columns' totals, so that the loop needs no shuffles for them.
    totals: gl.tensor


@gluon.jit
def _fence_copies(config: gl.constexpr) -> None:
    """Make the tiles just awaited visible to `wgmma`.

    `cp.async` writes through the generic proxy and `wgmma` reads through the async proxy. The PTX manual requires a
    fence between the two ("Async Proxy"), and only bulk copies imply one. The producer does not wait for its copies, so
    the fence is here, as in CUTLASS. Over an fp8 cache, the converter writes the tiles and has its own.
    """
    if not config.fp8:
        fence_async_shared()


@gluon.jit
def _start_products(channels: Channels, task: _Task, stage: gl.tensor, config: gl.constexpr) -> gl.tensor:
    unused = gl.zeros([CONSUMER_ROWS, config.kv_tokens], gl.float32, mma_layout(config.kv_tokens))
    keys = channels.keys.tiles.index(stage).permute((1, 0))
    return warpgroup_mma(task.queries, keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _group_columns(tile: gl.tensor, columns: gl.constexpr) -> gl.tensor:
    """Reshape to [rows, n, columns]. With 8 columns or more, the middle axis stays within a thread."""
    return tile.reshape(CONSUMER_ROWS, tile.shape[1] // columns, columns)


@gluon.jit
def _decayed(tile: gl.tensor, decay: gl.tensor) -> gl.tensor:
    return tile * gl.convert_layout(decay, gl.SliceLayout(1, tile.type.layout))[:, None]


@gluon.jit
def _weigh(
    products: gl.tensor, task: _Task, kv_tile: gl.tensor, largest: gl.tensor, totals: gl.tensor, masked: gl.constexpr,
    config: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:  # fmt: skip
    key = gl.arange(0, config.kv_tokens, gl.SliceLayout(0, products.type.layout))[None, :]
    # Only these two bits of a key differ between threads, so each score is compared with a constant.
    lead = task.split.first_position - kv_tile * config.kv_tokens + task.offset[:, None] - (key & 6)
    scores = score(products, task.score_scale, task.slopes, -(key & ~6), lead, masked, config)
    # Four short chains for a row, and not one long one.
    tile_largest = gl.convert_layout(gl.max(gl.max(_group_columns(scores, 16), axis=1), axis=1), largest.type.layout)
    weights, decay, largest = softmax_step(scores, tile_largest, score_factor(task.score_scale, config), largest)
    added = gl.convert_layout(gl.sum(_group_columns(weights, 8), axis=1), totals.type.layout, assert_trivial=True)
    return weights, decay, largest, _decayed(totals, decay) + added


@gluon.jit
def _pack(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Pack two weights to a register. A loop that carried 16-bit values would unpack and pack them at every turn."""
    even, odd = weights.reshape(CONSUMER_ROWS, weights.shape[1] // 2, 2).split()
    convert: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(convert, "=r,r,r", [even, odd], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _await_values(channels: Channels, task: _Task, kv_tile: gl.tensor, config: gl.constexpr) -> gl.tensor:
    stage = await_filled(channels.vals, task.tile_zero - kv_tile)
    if config.layout.by_channel:  # its copies bring hidden values along, which may be NaN
        first_key = kv_tile * config.kv_tokens
        whole = is_seen(0, first_key, task.split, config) & is_seen(config.kv_tokens - 1, first_key, task.split, config)
        if not whole:  # two consumers may both do this, and store the same
            layout: gl.constexpr = row_layout(config.dim_block, config.kv_tokens)
            key = gl.arange(0, config.kv_tokens, gl.SliceLayout(0, layout))[None, :]
            tile = channels.vals.tiles.index(stage)
            values = tile.load(layout)
            tile.store(gl.where(is_seen(key, first_key, task.split, config), values, gl.zeros_like(values)))
            fence_async_shared()
            barrier()
    return stage


@gluon.jit
def _start_sums(channels: Channels, state: _State, stage: gl.tensor, config: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = state.sums.type.layout
    tile = channels.vals.tiles.index(stage)
    pairs = gl.join(state.weights.to(gl.int16), (state.weights >> 16).to(gl.int16))
    weights = pairs.reshape(CONSUMER_ROWS, config.kv_tokens).to(tile.dtype, bitcast=True)
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, layout, 2), assert_trivial=True)
    sums = _decayed(state.sums, state.decay)
    return warpgroup_mma(weights, tile.permute((1, 0)) if config.layout.by_channel else tile, sums, is_async=True)


@gluon.jit
def _step(
    channels: Channels, task: _Task, state: _State, kv_tile: gl.tensor, masked: gl.constexpr, config: gl.constexpr
) -> _State:
    """Multiply one tile's keys and the values of the tile before in one go, and then weigh those keys."""
    key_stage = await_filled(channels.keys, task.tile_zero - kv_tile)
    value_stage = _await_values(channels, task, kv_tile + 1, config)
    _fence_copies(config)
    pending_products = _start_products(channels, task, key_stage, config)
    pending_sums = _start_sums(channels, state, value_stage, config)
    products = warpgroup_mma_wait(1, deps=[pending_products])
    arrive(channels.keys.freed, key_stage)
    weights, decay, largest, totals = _weigh(products, task, kv_tile, state.largest, state.totals, masked, config)
    if not has_small_heads(config.dim_block):
        # This passes at once, but ptxas cannot move the next wait above it, and so above the softmax.
        await_filled(channels.vals, task.tile_zero - kv_tile - 1)
    sums, weights = warpgroup_mma_wait(0, deps=[pending_sums, weights])
    arrive(channels.vals.freed, value_stage)
    return _State(sums, _pack(weights, task.queries.dtype), decay, largest, totals)


@gluon.jit
def _attend(
    channels: Channels, task: _Task, first: gl.tensor, last: gl.tensor, config: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Return the sums, peaks and totals over the KV tiles from `last` down to `first`."""
    split = task.split
    stage = await_filled(channels.keys, task.tile_zero - last)
    _fence_copies(config)
    products = warpgroup_mma_wait(0, deps=[_start_products(channels, task, stage, config)])
    arrive(channels.keys.freed, stage)
    largest = gl.full([CONSUMER_ROWS], NO_PEAK, gl.float32, gl.SliceLayout(1, products.type.layout))
    totals = gl.zeros([CONSUMER_ROWS, 8], gl.float32, mma_layout(8))
    weights, decay, largest, totals = _weigh(products, task, last, largest, totals, True, config)
    sums = gl.zeros([CONSUMER_ROWS, config.dim_block], gl.float32, mma_layout(config.dim_block))
    state = _State(sums, _pack(weights, task.queries.dtype), decay, largest, totals)

    # Tiles from `plain_begin` up to `plain_end` are seen whole by every row.
    plain_end = gl.minimum(gl.maximum((split.first_position + 1) // config.kv_tokens, first), last)
    plain_begin = first
    if config.window:
        first_seen = split.first_position + split.token_count - config.window
        plain_begin = gl.minimum(gl.maximum(gl.cdiv(first_seen, config.kv_tokens), first), plain_end)
    for kv_tile in range(last - 1, plain_end - 1, -1):
        state = _step(channels, task, state, kv_tile, True, config)
    for kv_tile in range(plain_end - 1, plain_begin - 1, -1):
        state = _step(channels, task, state, kv_tile, False, config)
    if config.window:
        for kv_tile in range(plain_begin - 1, first - 1, -1):
            state = _step(channels, task, state, kv_tile, True, config)

    stage = _await_values(channels, task, first, config)
    _fence_copies(config)
    sums = warpgroup_mma_wait(0, deps=[_start_sums(channels, state, stage, config)])
    arrive(channels.vals.freed, stage)
    return sums, to_peak(state.largest, score_factor(task.score_scale, config)), gl.sum(state.totals, axis=1)


@gluon.jit
def _attend_by_segments(
    channels: Channels, task: _Task, first: gl.tensor, last: gl.tensor, carried: gl.tensor, consumer: gl.constexpr,
    config: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:  # fmt: skip
    """Attend to each segment alone, and fold the results. The registers hold one set of sums, and `carried` another."""
    layout: gl.constexpr = mma_layout(config.dim_block)
    by_row: gl.constexpr = gl.SliceLayout(1, layout)
    row, dim = row_numbers(consumer, layout), gl.arange(0, config.dim_block, gl.SliceLayout(0, layout))
    sums = gl.zeros([CONSUMER_ROWS, config.dim_block], gl.float32, layout)
    peak, total = gl.full([CONSUMER_ROWS], NO_PEAK, gl.float32, by_row), gl.zeros([CONSUMER_ROWS], gl.float32, by_row)
    end = last + 1
    while end > first:
        begin = segment_begin(first, end - 1, config)
        sums, more_peak, more_total = _attend(channels, task, begin, end - 1, config)
        more_peak, more_total = gl.convert_layout(more_peak, by_row), gl.convert_layout(more_total, by_row)
        # Each thread reads back only what it wrote.
        cells = carried + (gl.program_id(0) * config.tile_rows + row)[:, None] * config.dim_block + dim[None, :]
        if end <= last:
            sums, peak, total = fold(gl.load(cells), peak, total, sums, more_peak, more_total)
        else:
            peak, total = more_peak, more_total
        if begin > first:
            gl.store(cells, sums)
        end = begin
    return sums, peak, total


@gluon.jit
def consume(
    channels: Channels, queries: Queries, results: Results, partials: Partials, consumer: gl.constexpr,
    config: gl.constexpr,
) -> None:  # fmt: skip
    items, tiles = 0, 0
    item = await_item(channels, items)
    while item != NO_ITEM:
        split, kv_head = read_split(channels, items), item % config.kv_heads
        first, last = tile_range(split, config)
        if consumer == 0 or split.token_count * config.group > CONSUMER_ROWS:
            rows = name_rows(row_numbers(consumer, mma_layout(config.kv_tokens)), split, kv_head, config)
            operand, scale = take_queries(channels, queries, consumer, config)
            position = relative_positions(rows, split, config)
            task = _Task(split, operand, scale, position, load_slopes(queries, rows), tiles + last)
            if config.batch_invariant:
                sums, peak, total = _attend_by_segments(channels, task, first, last, partials.carried, consumer, config)
            else:
                sums, peak, total = _attend(channels, task, first, last, config)
            if not has_small_heads(config.dim_block):
                arrive(channels.queries.freed, 0)
            store_sums(sums, peak, total, channels, items, kv_head, results, partials, consumer, config)
        else:  # no rows for this consumer, which only lets the tiles pass
            arrive(channels.queries.freed, 0)
            for tile in range(tiles, tiles + last - first + 1):
                arrive(channels.keys.freed, await_filled(channels.keys, tile))
                arrive(channels.vals.freed, await_filled(channels.vals, tile))
        items += 1
        tiles += last - first + 1
        item = await_item(channels, items)
    arrive(channels.queries.freed, 0)
