"""Fit a call to its bucket's static shapes, and the results back to the caller's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nojit.binding import Shape, scalar_bounds, shape_of
from nojit.errors import ArgumentError
from nojit.format.expr import evaluate
from nojit.format.index import Variant
from nojit.format.signature import Array, Signature


class Lent(np.ndarray[Any, Any]):
    """An array that the op only reads, and whose caller waits for the results."""


@dataclass(frozen=True)
class Fit:
    """One array, as the caller has it and as the executable has it."""

    array: Array
    shape: Shape
    bucket_shape: Shape

    @property
    def live(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.shape))

    def pad(self, given: Any) -> NDArray[Any]:
        """A copy unless it is lent: XLA may read a NumPy array in place after the call has returned, or write to it."""
        if isinstance(given, Lent) and self.shape == self.bucket_shape:
            return np.asarray(given).reshape(self.shape)
        padded = np.empty(self.bucket_shape, given.dtype)
        if self.shape != self.bucket_shape:
            padded.fill(self.array.pad)
        padded[self.live] = np.asarray(given).reshape(self.shape)
        return padded

    def cut(self, result: Any) -> NDArray[Any]:
        """On the host, because a slice on the device compiles once for each shape."""
        return np.asarray(np.asarray(result)[self.live])


def bucket_values(signature: Signature, variant: Variant) -> dict[str, Any]:
    """The sizes that an executable is traced with. An integer scalar counts at its default, or else at its largest."""
    values: dict[str, Any] = variant.bucket | variant.static
    for scalar in signature.scalars:
        if scalar.dtype == "int32":
            default: Any = scalar.default
            values[scalar.name] = scalar_bounds(scalar, values)[1] if default is None else evaluate(default, values)
    return values


def fit_call(signature: Signature, values: Mapping[str, Any], variant: Variant) -> tuple[list[Fit], list[Fit]]:
    """The inputs and the results of a call whose sizes and scalars are `values`."""
    bounds = bucket_values(signature, variant)

    def fit(array: Array) -> Fit:
        shape, bucket_shape = shape_of(array, values), shape_of(array, bounds)
        if any(size > bound for size, bound in zip(shape, bucket_shape, strict=True)):
            raise ArgumentError(f"{array.name}: its bucket holds {list(bucket_shape)}, found the shape {list(shape)}")
        return Fit(array, shape, bucket_shape)

    return [fit(array) for array in signature.inputs], [fit(array) for array in signature.results]


def scalar_arrays(signature: Signature, values: Mapping[str, Any]) -> list[NDArray[Any]]:
    return [np.array(values[scalar.name], scalar.dtype) for scalar in signature.xla_scalars]
