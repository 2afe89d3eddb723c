"""nojit finds the types and hints of plain arguments itself, so they are checked against Triton's own."""

import itertools

import pytest
import torch
import triton.language as tl
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from nojit.triton.triton_private import specialize_value
from support.fake_gpu import on_gpu

BACKEND = CUDABackend(GPUTarget("cuda", 90, 32))
EDGES = [edge + step for edge in (0, 2**31, -(2**31), 2**32, 2**63) for step in (-16, -1, 0, 1, 8, 16)]
DTYPES = torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.float64
VALUES = {
    "integers": [*EDGES, -(2**63), 2**64 - 1],
    "other scalars": [None, True, False, 0.0, 1.0, 16.0, 1e300],
    "tensors": [torch.zeros(32, dtype=dtype)[start:] for dtype in DTYPES for start in (0, 1, 8, 16, 32)],
    "subclasses": [on_gpu(torch.zeros(4)), torch.nn.Parameter(torch.zeros(4)[1:])],
    "left to Triton": [(1, 16, None), tl.constexpr(3)],
}


@pytest.mark.parametrize("kind", VALUES)
def test_types_and_hints_are_tritons(kind):
    for value, *flags in itertools.product(VALUES[kind], *[(False, True)] * 3):
        assert specialize_value(BACKEND, value, *flags) == native_specialize_impl(BACKEND, value, *flags), flags
