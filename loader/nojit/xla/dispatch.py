"""Check a call once, and then run each like it as cheaply as `jax.jit` would.

Python looks only at the arguments that can decide the bucket or need padding. A pytree of fixed shapes that is already
on its devices, such as a model's weights, is *passed whole*: JAX's C++ dispatch flattens it, and asks us to check it
only when its structure, dtypes, shapes or shardings are new.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from nojit.binding import bind
from nojit.errors import ArgumentError
from nojit.format.index import OpEntry, Variant
from nojit.format.signature import Array
from nojit.rules import check_values
from nojit.stats import CallCounter, CallStats
from nojit.xla import placement
from nojit.xla.artifacts import Artifacts
from nojit.xla.jax_private import DeviceArray, device_array_traits, guarded_call
from nojit.xla.leaves import as_array, as_arrays, as_data
from nojit.xla.padding import Fit, fit_call, scalar_arrays
from nojit.xla.tensors import any_tensor
from nojit.xla.trees import Nesting

# Each remembered call has other shapes or scalars, and each route other trees that are passed whole.
_MAX_CALLS, _MAX_ROUTES = 4096, 16

_flatten = jax.tree_util.default_registry.flatten
# For the usual leaves, these run no Python code.
_TRAITS = {np.ndarray: operator.attrgetter("shape", "dtype", "__class__"), DeviceArray: device_array_traits}


class Callee(NamedTuple):
    """What a dispatcher needs of its op."""

    entry: OpEntry
    shardings: Mapping[str, Sharding]
    artifacts: Artifacts
    choose: Callable[[Mapping[str, int]], Variant]
    stats: CallStats
    # From the leaves by name, some of them torch tensors, to the results.
    call_with_tensors: Callable[[dict[str, Any]], Sequence[Any]]
    check: bool


class _TreeChanged(Exception):
    """A tree that was to be passed whole is no longer the same, or no longer on its devices."""


@dataclass(frozen=True)
class _Call:
    """A checked call. Positions are in the list of its whole trees, then its other leaves, then `scalars`."""

    run: Callable[..., Sequence[Any]]
    values: dict[str, Any]
    positions: dict[str, int]
    scalars: list[jax.Array]
    # The position of each argument of `run`.
    order: list[int]
    # The leaves that are copied through the host.
    staged: list[tuple[int, Callable[[Any], Any]]]
    donated: list[int]
    # The results that are larger than the caller's.
    cut: list[tuple[int, Fit, Sharding]]
    nest: Callable[[Sequence[Any]], Any]
    counter: CallCounter


@dataclass(frozen=True)
class _Route:
    """The calls that pass the same trees whole."""

    # Each such tree's structure, by its name, from the call's last to its first.
    whole: dict[str, Any]
    # Where those trees are among the arguments.
    whole_positions: tuple[int, ...]
    calls: dict[tuple[Any, ...], _Call] = field(default_factory=dict)
    guarded: dict[jax.stages.Compiled, Callable[..., Sequence[Any]]] = field(default_factory=dict)


class Dispatcher:
    """Runs the calls of `callee` whose arguments are nested as `nesting` says."""

    def __init__(self, callee: Callee, nesting: Nesting) -> None:
        self.nesting, self._callee, self._signature = nesting, callee, callee.entry.signature
        self._devices = {device for sharding in callee.shardings.values() for device in sharding.device_set}
        # For each number of arguments, the route that such a call took last.
        self._last_routes: dict[int, _Route] = {}
        self._routes: dict[tuple[Any, ...], _Route] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if route := self._last_routes.get(len(args) + len(kwargs)):
            key, leaves = _describe(route, args, kwargs)
            if (call := route.calls.get(key)) is not None:
                try:
                    return self._run(call, leaves)
                except _TreeChanged:
                    pass
                except (RuntimeError, ValueError) as error:
                    # XLA refuses these before it consumes anything. The checks name the leaf.
                    if "deleted" in str(error) or "donat" in str(error):
                        self._check_buffers(self.nesting.leaves(args, kwargs), only_repeats="deleted" not in str(error))
                    raise
        if any_tensor((named := self.nesting.leaves(args, kwargs)).values()):
            return self.nesting.through_leaves(self._callee.call_with_tensors, args, kwargs)
        return self._run(*self._prepare(args, kwargs, named))

    def _run(self, call: _Call, leaves: list[Any]) -> Any:
        if self._callee.check:
            check_values(self._signature, call.values, lambda name: placement.to_host(leaves[call.positions[name]]))
        arrays = leaves + call.scalars
        for at, copy in call.staged:
            arrays[at] = copy(leaves[at])
        if call.donated and len(set(map(id, leaves))) < len(leaves):
            self._check_buffers({name: leaves[at] for name, at in call.positions.items()}, only_repeats=True)
        results = call.run(*map(arrays.__getitem__, call.order))
        call.counter.calls += 1
        for at in call.donated:
            # A padded copy was donated. Delete the original too, so that a call consumes it at every size.
            if arrays[at] is not leaves[at] and isinstance(leaves[at], jax.Array):
                leaves[at].delete()
        if call.cut:
            results = list(results)
            for at, fit, sharding in call.cut:
                results[at] = placement.from_host(fit.cut(placement.to_host(results[at])), sharding)
        return call.nest(results)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], named: dict[str, Any]) -> tuple[_Call, list[Any]]:
        """Check a call, whose leaves are `named`, in full. Remember it, and return the arguments of `_run`."""
        callee, signature = self._callee, self._signature
        self._check_buffers(named)
        named = as_arrays(signature, named)
        values = bind(signature, named)
        executable, traced = callee.artifacts.executable(variant := callee.choose(values))
        inputs, results = fit_call(signature, values, traced)
        staged = {fit.array.name: fit for fit in inputs if self._needs_copy(fit, named[fit.array.name])}
        for fit in results:
            placement.check_resizable(fit, callee.shardings[fit.array.name])
        given = dict(zip(self.nesting.parameters, args, strict=False), **kwargs)
        route = self._last_routes[len(given)] = self._route_for(given, staged)
        key, leaves = _describe(route, args, kwargs)
        names = [*route.whole, *self.nesting.names({root: given[root] for root in given if root not in route.whole})]
        positions, groups = {name: at for at, name in enumerate(names)}, self._groups(route, inputs)
        scalars = zip(signature.xla_scalars, scalar_arrays(signature, values), strict=True)
        call = _Call(
            run=route.guarded.get(executable) or self._guard(route, executable, groups),
            values=values,
            positions={name: at for name, at in positions.items() if name not in route.whole},
            scalars=[placement.from_host(value, callee.shardings[scalar.name]) for scalar, value in scalars],
            order=[*map(positions.__getitem__, groups), *range(len(names), len(names) + len(signature.xla_scalars))],
            staged=[(positions[name], _copier(fit, named[name])) for name, fit in staged.items()],
            donated=[positions[array.name] for array in signature.results if array.name in positions],
            cut=[
                (at, fit, placement.cut_sharding(fit, callee.shardings[fit.array.name]))
                for at, fit in enumerate(results)
                if fit.is_padded
            ],
            nest=self.nesting.nest_function(given),
            counter=callee.stats.counter(values, variant.bucket),
        )
        if len(route.calls) >= _MAX_CALLS:
            route.calls.clear()
        route.calls[key] = call
        return call, leaves

    def _check_buffers(self, named: Mapping[str, Any], only_repeats: bool = False) -> None:
        """Refuse an array that an earlier call consumed, or that this one would both consume and read."""
        arrays = {name: given for name, given in named.items() if isinstance(given, jax.Array)}
        for name, given in () if only_repeats else arrays.items():
            if given.is_deleted():
                raise ArgumentError(
                    f"{name}: this {given.dtype} {list(given.shape)} array has been deleted, as by a call that updated "
                    "it in place; pass the array that the call returned"
                )
        donated = {id(arrays[array.name]): array.name for array in self._signature.results if array.name in arrays}
        for name, given in arrays.items():
            if (other := donated.get(id(given), name)) != name:
                raise ArgumentError(f"{other} is updated in place, so it cannot also be {name}")

    def _needs_copy(self, fit: Fit, given: Any) -> bool:
        if isinstance(given, np.ndarray):
            return True
        name, sharding = fit.array.name, self._callee.shardings[fit.array.name]
        if given.shape == fit.bucket_shape and placement.is_placed(given, sharding):
            return False
        if given.committed and not given.sharding.device_set <= self._devices:
            raise ArgumentError(
                f"{name}: expected an array on {', '.join(sorted(map(str, self._devices)))}, found one on "
                f"{', '.join(sorted(map(str, given.sharding.device_set)))}; move it with jax.device_put, or load with "
                "device="
            )
        placement.check_readable(name, given, sharding)
        if not given.is_fully_replicated:
            placement.check_resizable(fit, sharding)
        return True

    def _route_for(self, given: Mapping[str, Any], staged: Mapping[str, Fit]) -> _Route:
        """Return the route that passes whole each tree that Python need not look at."""
        entry, whole = self._callee.entry, {}
        constant = {name for name, sizes in entry.static.items() if len(sizes) == 1}
        read = {rule.array for rule in self._signature.rules if self._callee.check}

        def is_fixed(array: Array) -> bool:
            return all(isinstance(size, int) or size in constant for size in array.shape)

        for root, group in itertools.groupby(self._signature.inputs, self.nesting.root_of):
            arrays = list(group)
            names = [array.name for array in arrays]
            is_tree = len(names) > 1 and names == self.nesting.names({root: given[root]})
            if is_tree and all(map(is_fixed, arrays)) and staged.keys().isdisjoint(names) and read.isdisjoint(names):
                whole[root] = jax.tree.structure(given[root])
        last_first = {root: at for at, root in reversed(list(enumerate(given))) if root in whole}
        route = _Route({root: whole[root] for root in last_first}, tuple(last_first.values()))
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        return self._routes.setdefault((route.whole_positions, *route.whole.items()), route)

    def _groups(self, route: _Route, inputs: Sequence[Fit]) -> dict[str, list[Fit]]:
        """Group the executable's arrays into the arguments of a guarded call: whole trees, and single leaves."""
        groups: dict[str, list[Fit]] = {}
        for fit in inputs:
            root = self.nesting.root_of(fit.array)
            groups.setdefault(root if root in route.whole else fit.array.name, []).append(fit)
        return groups

    def _guard(
        self, route: _Route, executable: jax.stages.Compiled, groups: dict[str, list[Fit]]
    ) -> Callable[..., Sequence[Any]]:
        whole, shardings = route.whole, self._callee.shardings

        def is_ready(fit: Fit, leaf: Any) -> bool:
            leaf = as_array(fit.array, leaf)
            is_placed = placement.is_placed(leaf, shardings[fit.array.name])
            return is_placed and (leaf.dtype, leaf.shape) == (fit.array.dtype, fit.bucket_shape)

        def check_trees(*arguments: Any) -> list[Any]:
            flat: list[Any] = []
            for (name, fits), given in zip(groups.items(), arguments, strict=False):
                leaves, structure = _flatten(given)
                if name in whole and not (structure == whole[name] and all(map(is_ready, fits, leaves))):
                    raise _TreeChanged
                flat += map(as_data, leaves)
            return [*flat, *arguments[len(groups) :]]

        return route.guarded.setdefault(executable, guarded_call(executable, check_trees))


