"""The defaults of an `Op`: no params, and random arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nojit import binding
from nojit.format.expr import evaluate
from nojit.format.signature import Array, Scalar, Signature
from nojit_aot.authoring.comparison import compare as compare
from nojit_aot.errors import BuildError

# For a size that no bucket bounds. A prime, so that no tile divides it.
FREE_SIZE = 67


@dataclass(frozen=True)
class NoParams:
    """For an op whose manifest gives only buckets."""


def no_example(params: object, sizes: Mapping[str, int], rng: np.random.Generator) -> dict[str, Any]:
    return {}


def with_free_sizes(signature: Signature, sizes: Mapping[str, int]) -> dict[str, Any]:
    """Return `sizes`, and for each other named size of the inputs its first valid value from `FREE_SIZE` on."""
    free = (size for array in signature.inputs for size in array.shape if isinstance(size, str))
    return {size: FREE_SIZE + -FREE_SIZE % signature.multiple_of(size) for size in free} | dict(sizes)


def complete_example(
    signature: Signature, given: Mapping[str, Any], sizes: Mapping[str, int], rng: np.random.Generator, sign: int = 0
) -> dict[str, Any]:
    """Add the arguments that `given` leaves out, at these `sizes`. With a `sign`, every new float has that sign."""
    values = with_free_sizes(signature, sizes)
    values |= binding.named_sizes([array for array in signature.inputs if array.name in given], given)
    arguments = dict(given)
    for scalar in signature.scalars:
        default: Any = scalar.default
        if (value := given.get(scalar.name)) is None and (default is None or scalar.name in sizes):
            value = arguments[scalar.name] = _example_scalar(scalar, sizes.get(scalar.name), values, rng)
        if scalar.dtype == "int32":
            values[scalar.name] = evaluate(default, values) if value is None else value
    missing = [array for array in signature.inputs if array.name not in given]
    return {array.name: _random_array(array, values, rng, sign) for array in missing} | arguments


def _random_array(array: Array, values: Mapping[str, Any], rng: np.random.Generator, sign: int) -> NDArray[Any]:
    import ml_dtypes  # noqa: F401 (gives NumPy the names of bfloat16 and fp8)

    shape = binding.shape_of(array, values)
    if array.key_impl or array.dtype in ("int4", "uint4"):  # any bits are a valid key, or a valid weight
        return np.asarray(rng.integers(2**32, size=shape, dtype=np.uint32)).astype(array.dtype)
    _refuse_integers(array)
    normal = np.asarray(rng.standard_normal(shape, np.float32))
    if sign := 1 if array.dtype == "float8_e8m0fnu" else sign:  # it has no sign bit
        np.copysign(normal, sign, out=normal)
    return np.asarray(normal > 0) if array.dtype == "bool" else normal.astype(array.dtype)


def _example_scalar(scalar: Scalar, size: int | None, values: Mapping[str, Any], rng: np.random.Generator) -> float:
    """Return `size` for a scalar that is a bucket axis, or else a random float. Either is kept within its bounds."""
    low, high = binding.scalar_bounds(scalar, values)
    if size is not None:
        return min(max(size, low), high)
    _refuse_integers(scalar)
    return float(np.clip(rng.uniform(0.5, 1.5), low, high))


def _refuse_integers(parameter: Array | Scalar) -> None:
    """A random index would send a kernel out of bounds, and zeros would test little."""
    if "int" in parameter.dtype:
        raise BuildError(
            f"{parameter.name} is {parameter.dtype}, and only the op knows which values are valid; "
            f"give it example=lambda params, sizes, rng: {{{parameter.name!r}: ...}}"
        )
