"""The arguments that each call computes from its addresses and its float scalars."""

import ctypes
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nojit.cuda import driver, tensor_maps
from nojit.errors import ArgumentError
from nojit.format.expr import Formula, Formulas, show
from nojit.format.plan import Descriptor, TensorMap

# From the sizes of a call to the function that computes an argument.
Computed = Callable[[Mapping[str, Any]], Callable[..., Any]]

# For each tensor descriptor of a launcher. A model's layers pass their weights through one launcher in turn.
_MAX_ENCODED_MAPS = 128
# From here on, a double rounds to an infinite float32.
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


def float_argument(formula: Formula, kind: str, scalars: Sequence[str]) -> Computed:
    """Compute `formula`, for a parameter of the type `kind`, from the float scalars named `scalars`."""
    formulas = Formulas([formula], of_call=True)

    def bind(sizes: Mapping[str, Any]) -> Callable[..., Any]:
        values = dict(sizes)

        def compute(*floats: float) -> Any:
            values.update(zip(scalars, map(float, floats), strict=True))
            (result,) = formulas.evaluate(values)
            if kind == "fp32" and _FLOAT32_OVERFLOW <= abs(result) < math.inf:
                raise ArgumentError(f"{show(formula)} is {result}, which does not fit the kernel's fp32 parameter")
            return result

        return compute

    return bind


def tensor_map_argument(descriptor: Descriptor, layout: TensorMap, gpu: driver.Device) -> Computed:
    """Encode `descriptor` with this `layout` for `gpu`, from its array's address. The result is the map's address."""
    formulas, rank = Formulas([descriptor.offset, *descriptor.shape, *descriptor.strides], True), len(layout.block)
    flags = descriptor.pads_with_nan, bool(descriptor.rounds_to_tf32)

    def bind(sizes: Mapping[str, Any]) -> Callable[..., Any]:
        offset, *numbers = formulas.evaluate(sizes)
        shape, strides = numbers[:rank], numbers[rank:]
        if min(shape) < 1:
            raise ArgumentError(f"{descriptor.base}: a tensor descriptor cannot be empty, found the shape {shape}")

        @functools.lru_cache(_MAX_ENCODED_MAPS)
        def encoded(address: int) -> tuple[int, Any]:
            memory = ctypes.create_string_buffer(tensor_maps.MAP_BYTES + tensor_maps.MAP_ALIGN)
            at = ctypes.addressof(memory) + -ctypes.addressof(memory) % tensor_maps.MAP_ALIGN
            with gpu.made_current():
                tensor_maps.encode(at, layout, address + offset, shape, strides, *flags)
            return at, memory

        return lambda address: encoded(address)[0]

    return bind
