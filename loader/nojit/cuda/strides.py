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
    """The free strides, by name. `shape` is the signature's; `strides` has one entry if the array came flat."""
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
    if written and 0 not in shape and _overlaps_itself(shape, strides):
        raise ArgumentError(f"{array.name} is written, so its elements must not overlap; its strides are {strides}")
    return free


def _overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    extent = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False
