"""Check an array's strides against what its kernels were compiled for."""

import functools
from collections.abc import Sequence

from nojit import binding
from nojit.errors import ArgumentError
from nojit.format.dtypes import ITEMSIZES
from nojit.format.plan import stride_name
from nojit.format.signature import Array

contiguous_strides = functools.lru_cache(maxsize=256)(binding.contiguous_strides)


def bind_strides(array: Array, shape: tuple[int, ...], strides: Sequence[int], written: bool) -> dict[str, int]:
    """Check the `strides` of `array` at this `shape`, and return the free ones by name.

    `strides` has one entry if the array came flat. If it is `written`, its elements must not overlap.
    """
    packed = contiguous_strides(shape)
    if len(strides) != len(shape):
        strides = [strides[0] * stride for stride in packed]
    if 0 in shape:
        strides = packed
    itemsize = ITEMSIZES[array.dtype]
    free = {}
    for dimension, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        if dimension in array.strided:
            # No kernel steps along a dimension of size 1, and torch gives it any stride.
            stride = free[stride_name(array.name, dimension)] = stride if size > 1 else 0
            if stride * itemsize % array.align and 0 not in shape:
                raise ArgumentError(
                    f"{array.name}: expected the stride of dimension {dimension} to be a multiple of {array.align} "
                    f"bytes, found {stride * itemsize}; pass a contiguous copy"
                )
        elif size > 1 and stride != packed[dimension]:
            raise ArgumentError(
                f"{array.name}: expected the stride {packed[dimension]} for dimension {dimension}, found {stride}; "
                "pass a contiguous array"
            )
    if written:
        binding.check_no_overlap(array.name, shape, strides)
    return free
