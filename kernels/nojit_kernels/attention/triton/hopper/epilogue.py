"""What a consumer does with its sums: write the output, or a partial result and perhaps merge."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nojit_kernels.attention.triton.hopper.channels import (
    CONSUMER_ROWS,
    Channels,
    await_item,
    has_small_heads,
    read_split,
    row_layout,
)
from nojit_kernels.attention.triton.merge import Partials, is_last_done, merge_rows, share_merge, store_partials
from nojit_kernels.attention.triton.tiles import Results, finish_rows, locate_rows, name_rows
from nojit_kernels.attention.triton.work import NO_ITEM, Split, is_partial

# A merge has 64 sums in flight for each thread.
_MERGE_SUMS = gl.constexpr(64 * 128)
_SLICE_ROWS = gl.constexpr(16)
_SLICES = gl.constexpr(CONSUMER_ROWS.value // _SLICE_ROWS.value)
# Past every tile, so that each access is masked.
_NO_ROW = gl.constexpr(1024)


@gluon.constexpr_function
def _output_layout(dims: int) -> Any:
    """Return the layout of the stores: whole rows through shared memory, or else whole sectors by shuffles."""
    if has_small_heads(dims):
        return row_layout(CONSUMER_ROWS.value, dims)
    registers = [[0, 1], [0, 2], *([0, 1 << bit] for bit in range(4, dims.bit_length() - 1)), [8, 0]]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [CONSUMER_ROWS.value, dims])


@gluon.jit
def row_numbers(consumer: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return consumer * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, layout))


@gluon.jit
def _merge(
    first: gl.tensor, rows: gl.constexpr, split: Split, kv_head: gl.tensor, results: Results, partials: Partials,
    config: gl.constexpr,
) -> None:  # fmt: skip
    across: gl.constexpr = min(config.dim_block // 4, 32)
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 32 // across, across], [4, 1, 1], [2, 1, 0])
    row = gl.arange(0, rows, gl.SliceLayout(1, gl.SliceLayout(1, layout)))
    dim = gl.arange(0, config.dim_block, gl.SliceLayout(0, gl.SliceLayout(1, layout)))
    splits: gl.constexpr = _MERGE_SUMS // (rows * config.dim_block)
    number = gl.arange(0, splits, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    merge_rows(first + row, number, dim, split, kv_head, results, partials, config)


@gluon.jit
def _merge_few_rows(
    split: Split, kv_head: gl.tensor, results: Results, partials: Partials, config: gl.constexpr
) -> None:
    """Merge if this split is the last. Other idle programs run the code with no rows, which brings it into L2."""
    last = is_last_done(partials, split, kv_head, 0, config)
    if last or split.next_record == 0:
        for first in range(0, split.token_count * config.group, config.decode_merge_rows):
            _merge(gl.where(last, first, _NO_ROW), config.decode_merge_rows, split, kv_head, results, partials, config)


@gluon.jit
def _merge_in_slices(
    idle: gl.tensor, split: Split, kv_head: gl.tensor, results: Results, partials: Partials, consumer: gl.constexpr,
    config: gl.constexpr,
) -> None:  # fmt: skip
    """Share a merge with the idle programs, since one multiprocessor takes a microsecond to read each split."""
    offer = 0
    for number in gl.static_range(_SLICES):
        offer |= (idle & ((consumer * _SLICES + number) % split.num_splits == split.number)).to(gl.int32) << number
    slices = share_merge(partials, split, kv_head, consumer, offer, config)
    end = gl.minimum(split.token_count * config.group, (consumer + 1) * CONSUMER_ROWS)
    for first in range(consumer * CONSUMER_ROWS, end, _SLICE_ROWS):
        if slices & 1:
            _merge(first, _SLICE_ROWS, split, kv_head, results, partials, config)
        slices >>= 1


@gluon.jit
def store_sums(
    sums: gl.tensor, peak: gl.tensor, total: gl.tensor, channels: Channels, items: gl.tensor, kv_head: gl.tensor,
    results: Results, partials: Partials, consumer: gl.constexpr, config: gl.constexpr,
) -> None:  # fmt: skip
    split = read_split(channels, items)  # again, so that its fields need no registers through the loop
    layout: gl.constexpr = sums.type.layout
    rows = name_rows(row_numbers(consumer, layout), split, kv_head, config)
    peak, total = (
        gl.convert_layout(peak, gl.SliceLayout(1, layout)),
        gl.convert_layout(total, gl.SliceLayout(1, layout)),
    )
    if not is_partial(split, config):
        out = sums * finish_rows(results, split.first_token, rows, peak, total, config)[:, None]
        order: gl.constexpr = _output_layout(config.dim_block)
        out_rows = name_rows(row_numbers(consumer, order), split, kv_head, config)
        out_dim = gl.arange(0, config.dim_block, gl.SliceLayout(0, order))
        pointers, mask = locate_rows(results.out, results.out_stride, split.first_token, out_rows, out_dim, config)
        gl.store(pointers, gl.convert_layout(out.to(results.out.dtype.element_ty), order), mask)
    else:
        dim = gl.arange(0, config.dim_block, gl.SliceLayout(0, layout))
        store_partials(partials, split, rows, dim, sums, peak, total, config)
        if not config.step:
            # A decode has few rows and may have many splits, and a prefill the reverse.
            if consumer == 0 and split.token_count * config.group <= _SLICE_ROWS:
                _merge_few_rows(split, kv_head, results, partials, config)
            else:
                idle = await_item(channels, items + 1) == NO_ITEM
                _merge_in_slices(idle, split, kv_head, results, partials, consumer, config)