def _copier(fit: Fit, given: Any) -> Callable[[Any], Any]:
    """Return the cheapest function that gives a padded NumPy copy of arrays like `given`."""
    if type(given) is np.ndarray and given.shape == fit.bucket_shape:
        return np.ndarray.copy
    return fit.pad if isinstance(given, np.ndarray) else lambda array: fit.pad(placement.to_host(array))


def _describe(route: _Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """Return a cache key for the arguments that are not passed whole, and the whole trees followed by their leaves."""
    arguments = [*args, *kwargs.values()]
    leaves = [arguments.pop(at) for at in route.whole_positions]
    key: list[Any] = [*kwargs]
    for given in arguments:
        if read := _TRAITS.get(type(given)):
            key.append(read(given))
            leaves.append(given)
        else:
            inner, structure = _flatten(given)
            key.append((structure, *map(_traits, inner)))
            leaves += inner
    return tuple(key), leaves


def _traits(given: Any) -> Any:
    """Return all that the checks of a leaf depend on."""
    if read := _TRAITS.get(type(given)):
        return read(given)
    if isinstance(given, np.ndarray):
        return _TRAITS[np.ndarray](given)
    if isinstance(given, jax.Array):
        return given.shape, given.dtype, given.sharding, given.committed
    # Use its repr, because 1, 1.0 and True are equal, as are 0.0 and -0.0.
    return type(given), repr(given) if np.isscalar(given) else None
