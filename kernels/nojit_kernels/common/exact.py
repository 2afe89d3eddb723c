"""Compare results that have no rounding error."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def compare_bits(params: object, name: str, found: NDArray[Any], expected: NDArray[Any]) -> str | None:
    """Say where the bits of `found` differ from those of `expected`, or return None if they are the same."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"expected {expected.dtype}{list(expected.shape)}, found {found.dtype}{list(found.shape)}"
    bits = f"u{found.itemsize}"
    wrong = np.argwhere(found.view(bits) != expected.view(bits))
    return f"{len(wrong)} elements differ, the first at {wrong[0].tolist()}" if len(wrong) else None
