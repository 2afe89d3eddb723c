"""Check the kinds of a call's leaves."""

from typing import Any

import jax
import numpy as np

from nojit.errors import ArgumentError
from nojit.format.signature import Signature


def as_arrays(signature: Signature, named: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments `named` as the executable takes them. Raise if one that should be an array is not."""
    for array in signature.inputs:
        if not isinstance(given := named[array.name], np.ndarray | jax.Array):
            raise ArgumentError(f"{array.name}: expected a NumPy or JAX array, found {type(given).__name__}")
    return named
