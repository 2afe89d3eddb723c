import triton
import triton.language as tl

from . import constants, faults
from .helpers import step

BIAS = tl.constexpr(100)


@triton.jit
def _scale(x, out, rows, factor: tl.constexpr, block: tl.constexpr):
    at = tl.arange(0, block)
    tl.store(out + at, step(tl.load(x + at, at < rows)) * factor + BIAS + constants.OFFSET, at < rows)


def scale(gpu, params, *, x, out):
    faults.strike(params, gpu.bucket)
    _scale[(1,)](x, out, x.shape[0], params.factor, max(gpu.bucket["rows"], 32))
