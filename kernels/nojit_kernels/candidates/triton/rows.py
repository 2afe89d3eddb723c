"""Locate a row's logits and its bounds."""

from typing import NamedTuple

import triton
import triton.language as tl

# These may have any value or alignment, so the JIT must not specialize on them.
ROW_ARGUMENTS = (
    "logits", "row_ks", "row_ke", "ids", "row_stride", "column_stride", "ks_stride", "ke_stride",
    "ids_row_stride", "ids_stride", "rows", "width",
)  # fmt: skip


class Rows(NamedTuple):
    logits: tl.tensor
    row_ks: tl.tensor
    row_ke: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor
    ks_stride: tl.tensor
    ke_stride: tl.tensor
    width: tl.tensor


class Bounds(NamedTuple):
    # The live columns, within the width.
    start: tl.tensor
    end: tl.tensor
    # The newest block's id, or -1. It may lie past the live columns.
    newest: tl.tensor
    # No block from here on can be chosen.
    blocks: tl.tensor


@triton.jit
def load_bounds(batch: Rows, row: tl.tensor, config: tl.constexpr) -> Bounds:
    at = row // config.row_repeat
    end = tl.maximum(tl.load(batch.row_ke + at * batch.ke_stride), 0)
    start = tl.maximum(tl.load(batch.row_ks + at * batch.ks_stride), 0) if config.row_starts else end * 0
    length = tl.maximum(end - start, 0)
    has_newest = (length > 0) & (length <= tl.cdiv(batch.width, config.block_size) * config.block_size)
    newest = tl.where(has_newest, (length.to(tl.int32) - 1) // config.block_size, -1)
    first, last = tl.minimum(start, batch.width).to(tl.int32), tl.minimum(start + length, batch.width).to(tl.int32)
    return Bounds(first, last, newest, tl.maximum(tl.cdiv(last - first, config.block_size), newest + 1))


@triton.jit
def misalignment(pointer: tl.tensor, boundary_bytes: tl.constexpr) -> tl.tensor:
    """Return the elements from the previous multiple of `boundary_bytes` to `pointer`."""
    itemsize: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth // 8
    return (pointer.to(tl.int64) & (boundary_bytes - 1)).to(tl.int32) // itemsize
