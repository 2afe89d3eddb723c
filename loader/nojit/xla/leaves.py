"""Convert between a caller's leaves and an executable's arrays. A typed PRNG key passes as its uint32 data."""

from typing import Any

import jax
import numpy as np

from nojit.errors import ArgumentError
from nojit.format.signature import Array, Signature


def is_key(given: Any) -> bool:
    return isinstance(given, jax.Array) and jax.numpy.issubdtype(given.dtype, jax.dtypes.prng_key)


def as_data(given: Any) -> Any:
    """Return the data of a typed key, and any other leaf as it is."""
    return jax.random.key_data(given) if is_key(given) else given


def as_array(array: Array, given: Any) -> Any:
    """Return the leaf `given` as the executable takes its `array`."""
    if array.key_impl is None or not is_key(given):
        return given
    if (found := jax.random.key_impl(given)) != array.key_impl:
        raise ArgumentError(f"{array.name}: expected a {array.key_impl} key, found a {found} one")
    return as_data(given)


def as_leaf(array: Array, data: Any) -> Any:
    """Undo `as_array`."""
    return data if array.key_impl is None else jax.random.wrap_key_data(data, impl=array.key_impl)


def as_arrays(signature: Signature, named: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments `named` as the executable takes them. Raise if one that should be an array is not."""
    for array in signature.inputs:
        if not isinstance(given := named[array.name], np.ndarray | jax.Array):
            raise ArgumentError(f"{array.name}: expected a NumPy or JAX array, found {type(given).__name__}")
    return named | {array.name: as_array(array, named[array.name]) for array in signature.inputs}
