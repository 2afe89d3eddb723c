"""A Triton op whose bits depend on what the compiler knows about its width."""

import dataclasses

import numpy as np
import triton
import triton.language as tl

from nojit_aot import Array, Op, Scalar, Signature


@dataclasses.dataclass(frozen=True)
class Params:
    # Makes the host function launch one way while it is traced, and another on tensors.
    two_faced: str = ""


@triton.jit
def sum_rows(x, out, rows, width, first, block: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, block)
    tl.store(out + row, tl.sum(tl.load(x + row * width + column, (column >= first) & (column < width), 0.0)))


def host(gpu, params, *, x, first, out):
    rows, width = x.shape
    change = params.two_faced if isinstance(rows, int) else ""
    options = {"block": 2048 if change == "constant" else 1024, "num_warps": 8 if change == "option" else 4}
    x = x.view(-1)[1:] if change == "alignment" else x.int() if change == "dtype" else x
    sum_rows[lambda meta: (meta["rows"],)](x, out, rows, width, first, **options)


ROW_SUM = Op(
    params=Params,
    axes=("rows", "width"),
    signature=lambda params: Signature(
        arrays=(Array("x", "float32", ("rows", "width")),),
        scalars=(Scalar("first", "int32", 0, 0, "width"),),
        results=(Array("out", "float32", ("rows",)),),
    ),
    reference=lambda params, x, first: x[:, first:].sum(1, np.float64),
    cuda=host,
)
