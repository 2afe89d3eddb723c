"""Pytrees as arguments and results. A leaf is an array of the signature, named by its path: "weights.layers.0.up"."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import jax

from nojit.binding import name_arguments, parameter_names
from nojit.format.signature import Array, Scalar, Signature
from nojit.xla.leaves import as_leaf

SEPARATOR = "."


def named_leaves(trees: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for root, tree in trees.items():
        leaves, structure = jax.tree.flatten(tree)
        yield from zip(names_of(root, structure), leaves, strict=True)


def fill(root: str, tree: Any, leaves: Mapping[str, Any]) -> Any:
    """Return `tree`, which is named `root`, with each leaf replaced by the one of the same name in `leaves`."""
    return _unflatten(root, jax.tree.structure(tree), leaves)


@functools.lru_cache(maxsize=1024)
def names_of(root: str, structure: Any) -> list[str]:
    """Return the names of the leaves of a tree with this `structure`, which is named `root`."""
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    keys = (jax.tree_util.keystr(path, simple=True, separator=SEPARATOR) for path, _ in paths)
    return [f"{root}{SEPARATOR}{key}" if key else root for key in keys]


class Nesting:
    """How a caller's arguments and results make up those of `signature`. If `flat`, they are the same."""

    def __init__(self, signature: Signature, flat: bool) -> None:
        self._signature = signature
        self._has_keys = not flat and any(result.key_impl for result in signature.results)
        items: tuple[Array | Scalar, ...] = (*signature.arrays, *signature.scalars, *signature.results)
        self._flat = flat or not any(SEPARATOR in item.name for item in items)
        arrays = {self.root_of(array): array for array in signature.arrays}
        scalars = {self.root_of(scalar): scalar for scalar in signature.scalars}
        # The signature as the caller sees it, with one array or scalar to stand for each tree.
        self._roots = Signature(
            arrays=tuple(replace(array, name=root) for root, array in arrays.items()),
            results=(),
            scalars=tuple(replace(scalar, name=root) for root, scalar in scalars.items() if root not in arrays),
        )
        inputs = {array.name for array in signature.inputs}
        self._parameters = parameter_names(self._roots, ())
        self._donated = list(dict.fromkeys(self.root_of(each) for each in signature.results if each.name in inputs))
        self._nest_functions = functools.lru_cache(maxsize=16)(self._new_nest_function)

    def root_of(self, item: Array | Scalar) -> str:
        """Return the name of the argument or result that holds `item`."""
        return item.name if self._flat else item.name.partition(SEPARATOR)[0]

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name, in its order. Raise if one is missing, or unknown."""
        name_arguments(self._roots, args, kwargs)
        return dict(zip(self._parameters, args, strict=False), **kwargs)

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's leaves by name. Raise if one is missing, or unknown."""
        return self.leaves_of(self.arguments(args, kwargs), self._signature)

    def leaves_of(self, trees: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
        """Return the leaves of the arguments `trees` by name. Raise unless they are those of `signature`."""
        return name_arguments(signature, (), trees if self._flat else dict(named_leaves(trees)))

    def nest_function(self, trees: Mapping[str, Any], structures: Mapping[str, Any]) -> Callable[[Sequence[Any]], Any]:
        """Return a function from the signature's results to a call's. Each argument is in `trees` or `structures`."""
        donated = (
            structures[root] if root in structures else jax.tree.structure(trees[root]) for root in self._donated
        )
        return self._nest_functions(*donated)

    def through_leaves(
        self, function: Callable[[dict[str, Any]], Sequence[Any]], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Make a call through `function`, which takes the leaves by name and returns the signature's results."""
        results = function(self.leaves_of(trees := self.arguments(args, kwargs), self._signature))
        return self.nest_function(trees, {})(results)

    def _new_nest_function(self, *donated_structures: Any) -> Callable[[Sequence[Any]], Any]:
        positions = {result.name: at for at, result in enumerate(self._signature.results)}
        nested: list[Any] = list(positions.values())
        if not self._flat:
            donated = dict(zip(self._donated, donated_structures, strict=True))
            nested = [
                _unflatten(root, donated[root], positions) if root in donated else _nest(rest)
                for root, rest in _branches(positions).items()
            ]
        order, structure = jax.tree.flatten(nested[0] if len(nested) == 1 else tuple(nested))
        unflatten: Callable[[Sequence[Any]], Any] = cast(Any, structure).unflatten
        if order == sorted(order) and not self._has_keys:
            return unflatten
        arrays, convert = self._signature.results, as_leaf if self._has_keys else lambda array, data: data
        return lambda results: unflatten([convert(arrays[at], results[at]) for at in order])


def _unflatten(root: str, structure: Any, leaves: Mapping[str, Any]) -> Any:
    return structure.unflatten([leaves[name] for name in names_of(root, structure)])


def _branches(leaves: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Group leaves by the first part of their paths, and key them by the rest."""
    branches: dict[str, dict[str, Any]] = {}
    for name, leaf in leaves.items():
        first, _, rest = name.partition(SEPARATOR)
        branches.setdefault(first, {})[rest] = leaf
    return branches


def _nest(leaves: Mapping[str, Any]) -> Any:
    """Rebuild a tree from its leaves' paths: as dicts, or as lists where the keys count from 0."""
    if "" in leaves:
        return leaves[""]
    children = {key: _nest(branch) for key, branch in _branches(leaves).items()}
    return list(children.values()) if list(children) == list(map(str, range(len(children)))) else children
