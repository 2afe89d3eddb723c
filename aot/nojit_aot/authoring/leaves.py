"""Turn the declared leaves of a step's pytrees into the arrays and scalars of a signature."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nojit.format.dtypes import known_dtype
from nojit.format.signature import Array, Scalar
from nojit_aot.authoring.symbolic import Size, expr_of
from nojit_aot.errors import BuildError


@dataclass(frozen=True)
class Leaf:
    """An array of a pytree. It is named by its path, and its fields are those of `Array`."""

    # A name, a NumPy dtype, or that of a typed PRNG key.
    dtype: Any
    shape: Sequence[Size | str]
    split: int | None = None
    pad: int | float = 0
    # A `jax.sharding.PartitionSpec` over the axes of the manifest's `mesh`.
    partition: Any = None


def declare(leaves: Iterable[tuple[str, Any]]) -> list[Array | Scalar]:
    """Convert `leaves`, each with its path. Raise `BuildError`, with the path, for one that is not supported."""
    declared = []
    for name, leaf in leaves:
        try:
            declared.append(_declared(name, leaf))
        except (TypeError, ValueError) as error:
            raise BuildError(f"{name} is not a leaf that a bundle can hold: {error}") from None
    for name, count in Counter(each.name for each in declared).items():
        if count > 1:
            raise BuildError(f"{name} is the path of {count} leaves; rename the key that has a dot in it")
    return declared


def declare_results(leaves: Iterable[tuple[str, Any]], donated: Collection[str]) -> tuple[Array, ...]:
    """Convert the `leaves` of results, as `declare` does. Those not `donated` are nested by their paths."""
    arrays = {}
    for each in declare(leaves):
        if isinstance(each, Scalar):
            raise BuildError(f'{each.name} is returned, so it cannot be a Scalar; use Leaf("{each.dtype}", ())')
        arrays[each.name] = each
    for name in (name for name in arrays if name.partition(".")[0] not in donated):
        for parent in arrays.keys() & {name[:at] for at, letter in enumerate(name) if letter == "."}:
            raise BuildError(f"{parent} is both a leaf and the parent of {name}; rename the key that has a dot in it")
    return tuple(arrays.values())


def _declared(name: str, leaf: Any) -> Array | Scalar:
    import jax  # late: `import nojit_aot` loads no compiler

    if isinstance(leaf, Array | Scalar):
        return dataclasses.replace(leaf, name=name)
    if not (hasattr(leaf, "dtype") and hasattr(leaf, "shape")):
        raise TypeError(f"found a {type(leaf).__name__}; declare it as a Leaf or a Scalar, or move it into the params")
    if not isinstance(leaf, Leaf):
        leaf = Leaf(leaf.dtype, leaf.shape, partition=getattr(getattr(leaf, "sharding", None), "spec", None) or None)
    if isinstance(leaf.partition, str) or not all(isinstance(on, str | tuple | None) for on in leaf.partition or ()):
        raise TypeError(f"expected a PartitionSpec of axis names, found {leaf.partition!r}")
    shape = tuple(size if isinstance(size, str) else expr_of(size) for size in leaf.shape)
    if len(leaf.partition or ()) > len(shape):
        raise ValueError(f"it has fewer dimensions than {leaf.partition}")
    if jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        dtype, (key_impl, key_shape) = "uint32", _key_layout(leaf.dtype)
    else:
        dtype, key_impl, key_shape = known_dtype(np.dtype(leaf.dtype).name), None, ()
    shape += key_shape
    return Array(name, dtype, shape, split=leaf.split, pad=leaf.pad, partition=leaf.partition, key_impl=key_impl)


@functools.cache
def _key_layout(dtype: Any) -> tuple[str | None, tuple[int, ...]]:
    """Return the implementation of the PRNG keys of `dtype`, and the shape of one's data."""
    import jax

    found = []

    def inspect(key: jax.Array) -> jax.Array:
        found.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    shape = jax.eval_shape(inspect, jax.ShapeDtypeStruct((), dtype)).shape
    if not isinstance(found[0], str):
        raise ValueError(f"expected a key of one of JAX's own generators, found {dtype}")
    return found[0], shape
