"""Check a call once, and then run each like it as cheaply as `jax.jit` would.

Python looks only at the arguments that can decide the bucket or need padding. `routes` passes the others whole.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from nojit.errors import ArgumentError
from nojit.format.index import OpEntry, Variant
from nojit.rules import check_values
from nojit.stats import CallCounter, CallStats
from nojit.xla import placement
from nojit.xla.artifacts import Artifacts
from nojit.xla.jax_private import DeviceArray, device_array_traits
from nojit.xla.leaves import as_arrays
from nojit.xla.padding import Fit, fit_call, scalar_arrays
from nojit.xla.routes import Route, Run, TreeChanged
from nojit.xla.tensors import any_tensor
from nojit.xla.trees import Nesting, named_leaves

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


@dataclass(frozen=True)
class _Call:
    """A checked call. Positions are in the list of its whole trees, then its other leaves, then `scalars`."""

    run: Run
    values: dict[str, Any]
    positions: dict[str, int]
    scalars: list[jax.Array]
    # The position of each argument of `run`, or None if they are in order.
    order: list[int] | None
    # The leaves that are copied through the host.
    staged: list[tuple[int, Callable[[Any], Any]]]
    donated: list[int]
    # The results that are larger than the caller's.
    cut: list[tuple[int, Fit, Sharding]]
    nest: Callable[[Sequence[Any]], Any]
    counter: CallCounter


class Dispatcher:
    """Runs the calls of `callee` whose arguments are nested as `nesting` says."""

    def __init__(self, callee: Callee, nesting: Nesting) -> None:
        self.nesting, self._callee, self._signature = nesting, callee, callee.entry.signature
        self._devices = {device for sharding in callee.shardings.values() for device in sharding.device_set}
        self._result_positions = {result.name: at for at, result in enumerate(self._signature.results)}
        # The arrays whose values `check=True` reads.
        self._read = {rule.array for rule in self._signature.rules if callee.check}
        # For each number of arguments, the route that such a call took last.
        self._last_routes: dict[int, Route] = {}
        self._routes: dict[tuple[Any, ...], Route] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if route := self._last_routes.get(len(args) + len(kwargs)):
            key, leaves = _describe(route, args, kwargs)
            try:
                if (call := route.calls.get(key)) is None:
                    call, leaves = self._prepare(route, args, kwargs)
                return self._run(call, leaves)
            except (TreeChanged, ArgumentError):
                pass  # nothing was consumed, and a check of every leaf names the first that is wrong
            except (RuntimeError, ValueError) as error:
                # XLA refuses these before it consumes anything. The checks name the leaf.
                if "deleted" in str(error) or "donat" in str(error):
                    self._check_buffers(self.nesting.leaves(args, kwargs), only_repeats="deleted" not in str(error))
                raise
        if any_tensor(self.nesting.leaves(args, kwargs).values()):
            return self.nesting.through_leaves(self._callee.call_with_tensors, args, kwargs)
        return self._run(*self._prepare(self._route({}, {}), args, kwargs))

    def _run(self, call: _Call, leaves: list[Any]) -> Any:
        if self._callee.check:
            check_values(self._signature, call.values, lambda name: placement.to_host(leaves[call.positions[name]]))
        arrays = leaves + call.scalars
        for at, copy in call.staged:
            arrays[at] = copy(leaves[at])
        if call.donated and len(set(map(id, leaves))) < len(leaves):
            self._check_buffers({name: leaves[at] for name, at in call.positions.items()}, only_repeats=True)
        results = call.run(*(map(arrays.__getitem__, call.order) if call.order is not None else arrays))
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

    def _prepare(self, route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Call, list[Any]]:
        """Check all that `route` does not pass whole. Remember the call, and return the arguments of `_run`."""
        callee, signature = self._callee, route.rest
        others = route.others(given := self.nesting.arguments(args, kwargs))
        self._check_buffers(named := self.nesting.leaves_of(others, signature))
        values = route.bind(named := as_arrays(signature, named))
        executable, traced = callee.artifacts.executable(variant := callee.choose(values))
        inputs, results = fit_call(signature, values, traced)
        staged = {fit.array.name: fit for fit in inputs if self._needs_copy(fit, named[fit.array.name])}
        for fit in results:
            placement.check_resizable(fit, callee.shardings[fit.array.name])
        if more := route.more_trees(others, staged.keys() | self._read):
            return self._prepare(self._route(given, route.whole | more), args, kwargs)
        key, leaves = _describe(route, args, kwargs)
        names = [*route.whole, *(name for name, _ in named_leaves(others))]
        positions = {name: at for at, name in enumerate(names)}
        scalars = zip(signature.xla_scalars, scalar_arrays(signature, values), strict=True)
        count = len(names) + len(signature.xla_scalars)
        order = [*map(positions.__getitem__, route.groups), *range(len(names), count)]
        call = _Call(
            run=route.guarded(executable),
            values=values,
            positions={name: at for name, at in positions.items() if name not in route.whole},
            scalars=[placement.from_host(value, callee.shardings[scalar.name]) for scalar, value in scalars],
            order=None if order == list(range(count)) else order,
            staged=[(positions[name], _copier(fit, named[name])) for name, fit in staged.items()],
            donated=[positions[array.name] for array in signature.results if array.name in positions],
            cut=[
                (self._result_positions[name], fit, placement.cut_sharding(fit, callee.shardings[name]))
                for name, fit in ((fit.array.name, fit) for fit in results if fit.is_padded)
            ],
            nest=self.nesting.nest_function(others, route.whole),
            counter=callee.stats.counter(values, variant.bucket),
        )
        if len(route.calls) >= _MAX_CALLS:
            route.calls.clear()
        route.calls[key], self._last_routes[len(given)] = call, route
        return call, leaves

    def _route(self, given: Mapping[str, Any], whole: Mapping[str, Any]) -> Route:
        """Return the route for the arguments `given`, of which those in `whole` are passed whole."""
        last_first = {root: at for at, root in reversed(list(enumerate(given))) if root in whole}
        trees, positions = {root: whole[root] for root in last_first}, tuple(last_first.values())
        if (route := self._routes.get(key := (positions, *trees.items()))) is None:
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            self._routes[key] = route = Route(
                self._callee.entry, self.nesting, self._callee.shardings, trees, positions
            )
        return route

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


def _copier(fit: Fit, given: Any) -> Callable[[Any], Any]:
    """Return the cheapest function that gives a padded NumPy copy of arrays like `given`."""
    if type(given) is np.ndarray and given.shape == fit.bucket_shape:
        return np.ndarray.copy
    return fit.pad if isinstance(given, np.ndarray) else lambda array: fit.pad(placement.to_host(array))


def _describe(route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """Return a cache key for the arguments that are not passed whole, and the whole trees followed by their leaves."""
    arguments, leaves = [*args], []
    key: list[Any] = []
    if kwargs:
        arguments += kwargs.values()
        key += kwargs
    for at in route.positions:
        leaves.append(arguments.pop(at))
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
