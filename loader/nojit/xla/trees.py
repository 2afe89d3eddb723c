"""Pytrees as arguments and results. A leaf is an array of the signature, named by its path: "weights.layers.0.up"."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import jax

from nojit.binding import name_arguments, parameter_names
from nojit.format.signature import Array, Signature
from nojit.xla.leaves import as_leaf

SEPARATOR = "."


def named_leaves(trees: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for root, tree in trees.items():
        leaves, structure = jax.tree.flatten(tree)
        yield from zip(_names(root, structure), leaves, strict=True)


def fill(root: str, tree: Any, leaves: Mapping[str, Any]) -> Any:
    """Return `tree`, which is named `root`, with each leaf replaced by the one of the same name in `leaves`."""
    structure = jax.tree.structure(tree)
    return jax.tree.unflatten(structure, [leaves[name] for name in _names(root, structure)])


class Nesting:
    """How a caller's arguments and results make up those of `signature`. If `flat`, they are the same."""

    def __init__(self, signature: Signature, flat: bool) -> None:
        self._signature = signature
        self._has_keys = not flat and any(result.key_impl for result in signature.results)
        self._flat = flat or not any(SEPARATOR in array.name for array in (*signature.arrays, *signature.results))
        roots = {self.root_of(array): array for array in signature.arrays}
        # The signature as the caller sees it, with one array to stand for each tree.
        self._roots = replace(signature, arrays=tuple(replace(array, name=root) for root, array in roots.items()))
        self.parameters = parameter_names(self._roots, ())

    def root_of(self, array: Array) -> str:
        """Return the name of the argument or result that holds `array`."""
        return array.name if self._flat else array.name.partition(SEPARATOR)[0]

    def names(self, trees: Mapping[str, Any]) -> list[str]:
        """Return the names of the leaves of `trees`."""
        return [name for name, _ in named_leaves(trees)]

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's leaves by name. Raise if one is missing, or unknown."""
        trees = name_arguments(self._roots, args, kwargs)
        return trees if self._flat else name_arguments(self._signature, (), dict(named_leaves(trees)))

    def nest_function(self, trees: Mapping[str, Any]) -> Callable[[Sequence[Any]], Any]:
        """Return a function from the signature's results to those of a call with the arguments `trees`."""
        positions = {result.name: at for at, result in enumerate(self._signature.results)}
        nested: list[Any] = list(positions.values())
        if not self._flat:
            branches = _branches(positions).items()
            nested = [fill(root, trees[root], positions) if root in trees else _nest(rest) for root, rest in branches]
        order, structure = jax.tree.flatten(nested[0] if len(nested) == 1 else tuple(nested))
        unflatten: Callable[[Sequence[Any]], Any] = cast(Any, structure).unflatten
        if order == sorted(order) and not self._has_keys:
            return unflatten
        arrays, convert = self._signature.results, as_leaf if self._has_keys else lambda array, data: data
        return lambda results: unflatten([convert(arrays[at], results[at]) for at in order])

    def through_leaves(
        self, function: Callable[[dict[str, Any]], Sequence[Any]], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Make a call through `function`, which takes the leaves by name and returns the signature's results."""
        results = function(self.leaves(args, kwargs))
        return self.nest_function(name_arguments(self._roots, args, kwargs))(results)


@functools.lru_cache(maxsize=1024)
def _names(root: str, structure: Any) -> list[str]:
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    keys = (jax.tree_util.keystr(path, simple=True, separator=SEPARATOR) for path, _ in paths)
    return [f"{root}{SEPARATOR}{key}" if key else root for key in keys]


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
