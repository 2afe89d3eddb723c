"""The default comparison of an op's results with its reference's."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The largest norm of the error, relative to the reference's norm. Other dtypes must match exactly.
TOLERANCES = {
    "float64": 1e-12,
    "float32": 1e-5,
    "float16": 2e-3,
    "bfloat16": 1e-2,
    "float8_e4m3fn": 0.07,
    "float8_e5m2": 0.14,
}
# How many tolerances one element, and one row, may be off.
_ELEMENT_FACTOR, _ROW_FACTOR = 10, 5
# A row that is small through cancellation has the others' rounding error. That excuses at most this fraction of it.
_MAX_CANCELLATION_ERROR = 0.1


def compare(params: object, name: str, found: NDArray[Any], expected: NDArray[Any]) -> str | None:
    """Say how the result `found` differs from the reference's `expected`, or return None if it is close enough."""
    if found.shape != np.shape(expected):
        return f"expected the shape {list(np.shape(expected))}, found {list(found.shape)}"
    if (tolerance := TOLERANCES.get(found.dtype.name)) is None:
        return first_wrong(found != expected, found, expected)
    dtype, found, expected = found.dtype, found.astype(np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected)
    size = np.abs(np.where(finite, expected, 0))
    error = np.abs(np.where(finite, found, 0) - np.where(finite, expected, 0))
    rms = float(np.linalg.norm(size) / max(finite.sum(), 1) ** 0.5)
    near = error <= _ELEMENT_FACTOR * tolerance * (size + rms)
    if problem := first_wrong(~np.where(finite, near, identical(found, expected)), found, expected):
        return problem
    if np.linalg.norm(error) > tolerance * np.linalg.norm(size):
        return f"the relative error is {np.linalg.norm(error) / np.linalg.norm(size):.2g}, past {tolerance}"
    return _compare_rows(error, size, rms, dtype)


def identical(found: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
    """Compare element by element, with NaN equal to NaN."""
    return np.asarray((found == expected) | ((found != found) & (expected != expected)))


def first_wrong(wrong: NDArray[np.bool_], found: NDArray[Any], expected: NDArray[Any]) -> str | None:
    """Describe the first element at which `wrong` is set, or return None."""
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum()} elements are wrong; at {list(at)}, expected {np.asarray(expected)[at]}, found {found[at]}"


def _compare_rows(error: NDArray[Any], size: NDArray[Any], rms: float, dtype: np.dtype[Any]) -> str | None:
    """Bound each row by its own size, so that large rows cannot hide a small one. Short last axes are merged."""
    import ml_dtypes

    # Fewer values than this can all be near zero by chance, and rounding then looks like a large error.
    fewest = 2 if dtype.itemsize >= 4 else 8
    first = next((axis for axis in reversed(range(size.ndim)) if math.prod(size.shape[axis:]) >= fewest), 0)
    axes = tuple(range(first, size.ndim))
    if not (first and size.size):
        return None
    row_error, row_size = (np.sqrt(np.square(values).mean(axes)) for values in (error, size))
    tolerance, limits = TOLERANCES[dtype.name], ml_dtypes.finfo(dtype)
    # Compilers flush the subnormal numbers of float32, bfloat16 and float64 to zero.
    underflow = float(limits.tiny if limits.nexp >= 8 else limits.smallest_subnormal)
    cancellation = np.minimum(tolerance * rms, _MAX_CANCELLATION_ERROR * row_size)
    wrong = row_error > _ROW_FACTOR * tolerance * row_size + cancellation + underflow
    wrong &= np.count_nonzero(size + error, axes) >= fewest
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum()} rows are wrong; row {list(at)} has size {row_size[at]:.2g} and error {row_error[at]:.2g}"
