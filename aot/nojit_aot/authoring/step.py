"""Make an op of a whole JAX function, whose arguments and results are pytrees."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nojit.format.schema import suggest
from nojit.format.signature import Array, Scalar, Signature
from nojit_aot.authoring import defaults
from nojit_aot.authoring.leaves import declare, declare_results
from nojit_aot.authoring.op import Op, Xla
from nojit_aot.errors import BuildError

# By name. A call passes those that hold an array in this order, and then the others.
Trees = Mapping[str, Any]


def jax_step(
    function: Callable[..., Any],
    *,
    arguments: Callable[[Any], Trees],
    results: Callable[[Any], Trees] = lambda params: {},
    donate: Sequence[str] = (),
    unpadded: Sequence[str] = (),
    reference: Callable[..., Any] | None = None,
    example: Callable[[Any, Mapping[str, int], np.random.Generator], Trees] = defaults.no_example,
    **more: Any,
) -> Op[Any]:
    """Make an op of a JAX function over pytrees.

    Args:
        function: `(xla, params, **arguments)` to the `results`, and then the new values of those in `donate`.
        arguments: from the params to pytrees of `Leaf`, `Array` or `jax.ShapeDtypeStruct`, and to any `Scalar`.
            A `ShapeDtypeStruct` with a `NamedSharding` keeps its `PartitionSpec`.
        results: the same, for the results that are not donated arguments.
        donate: the arguments that are updated in place.
        unpadded: named sizes. `function` also gets each one's value before padding, as an int32 argument of that name.
        reference, example: as in `Op`, but on pytrees.
        more: the other fields of `Op`.
    """
    step = _Step(_remember_last(arguments), _remember_last(results), tuple(donate), tuple(unpadded))

    @functools.wraps(function)
    def on_leaves(xla: Xla, params: Any, /, **leaves: Any) -> tuple[Any, ...]:
        sizes = {name: leaves[name] for name in step.unpadded}
        return step.flatten_results(params, function(xla, params, **step.nest_arguments(params, leaves), **sizes))

    def reference_on_leaves(params: Any, /, **leaves: Any) -> tuple[Any, ...]:
        assert reference is not None
        results = step.flatten_results(params, reference(params, **step.nest_arguments(params, leaves)))
        return tuple(map(np.asarray, results))

    return Op(
        signature=step.signature,
        xla=on_leaves,
        reference=reference_on_leaves if reference else None,
        example=lambda params, sizes, rng: _example_leaves(example(params, sizes, rng)),
        **more,
    )


@dataclass(frozen=True)
class _Step:
    arguments: Callable[[Any], Trees]
    fresh: Callable[[Any], Trees]
    donate: tuple[str, ...]
    unpadded: tuple[str, ...]

    def results(self, params: Any) -> Trees:
        arguments, fresh = self.arguments(params), self.fresh(params)
        for name in set(self.donate) - arguments.keys():
            raise BuildError(f"donate: there is no argument {name!r}; {suggest(name, arguments)}")
        for name in fresh.keys() & arguments.keys():
            raise BuildError(f"results: {name} is an argument; rename the result, or name it in `donate` instead")
        return {**fresh, **{name: arguments[name] for name in self.donate}}

    def signature(self, params: Any) -> Signature:
        given = declare(_leaves(self.arguments(params)))
        return Signature(
            arrays=tuple(each for each in given if isinstance(each, Array)),
            results=declare_results(_leaves(self.results(params)), self.donate),
            scalars=tuple(each for each in given if isinstance(each, Scalar)),
            unpadded=self.unpadded,
        )

    def nest_arguments(self, params: Any, leaves: Mapping[str, Any]) -> dict[str, Any]:
        from nojit.xla.leaves import as_leaf
        from nojit.xla.trees import fill

        typed = dict(leaves)
        typed |= {array.name: as_leaf(array, leaves[array.name]) for array in self.signature(params).inputs}
        return {name: fill(name, tree, typed) for name, tree in self.arguments(params).items()}

    def flatten_results(self, params: Any, returned: Any) -> tuple[Any, ...]:
        from nojit.xla.leaves import as_array

        declared = self.results(params)
        names, is_sequence = dict(_leaves(declared)).keys(), isinstance(returned, tuple | list)
        if len(declared) == 1:  # it may be bare or in a tuple, and may itself be a tuple
            is_bare = dict(_leaves(dict.fromkeys(declared, returned))).keys() == names
            returned = returned if is_sequence and len(returned) == 1 and not is_bare else (returned,)
        elif not is_sequence or len(returned) != len(declared):
            raise BuildError(f"expected the step to return a tuple of {', '.join(declared)}")
        found = dict(_leaves(dict(zip(declared, returned, strict=True))))
        if differing := sorted(found.keys() ^ names):
            raise BuildError(f"the step's results and their declaration differ in the leaves {', '.join(differing)}")
        return tuple(as_array(array, found[array.name]) for array in self.signature(params).results)


def _remember_last(function: Callable[[Any], Trees]) -> Callable[[Any], Trees]:
    """Cache the last result of `function`, which may trace a whole model. Params need not be hashable."""
    last: list[tuple[Any, Trees]] = []

    def remembering(params: Any) -> Trees:
        for known, trees in last:
            if known == params:
                return trees
        last[:] = [(params, trees := function(params))]
        return trees

    return remembering


def _leaves(trees: Trees) -> Iterator[tuple[str, Any]]:
    from nojit.xla.trees import named_leaves  # late: `import nojit_aot` loads no compiler

    return named_leaves(trees)


def _example_leaves(trees: Trees) -> dict[str, Any]:
    """Return the leaves of an example by name, with NumPy arrays in place of JAX's."""
    import jax

    from nojit.xla.leaves import as_data

    return {name: np.asarray(as_data(leaf)) if isinstance(leaf, jax.Array) else leaf for name, leaf in _leaves(trees)}
