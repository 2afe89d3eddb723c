"""What `recorded_kernels` reaches through a module's attributes."""

import triton
import triton.language as tl

SHIFT = tl.constexpr(0.25)


@triton.constexpr_function
def padded(size, at_least=16):
    return max(1 << (size - 1).bit_length(), at_least)


@triton.jit
def shift(values, times: tl.constexpr = 1):
    return values + SHIFT * times


@triton.jit
def square(values):
    return values * values
