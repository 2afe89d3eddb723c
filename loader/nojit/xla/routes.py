"""Pass placed pytrees to an executable without opening them in Python.

A pytree of fixed shapes that is already on its devices, such as a model's weights, is *passed whole*: JAX's C++
dispatch flattens it, and asks us to check it only when its structure, dtypes, shapes or shardings are new.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Sharding

from nojit.binding import bind, shape_of
from nojit.format.index import OpEntry
from nojit.format.signature import Array
from nojit.xla.jax_private import guarded_call
from nojit.xla.leaves import as_array, as_data
from nojit.xla.placement import is_placed
from nojit.xla.trees import Nesting, names_of

Run = Callable[..., Sequence[Any]]


class TreeChanged(Exception):
    """A tree that was to be passed whole is no longer the same, or no longer on its devices."""


class Route:
    """The calls of the op `entry` that pass the same trees whole.

    Args:
        whole: each such tree's structure, by its name, from the call's last argument to its first.
        positions: where those trees are among the arguments.
    """

    def __init__(
        self,
        entry: OpEntry,
        nesting: Nesting,
        shardings: Mapping[str, Sharding],
        whole: dict[str, Any],
        positions: tuple[int, ...],
    ) -> None:
        self.whole, self.positions, self._nesting, self._shardings = whole, positions, nesting, shardings
        self.calls: dict[tuple[Any, ...], Any] = {}
        self._guarded: dict[jax.stages.Compiled, Run] = {}
        self._constants = {name: sizes[0] for name, sizes in entry.static.items() if len(sizes) == 1}
        signature = entry.signature
        # The arguments of a guarded call, each with its arrays: whole trees, and single leaves.
        self.groups: dict[str, list[Array]] = {}
        for array in signature.inputs:
            self.groups.setdefault(root if (root := nesting.root_of(array)) in whole else array.name, []).append(array)
        arrays, results = (
            tuple(array for array in part if nesting.root_of(array) not in whole)
            for part in (signature.arrays, signature.results)
        )
        # What is left for Python to check.
        self.rest = replace(signature, arrays=arrays, results=results, multiples=None)
        # One array with no name stands for the whole trees in `bind`, and gives the named sizes that they have.
        in_whole = {size for root in whole for array in self.groups[root] for size in array.shape}
        sizes = {name: size for name, size in self._constants.items() if name in in_whole}
        self._to_bind = replace(signature, arrays=(Array("", "int32", tuple(sizes)), *arrays), results=())
        self._stand_in = {"": jax.ShapeDtypeStruct(tuple(sizes.values()), "int32")}

    def others(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments that are not passed whole. `given` has all of a call's, by name and in its order."""
        roots = list(given)
        if [roots[at] for at in self.positions] != list(self.whole):
            raise TreeChanged
        return {root: tree for root, tree in given.items() if root not in self.whole}

    def bind(self, named: dict[str, Any]) -> dict[str, Any]:
        """Check the leaves `named` of the other arguments, and return every named size and scalar of the call."""
        return bind(self._to_bind, self._stand_in | named)

    def more_trees(self, others: Mapping[str, Any], needed: Collection[str]) -> dict[str, Any]:
        """Return the structure of each tree in `others` that could be passed whole. Python must see `needed` leaves."""
        found = {}
        for root, group in itertools.groupby(self.rest.inputs, self._nesting.root_of):
            arrays = list(group)
            if len(arrays) > 1 and all(self._is_fixed(array) and array.name not in needed for array in arrays):
                structure = jax.tree.structure(others[root])
                if names_of(root, structure) == [array.name for array in arrays]:
                    found[root] = structure
        return found

    def guarded(self, executable: jax.stages.Compiled) -> Run:
        """Return a function that calls `executable` with one argument for each of `groups`, and then the scalars."""
        if executable not in self._guarded:
            self._guarded[executable] = guarded_call(executable, self._check_and_flatten)
        return self._guarded[executable]

    def _check_and_flatten(self, *arguments: Any) -> list[Any]:
        flat: list[Any] = []
        for (name, arrays), given in zip(self.groups.items(), arguments, strict=False):
            leaves, structure = jax.tree.flatten(given)
            if name in self.whole and not (structure == self.whole[name] and all(map(self._is_ready, arrays, leaves))):
                raise TreeChanged
            flat += map(as_data, leaves)
        return [*flat, *arguments[len(self.groups) :]]

    def _is_fixed(self, array: Array) -> bool:
        return all(isinstance(size, int) or size in self._constants for size in array.shape)

    def _is_ready(self, array: Array, leaf: Any) -> bool:
        leaf, expected = as_array(array, leaf), (array.dtype, shape_of(array, self._constants))
        return is_placed(leaf, self._shardings[array.name]) and (leaf.dtype, leaf.shape) == expected
