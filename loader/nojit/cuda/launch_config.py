"""The parts of a CUlaunchConfig that follow from the kernel alone."""

import ctypes
import functools
import struct
from ctypes import c_void_p
from typing import Any

from nojit.cuda import driver
from nojit.format.plan import Kernel

# Grid, block, shared bytes, stream, and the address and number of the attributes.
CONFIG = struct.Struct("=7I4xQQI4x")
# The `struct` code of an address. It needs native mode, where it has 64 bits and packs twice as fast as "Q".
ADDRESS_CODE = "L"

# From cuda.h. A CUlaunchAttribute is an id and, at byte 8, a union of 64 bytes.
_ATTRIBUTE = struct.Struct("=i4x3i52x")
_COOPERATIVE, _CLUSTER_DIMENSION, _CLUSTER_SCHEDULING, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 5, 6
_SPREAD_CLUSTERS = 1
_INVALID_CONTEXT, _INVALID_HANDLE = 201, 400


def attributes(kernel: Kernel) -> tuple[int, int]:
    """Return the address and the number of the launch attributes that Triton's own launcher would pass."""
    buffer, count = _attributes(kernel.starts_early, kernel.cooperative, kernel.cluster_size)
    return ctypes.addressof(buffer), count


@functools.cache
def _attributes(starts_early: bool, cooperative: bool, cluster_size: int) -> tuple[Any, int]:
    chosen = [(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * starts_early + [(_COOPERATIVE, 1, 0, 0)] * cooperative
    if cluster_size > 1:
        chosen += [(_CLUSTER_DIMENSION, cluster_size, 1, 1), (_CLUSTER_SCHEDULING, _SPREAD_CLUSTERS, 0, 0)]
    return ctypes.create_string_buffer(b"".join(_ATTRIBUTE.pack(*each) for each in chosen)), len(chosen)


def pointer_argument(address: int) -> Any:
    """Return `address` as an argument for the driver. ctypes would convert a `c_void_p` to this at every call."""
    return c_void_p.from_param(address)


def retry_launch(gpu: driver.Device, status: int, *arguments: Any) -> None:
    """Handle the `status` of a failed launch. A new thread has no context, which is too rare to ask at every call."""
    if status not in (_INVALID_CONTEXT, _INVALID_HANDLE):
        raise driver.failure(driver.library(), "cuLaunchKernelEx", status)
    with gpu.made_current():
        driver.call("cuLaunchKernelEx", *arguments)
