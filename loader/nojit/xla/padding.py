"""Pad a call's arrays to its bucket's static shapes, and slice the results back to the caller's."""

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


class Borrowed(np.ndarray[Any, Any]):
    """An array that XLA may use without a copy: the op only reads it, and the caller waits for the results."""


@dataclass(frozen=True)
class Fit:
    """An array's shape in a call, and its padded shape in the executable."""

    array: Array
    shape: Shape
    bucket_shape: Shape

    @property
    def live(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.shape))

    @property
    def is_padded(self) -> bool:
        return self.shape != self.bucket_shape

    def pad(self, given: Any) -> NDArray[Any]:
        """Return `given` padded. Copy it unless it is `Borrowed`, since XLA may write to it or read it later."""
        if isinstance(given, Borrowed) and not self.is_padded:
            return np.asarray(given).reshape(self.shape)
        padded = np.empty(self.bucket_shape, given.dtype)
        if self.is_padded:
            padded.fill(self.array.pad)
        padded[self.live] = np.asarray(given).reshape(self.shape)
        return padded

    def cut(self, result: Any) -> NDArray[Any]:
        """Slice the padding off `result`. Do it on the host, since a slice on the device compiles for each shape."""
        return np.asarray(np.asarray(result)[self.live])


def bucket_values(signature: Signature, variant: Variant) -> dict[str, Any]:
    """Return the sizes that `variant` is traced with.

    An integer scalar has its bucket's bound if it is an axis, or else its default, or else its upper bound.
    """
    values: dict[str, Any] = variant.bucket | variant.static
    for scalar in signature.scalars:
        if scalar.dtype == "int32" and scalar.name not in values:
            default: Any = scalar.default
            values[scalar.name] = scalar_bounds(scalar, values)[1] if default is None else evaluate(default, values)
    return values


def fit_call(signature: Signature, values: Mapping[str, Any], variant: Variant) -> tuple[list[Fit], list[Fit]]:
    """Return how to pad each input and slice each result, for a call whose sizes and scalars are `values`."""
    bounds = bucket_values(signature, variant)

    def fit(array: Array) -> Fit:
        shape, bucket_shape = shape_of(array, values), shape_of(array, bounds)
        if not all(0 <= size <= bound for size, bound in zip(shape, bucket_shape, strict=True)):
            raise ArgumentError(f"{array.name}: its bucket holds {list(bucket_shape)}, found the shape {list(shape)}")
        return Fit(array, shape, bucket_shape)

    return [fit(array) for array in signature.inputs], [fit(array) for array in signature.results]


def scalar_arrays(signature: Signature, values: Mapping[str, Any]) -> list[NDArray[Any]]:
    return [np.array(values[scalar.name], scalar.dtype) for scalar in signature.xla_scalars]
