"""Encode a CUtensorMap, which is how a tensor descriptor from the host reaches a kernel that uses TMA."""

from collections.abc import Sequence
from ctypes import c_uint32, c_uint64, c_void_p

from nojit.cuda import driver
from nojit.errors import ArgumentError
from nojit.format.plan import TensorMap

MAP_BYTES, MAP_ALIGN = 128, 128

# From cuda.h.
_NO_INTERLEAVE, _L2_PROMOTION_128_BYTES, _TF32 = 0, 2, 11
_Sizes32, _Sizes64 = c_uint32 * 5, c_uint64 * 5
_EVERY_ELEMENT = _Sizes32(1, 1, 1, 1, 1)
# Drivers up to this release set a bit that is wrong for a tensor under 128 KiB. Triton and CUTLASS clear it too.
_LAST_FAULTY_DRIVER, _SMALL_TENSOR_BYTES, _FAULTY_BIT = (13, 1), 128 * 1024, 1 << 21


def encode(
    destination: int,
    layout: TensorMap,
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    pads_with_nan: bool = False,
    rounds_to_tf32: bool = False,
) -> None:
    """Write the map of the tensor at `address` to the host address `destination`. `strides` count elements."""
    if strides[-1] != 1:
        raise ArgumentError(f"a tensor descriptor's last stride must be 1, found {list(strides)}")
    # The driver lists dimensions innermost first.
    sizes = [shape[-1] * 2 if layout.fp4_padded else shape[-1], *shape[-2::-1]]
    stride_bytes = [stride * layout.element_bytes for stride in strides[::-1]]
    tensor = len(sizes), c_void_p(address), _Sizes64(*sizes), _Sizes64(*stride_bytes[1:])
    tile = _Sizes32(*layout.block[::-1]), _EVERY_ELEMENT, _NO_INTERLEAVE, layout.swizzle, _L2_PROMOTION_128_BYTES
    data_type = _TF32 if rounds_to_tf32 else layout.data_type
    driver.call("cuTensorMapEncodeTiled", c_void_p(destination), data_type, *tensor, *tile, int(pads_with_nan))
    last_byte = sum((size - 1) * stride for size, stride in zip(sizes, stride_bytes, strict=True))
    if last_byte + 1 < _SMALL_TENSOR_BYTES and driver.version() <= _LAST_FAULTY_DRIVER:
        c_uint64.from_address(destination + 8).value &= ~_FAULTY_BIT
