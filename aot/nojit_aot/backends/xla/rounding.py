"""Tell a real difference between two runs of a function from rounding.

Shapes change the order of sums, and a function can amplify that without bound, so no tolerance will do. But a small
change to the inputs gives new rounding errors, and leaves a real difference as it was.
"""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from nojit_aot.authoring.comparison import TOLERANCES, identical
from nojit_aot.backends import Runner

# A rounding error keeps its sign through this many perturbed runs with a chance of 2**-32.
_REPEATS = 32
# Two results are unrelated if their difference is this large, relative to their size.
_UNRELATED = 0.25


class Difference:
    """How one result has differed in every run so far. `found` and `expected` are those of the first run."""

    def __init__(self, found: NDArray[Any], expected: NDArray[Any]) -> None:
        self.found, self.expected = found, expected
        self._tolerance = TOLERANCES.get(found.dtype.name, 0)
        differing = np.asarray(~identical(found, expected))
        self._rms = _rms(expected) if differing.any() else 0
        # The elements that were off in the same direction each time.
        self.wrong = differing.copy()
        self.wrong[differing] = self._is_off(found[differing], expected[differing], 0)
        # Whether the result as a whole was far off each time.
        self.unrelated = bool(self.wrong.any()) and self._is_unrelated(found, expected)

    def add_run(self, found: NDArray[Any], expected: NDArray[Any]) -> None:
        self.unrelated = self.unrelated and self._is_unrelated(found, expected)
        at = self.wrong.copy()
        found, expected = found[at], expected[at]
        # An element that the perturbation did not move has the same rounding error, so it needs an absolute bound.
        floor = np.where(expected == self.expected[at], self._rms, 0)
        same_way = (found > expected) == (self.found[at] > self.expected[at])
        self.wrong[at] = same_way & self._is_off(found, expected, floor)

    def _is_off(self, found: NDArray[Any], expected: NDArray[Any], floor: Any) -> NDArray[np.bool_]:
        if not self._tolerance:
            return ~identical(found, expected)
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        return ~np.isclose(found, expected, self._tolerance, self._tolerance * floor, equal_nan=True)

    def _is_unrelated(self, found: NDArray[Any], expected: NDArray[Any]) -> bool:
        return _rms(found.astype(np.float64) - expected.astype(np.float64)) > _UNRELATED * self._rms


def lasting_differences(
    first: Runner, second: Runner, arguments: Mapping[str, Any], rng: np.random.Generator
) -> list[Difference]:
    """Compare the results of two runners on `arguments`, and on perturbed copies for as long as they differ."""
    with np.errstate(all="ignore"):
        differences = list(map(Difference, first(arguments), second(arguments)))
        for _ in range(_REPEATS):
            if not any(each.unrelated or each.wrong.any() for each in differences):
                break
            perturbed = {name: _perturb(value, rng) for name, value in arguments.items()}
            for each, found, expected in zip(differences, first(perturbed), second(perturbed), strict=True):
                each.add_run(found, expected)
    return differences


def _rms(values: NDArray[Any]) -> float:
    finite = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    return float(np.linalg.norm(finite) / finite.size**0.5)


def _perturb(value: Any, rng: np.random.Generator) -> Any:
    """Shrink each float of an array by up to a few percent, which is several steps even of bfloat16."""
    if not isinstance(value, np.ndarray) or value.dtype.name not in TOLERANCES:
        return value
    step = max(2**-5, 2 * float(ml_dtypes.finfo(value.dtype).eps))
    return np.asarray(value * (1 - step * rng.random(value.shape, np.float32))).astype(value.dtype)
