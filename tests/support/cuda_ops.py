"""Small Triton ops, written as a user would."""

import dataclasses

import numpy as np
import triton
import triton.language as tl

from nojit_aot import Array, Op, Scalar, Signature, Sym, cdiv
from support import row_sums


@dataclasses.dataclass(frozen=True)
class Params:
    mistake: str = ""
    by_descriptor: bool = False


@triton.jit
def scale_rows(x, out, rows, stride, width, one, factor, huge: tl.int64, flag, nothing, block: tl.constexpr):
    row = tl.program_id(0) * block + tl.arange(0, block)[:, None]
    column = tl.arange(0, 32)[None, :]
    values = tl.load(x + row * stride + column, row < rows)
    tl.store(out + row * width + column, tl.where(flag, values * factor * one, huge), row < rows)


@triton.jit
def scale_rows_by_descriptor(x, out, rows, stride, factor):
    first = tl.program_id(0) * 8
    values = tl.make_tensor_descriptor(x, [rows, 32], [stride, 1], [8, 32]).load([first, 0])
    row = first + tl.arange(0, 8)[:, None]
    tl.store(out + row * 32 + tl.arange(0, 32)[None, :], values * factor, row < rows)


def host(gpu, params, *, x, factor, out):
    rows = x.shape[0]
    if params.by_descriptor:
        scale_rows_by_descriptor[(cdiv(rows, 8),)](x, out, rows, x.stride(0), factor)
        return
    if params.mistake == "branch" and rows > 4:
        return
    block = rows if params.mistake == "constexpr" else 8
    if params.mistake == "torch":
        out.copy_(x)
    options = {"block": 256, "maxnreg": 32} if params.mistake == "spill" else {"block": block}
    scale_rows[(cdiv(rows, 8),)](x, out, rows, x.stride(0), 32, 1, factor, rows * 2**32, True, None, **options)


SCALE = Op(
    params=Params,
    axes=("rows",),
    signature=lambda params: Signature(
        arrays=(Array("x", "float32", ("rows", 32), strided=(0,), align=64),),
        scalars=(Scalar("factor", "float32"),),
        results=(Array("out", "float32", ("rows", 32), align=4),),
    ),
    reference=lambda params, x, factor: (x * np.float32(factor),),
    example=lambda params, sizes, rng: {"x": rng.standard_normal((sizes["rows"], 32), np.float32), "factor": 0.1},
    compare=lambda params, name, found, expected: None if np.array_equal(found, expected) else "differs",
    cuda=f"{__name__}:host",
)


def two_faced_row_sum(gpu, params, **arguments):
    row_sums.host(gpu, row_sums.Params() if isinstance(gpu.multiprocessors, Sym) else params, **arguments)


ROW_SUM = dataclasses.replace(row_sums.ROW_SUM, cuda=two_faced_row_sum)
