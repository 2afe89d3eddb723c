"""Clear an array with a kernel, so that a launch plan needs nothing but launches."""

import math
from typing import Any

import triton
import triton.language as tl

from nojit_aot.authoring.symbolic import cdiv, known
from nojit_aot.backends.cuda.views import View

_BLOCK_BYTES = 8192


def nojit_zero(start: tl.tensor, width: tl.int64, sizes: tl.tuple, strides: tl.tuple, block: tl.constexpr) -> None:
    """Each program clears one block of a contiguous row. `sizes` and `strides` are those of the outer dimensions."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(width, block)
    row, first = program // blocks, program % blocks * block
    for dimension in tl.static_range(len(sizes)):
        start += row % sizes[dimension] * strides[dimension]
        row //= sizes[dimension]
    column = first + tl.arange(0, block)
    if first + block <= width:  # with no mask, the stores are vectorized whatever the width
        tl.store(start + column, 0)
    else:
        tl.store(start + column, 0, column < width)


KERNEL = triton.jit(nojit_zero)


def launch_zero(array: Any, view: View) -> None:
    """Launch the kernel that clears `array`, which lies at `view` and has an integer dtype."""
    runs = sorted(view.runs(), key=lambda run: known(run[1]) == 1)
    width = runs.pop()[0] if known(runs[-1][1]) == 1 else 1
    sizes, strides = tuple(size for size, _ in runs), tuple(stride for _, stride in runs)
    block = _BLOCK_BYTES // view.itemsize
    KERNEL[(math.prod(sizes) * cdiv(width, block),)](array, width, sizes, strides, block)
