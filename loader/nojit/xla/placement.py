"""Move arrays between the host and an op's devices. Nothing here compiles, or waits for another process."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from nojit.errors import ArgumentError
from nojit.xla.leaves import as_data, is_key
from nojit.xla.padding import Fit


def is_placed(given: Any, sharding: Sharding) -> bool:
    return isinstance(given, jax.Array) and given.sharding.is_equivalent_to(sharding, given.ndim)


def place(name: str, given: Any, sharding: Sharding) -> Any:
    """Return the leaf `given`, which is called `name`, with this `sharding`."""
    if is_key(given):
        return jax.random.wrap_key_data(place(name, as_data(given), sharding), impl=jax.random.key_impl(given))
    if is_placed(given, sharding) and given.committed:
        return given
    try:
        if isinstance(given, jax.Array) and len(sharding.device_set) == 1:
            return jax.device_put(given, sharding)
        check_readable(name, given, sharding)
        # JAX would compile a program to divide a device array. And it may go on reading a NumPy array's own memory.
        array = np.asarray(given)
        if isinstance(sharding, NamedSharding):
            sharding.check_compatible_aval(array.shape)
        return jax.make_array_from_callback(array.shape, sharding, lambda part: np.array(array[part]))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name}: {error}") from None


def from_host(array: NDArray[Any], sharding: Sharding) -> jax.Array:
    """Send each of this process's devices its part of `array`, which must never change afterwards."""
    if sharding.is_fully_addressable:
        placed: jax.Array = jax.device_put(array, sharding)
        return placed
    # `jax.device_put` would compile a collective, to check that all processes pass the same values.
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def to_host(given: Any) -> Any:
    """Return `given` as a NumPy array. Parts that only other processes hold are zero."""
    if _is_readable(given := as_data(given)):
        return np.asanyarray(given)
    whole = np.zeros(given.shape, given.dtype)
    for shard in given.addressable_shards:
        whole[shard.index] = shard.data
    return whole


def check_readable(name: str, given: Any, sharding: Sharding) -> None:
    """Raise unless this process holds all the parts of `given` that its devices get under `sharding`."""
    if not (_is_readable(given) or is_placed(given, sharding)):
        raise ArgumentError(f"{name} spans several processes, so it must have {sharding}; found {given.sharding}")


def check_resizable(fit: Fit, sharding: Sharding) -> None:
    """Raise if padding or cutting a device array would move some of it between processes."""
    if not sharding.is_fully_addressable and _divided_and_padded(fit, sharding):
        raise ArgumentError(
            f"{fit.array.name} is divided among several processes along a padded dimension, so it must have its "
            f"bucket's shape, {list(fit.bucket_shape)}; pad the call's arrays to op.bucket(...)"
        )


def cut_sharding(fit: Fit, sharding: Sharding) -> Sharding:
    """Return the sharding of a result at the caller's shape. A dimension that no longer divides is replicated."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    uneven = [at for at, parts in _divided_and_padded(fit, sharding).items() if fit.shape[at] % parts]
    return sharding.update(spec=PartitionSpec(*(None if at in uneven else on for at, on in enumerate(sharding.spec))))


def _is_readable(given: Any) -> bool:
    return not isinstance(given, jax.Array) or given.is_fully_addressable or given.is_fully_replicated


def _divided_and_padded(fit: Fit, sharding: Sharding) -> dict[int, int]:
    """Return the number of parts of each dimension that is both padded and divided among devices."""
    if not (isinstance(sharding, NamedSharding) and fit.is_padded):
        return {}
    axes = [(on,) if isinstance(on, str) else on or () for on in sharding.spec]
    parts = {at: math.prod(sharding.mesh.shape[axis] for axis in on) for at, on in enumerate(axes)}
    return {at: count for at, count in parts.items() if count > 1 and fit.shape[at] != fit.bucket_shape[at]}
