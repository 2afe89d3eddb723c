"""One variant, ready to launch on one device and stream, with the memory that the driver reads its arguments from."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any

from nojit.cuda import driver, launch_config, tensor_maps
from nojit.cuda.launch_config import pointer_argument
from nojit.errors import ArgumentError, CorruptBundleError
from nojit.format.plan import Kernel, TensorMap
from nojit.format.recorded import EQUAL_TO_1, BuiltVariant
from nojit.triton import triton_private
from nojit.triton.triton_private import Leaf

# Every scalar and pointer has a slot of this size, whatever its type. The driver reads as much as the cubin takes.
SLOT_BYTES = 8
# A descriptor's map, and then its address, two flags, and up to five sizes and five strides. Each field has
# eight bytes, but a size must fit in four, since the kernel takes it as an int32.
_DESCRIPTOR_BYTES = 2 * tensor_maps.MAP_BYTES
_DESCRIPTOR_FIELDS = struct.Struct("=3q" + "i4x" * 5 + "5q")


def has_slot(leaf: Leaf) -> bool:
    return leaf.type not in ("tuple", "constexpr") and not is_descriptor(leaf)


def is_descriptor(leaf: Leaf) -> bool:
    return leaf.type.startswith("tensordesc")


class BoundLaunch:
    """`buffer` holds the slots and then the CUlaunchConfig, so that one write fills in the arguments and the grid.

    It must stay on one thread.
    """

    def __init__(
        self, variant: BuiltVariant, kernel: Kernel, function: int, leaves: Sequence[Leaf], gpu: Any, stream: int
    ) -> None:
        self.function, self.cluster_size, self.gpu = pointer_argument(function), kernel.cluster_size, gpu
        self._kernel, self._stream = kernel, stream
        slots, descriptors = sum(map(has_slot, leaves)), sum(map(is_descriptor, leaves))
        size = slots * SLOT_BYTES + launch_config.CONFIG.size + descriptors * _DESCRIPTOR_BYTES + tensor_maps.MAP_ALIGN
        self.buffer = (ctypes.c_uint64 * (size // 8))()
        start = ctypes.addressof(self.buffer)
        self.config = pointer_argument(config := start + slots * SLOT_BYTES)
        block = kernel.threads, 1, 1, kernel.shared_bytes
        config_fields = 1, 1, 1, *block, stream, *launch_config.attributes(kernel)
        launch_config.CONFIG.pack_into(self.buffer, config - start, *config_fields)
        # Whether `prepare` must be called before each launch.
        self.needs_preparing = bool(descriptors or kernel.scratch_bytes)
        # Set by the server: what `kernel[grid](...)` returns, and what counts the launches.
        self.compiled: Any = None
        self.counter: Any = None

        self._descriptors: list[tuple[int, TensorMap | None]] = []
        # Triton ends every kernel's parameters with two pointers: its global scratch and its profile scratch.
        self._scratch, self._null = c_void_p(), c_void_p()
        free, pointers, slot = -(-(config + launch_config.CONFIG.size) // tensor_maps.MAP_ALIGN), [], start
        for leaf in leaves:
            if is_descriptor(leaf):
                at = free * tensor_maps.MAP_ALIGN + len(self._descriptors) * _DESCRIPTOR_BYTES
                layout = variant.tensor_maps[len(self._descriptors)] if variant.tensor_maps else None
                self._descriptors.append((at, layout))
                pointers += _descriptor_parameters(at, leaf.value, layout is not None)
            elif has_slot(leaf):
                pointers += [] if variant.specialization.arguments[leaf.path].endswith(EQUAL_TO_1) else [slot]
                slot += SLOT_BYTES
        pointers += [ctypes.addressof(self._scratch), ctypes.addressof(self._null)]
        if len(pointers) != variant.parameters:
            raise CorruptBundleError(f"{kernel.name} takes {variant.parameters} parameters, found {len(pointers)}")
        self._pointers = (c_void_p * len(pointers))(*pointers)
        self.parameters = pointer_argument(ctypes.addressof(self._pointers))

    def prepare(self, programs: int, *descriptors: Any) -> Any:
        """Write the tensor descriptors, and return new scratch, which the caller must hold until it has launched."""
        for (at, layout), descriptor in zip(self._descriptors, descriptors, strict=True):
            shape, strides, address = descriptor.shape, descriptor.strides, descriptor.base.data_ptr()
            flags = descriptor.padding == "nan", getattr(descriptor, "round_f32_to_tf32", False)
            unused = [0] * (5 - len(shape))
            fields = address, *flags, *shape, *unused, *strides, *unused
            _DESCRIPTOR_FIELDS.pack_into(
                self.buffer, at + tensor_maps.MAP_BYTES - ctypes.addressof(self.buffer), *fields
            )
            if layout is not None:
                with self.gpu.made_current():
                    tensor_maps.encode(at, layout, address, shape, strides, *flags)
        if not (size := self._kernel.scratch_bytes * programs * self.cluster_size):
            return None
        scratch = triton_private.allocate_scratch(size, self._kernel.scratch_align, self._stream)
        self._scratch.value = scratch.data_ptr()
        return scratch

    def refusal(self, error: Exception) -> ArgumentError:
        """Return the error for a value that `struct` could not pack."""
        problem = "an argument, a descriptor's size or the grid does not fit the type that the kernel takes"
        return ArgumentError(f"{self._kernel.name}: {problem} ({error})")

    def retry(self, status: int) -> None:
        launch_config.retry_launch(self.gpu, status, self.config, self.function, self.parameters, None)


def device_pointer(value: Any) -> int:
    """Return the address for a pointer argument that is not a tensor on a GPU: pinned memory, or a tensor's wrapper."""
    if value is None or isinstance(value, int):
        return value or 0
    address: int = value.data_ptr()
    return address and driver.device_pointer(address)


def _descriptor_parameters(at: int, descriptor: Any, has_tma: bool) -> list[int]:
    """Return the addresses of the parameters that Triton makes of one tensor descriptor."""
    base, pads_with_nan, rounds_to_tf32, *rest = (at + tensor_maps.MAP_BYTES + 8 * field for field in range(13))
    shape_and_strides = [*rest[: len(descriptor.shape)], *rest[5 : 5 + len(descriptor.shape)]]
    if has_tma:
        return [at, *shape_and_strides]
    # Triton 3.6 has no tf32 flag.
    flags = [pads_with_nan, *[rounds_to_tf32] * hasattr(descriptor, "round_f32_to_tf32")]
    return [base, *shape_and_strides, *flags, *shape_and_strides]
