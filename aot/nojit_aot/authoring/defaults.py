"""What an `Op` does where its author says nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nojit import binding
from nojit.format.signature import Array, Scalar, Signature
from nojit_aot.errors import BuildError

# For a size that no bucket bounds. A prime, so that no tile divides it.
FREE_SIZE = 67
# Of the error's norm, relative to the reference's. Other dtypes must match exactly.
TOLERANCES = {
    "float64": 1e-12,
    "float32": 1e-5,
    "float16": 2e-3,
    "bfloat16": 1e-2,
    "float8_e4m3fn": 0.07,
    "float8_e5m2": 0.14,
}
# One element may be this many tolerances off. A norm alone would miss a wrong row in a large array.
_OUTLIER = 10


@dataclass(frozen=True)
class NoParams:
    """For an op whose manifest gives only buckets."""


def no_example(params: object, sizes: Mapping[str, int], rng: np.random.Generator) -> dict[str, Any]:
    return {}


def complete_example(
    signature: Signature, given: Mapping[str, Any], sizes: Mapping[str, int], rng: np.random.Generator
) -> dict[str, Any]:
    """`given`, and a random value for each required argument that it leaves out."""
    free = {size: FREE_SIZE for array in signature.inputs for size in array.shape if isinstance(size, str)}
    known = binding.named_sizes([array for array in signature.inputs if array.name in given], given)
    values = {**free, **sizes, **given, **known}
    arrays = {array.name: _random_array(array, values, rng) for array in signature.inputs if array.name not in given}
    required = (scalar for scalar in signature.scalars if scalar.default is None and scalar.name not in given)
    return {**arrays, **given, **{scalar.name: _random_scalar(scalar, values, rng) for scalar in required}}


def compare(params: object, name: str, found: NDArray[Any], expected: NDArray[Any]) -> str | None:
    if found.shape != np.shape(expected):
        return f"expected the shape {list(np.shape(expected))}, found {list(found.shape)}"
    if (tolerance := TOLERANCES.get(found.dtype.name)) is None:
        return _first_of(found != expected, found, expected)
    found, expected = found.astype(np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected)
    size = np.abs(np.where(finite, expected, 0))
    error = np.abs(np.where(finite, found, 0) - np.where(finite, expected, 0))
    typical = np.linalg.norm(size) / max(finite.sum(), 1) ** 0.5
    near = error <= _OUTLIER * tolerance * (size + typical)
    alike = (found == expected) | (np.isnan(found) & np.isnan(expected))
    if problem := _first_of(~np.where(finite, near, alike), found, expected):
        return problem
    if np.linalg.norm(error) > tolerance * np.linalg.norm(size):
        return f"the relative error is {np.linalg.norm(error) / np.linalg.norm(size):.2g}, past {tolerance}"
    return None


def _first_of(wrong: NDArray[np.bool_], found: NDArray[Any], expected: NDArray[Any]) -> str | None:
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum()} elements are wrong; at {list(at)}, expected {np.asarray(expected)[at]}, found {found[at]}"


def _random_array(array: Array, values: Mapping[str, Any], rng: np.random.Generator) -> NDArray[Any]:
    import ml_dtypes  # noqa: F401 (gives NumPy the names of bfloat16 and fp8)

    _refuse_integers(array)
    normal = np.asarray(rng.standard_normal(binding.shape_of(array, values), np.float32))
    return np.asarray(normal > 0) if array.dtype == "bool" else normal.astype(array.dtype)


def _random_scalar(scalar: Scalar, values: Mapping[str, Any], rng: np.random.Generator) -> float:
    _refuse_integers(scalar)
    return float(np.clip(rng.uniform(0.5, 1.5), *binding.scalar_bounds(scalar, values)))


def _refuse_integers(parameter: Array | Scalar) -> None:
    """A random index would send a kernel out of bounds, and zeros would test little."""
    if "int" in parameter.dtype:
        raise BuildError(
            f"{parameter.name} is {parameter.dtype}, and only the op knows which values are valid; "
            f"give it example=lambda params, sizes, rng: {{{parameter.name!r}: ...}}"
        )
