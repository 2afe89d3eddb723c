"""What a consumer does with its sums: write the output, or a partial result and perhaps merge."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nojit_kernels.attention.triton.hopper.channels import CONSUMER_ROWS, has_small_heads, row_layout
from nojit_kernels.attention.triton.merge import Partials, is_last_done, merge_rows, store_partials
from nojit_kernels.attention.triton.queues import Piece
from nojit_kernels.attention.triton.tiles import Results, finish_rows, locate_rows, name_rows

# A merge has 64 sums in flight for each thread.
_MERGE_SUMS = gl.constexpr(64 * 128)
_NO_ROW = gl.constexpr(1024)


@gluon.constexpr_function
def _output_layout(dims: int) -> Any:
    """Whole rows go through shared memory. Where there is none to spare, one round of shuffles gives whole sectors."""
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
    last: gl.tensor, piece: Piece, kv_head: gl.tensor, results: Results, partials: Partials,
    consumer: gl.constexpr, rows: gl.constexpr, config: gl.constexpr,
) -> None:  # fmt: skip
    """Unless `last`, every access is masked."""
    across: gl.constexpr = min(config.dim_block // 4, 32)
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 32 // across, across], [4, 1, 1], [2, 1, 0])
    row = gl.arange(0, rows, gl.SliceLayout(1, gl.SliceLayout(1, layout)))
    dim = gl.arange(0, config.dim_block, gl.SliceLayout(0, gl.SliceLayout(1, layout)))
    splits: gl.constexpr = _MERGE_SUMS // (rows * config.dim_block)
    split = gl.arange(0, splits, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    end = gl.minimum(piece.token_count * config.group, (consumer + 1) * CONSUMER_ROWS)
    for first in range(consumer * CONSUMER_ROWS, end, rows):
        merge_rows(gl.where(last, first, _NO_ROW) + row, split, dim, piece, kv_head, results, partials, config)


@gluon.jit
def store_sums(
    sums: gl.tensor, peak: gl.tensor, total: gl.tensor, piece: Piece, kv_head: gl.tensor, results: Results,
    partials: Partials, consumer: gl.constexpr, config: gl.constexpr,
) -> None:  # fmt: skip
    layout: gl.constexpr = sums.type.layout
    rows = name_rows(row_numbers(consumer, layout), piece, kv_head, config)
    peak, total = (
        gl.convert_layout(peak, gl.SliceLayout(1, layout)),
        gl.convert_layout(total, gl.SliceLayout(1, layout)),
    )
    if piece.splits == 1:
        out = sums * finish_rows(results, piece.first_token, rows, peak, total, config)[:, None]
        order: gl.constexpr = _output_layout(config.dim_block)
        out_rows = name_rows(row_numbers(consumer, order), piece, kv_head, config)
        out_dim = gl.arange(0, config.dim_block, gl.SliceLayout(0, order))
        pointers, mask = locate_rows(results.out, results.out_stride, piece.first_token, out_rows, out_dim, config)
        gl.store(pointers, gl.convert_layout(out.to(results.out.dtype.element_ty), order), mask)
    else:
        dim = gl.arange(0, config.dim_block, gl.SliceLayout(0, layout))
        store_partials(partials, piece, rows, dim, sums, peak, total, config)
        last = is_last_done(partials, piece, kv_head, consumer, config)
        # A decode has few rows and may have many pieces, and a prefill the reverse.
        if consumer == 0 and piece.token_count * config.group <= 16:
            # A program with nothing more to do goes through the motions, which brings the code into L2 for the last.
            if last or piece.successor == 0:
                _merge(last, piece, kv_head, results, partials, consumer, config.decode_rows, config)
        elif last:
            _merge(last, piece, kv_head, results, partials, consumer, 16, config)
