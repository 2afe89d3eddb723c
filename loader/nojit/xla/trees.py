"""Ops over pytrees. A leaf is an array of the signature, named by its path: "weights.layers.0.up"."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from nojit.binding import name_arguments
from nojit.errors import ArgumentError, naming_errors
from nojit.format.schema import suggest
from nojit.format.signature import Signature
from nojit.xla.forks import check_not_forked
from nojit.xla.op import XlaOp

SEPARATOR = "."


def has_trees(signature: Signature) -> bool:
    return any(SEPARATOR in array.name for array in (*signature.arrays, *signature.results))


def named_leaves(trees: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for root, tree in trees.items():
        leaves, structure = jax.tree.flatten(tree)
        yield from zip(_names(root, structure), leaves, strict=True)


def fill(root: str, tree: Any, leaves: Mapping[str, Any]) -> Any:
    """Return `tree`, which is named `root`, with each leaf replaced by the one of the same name in `leaves`."""
    structure = jax.tree.structure(tree)
    return jax.tree.unflatten(structure, [leaves[name] for name in _names(root, structure)])


class TreeOp(XlaOp):
    """An op that takes any pytrees whose paths match its arrays' names. A donated tree keeps its container types."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with naming_errors(self.name):
            trees = name_arguments(self._roots, args, kwargs)
        results = self.flat(**dict(named_leaves(trees)))
        names = [result.name for result in self.signature.results]
        leaves = dict(zip(names, results if len(names) > 1 else [results], strict=True))
        nested = [
            fill(root, trees[root], leaves) if root in trees else _nest(branch)
            for root, branch in _branches(leaves).items()
        ]
        return nested[0] if len(nested) == 1 else tuple(nested)

    def place(self, name: str, tree: Any) -> Any:
        """Put `tree`, the argument called `name`, on the op's devices, so that no call has to copy it."""
        check_not_forked()
        for leaf, _ in named_leaves({name: tree}):
            if leaf not in self.shardings:
                raise ArgumentError(f"{self.name}: there is no argument {leaf!r}; {suggest(leaf, self.shardings)}")
        return jax.device_put(tree, fill(name, tree, self.shardings))

    @property
    def flat(self) -> Callable[..., Any]:
        return super().__call__

    @functools.cached_property
    def _roots(self) -> Signature:
        """The signature as the caller sees it, with one array to stand for each tree."""
        roots = {array.name.partition(SEPARATOR)[0]: array for array in self.signature.arrays}
        arrays = tuple(dataclasses.replace(array, name=root) for root, array in roots.items())
        return dataclasses.replace(self.signature, arrays=arrays)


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
