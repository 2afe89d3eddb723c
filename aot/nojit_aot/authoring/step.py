"""Make an op of a whole JAX function, whose arguments and results are pytrees."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nojit.format.schema import suggest
from nojit.format.signature import Array, Scalar, Signature
from nojit_aot.authoring import defaults
from nojit_aot.authoring.op import Op, Xla
from nojit_aot.authoring.symbolic import Size, expr_of
from nojit_aot.errors import BuildError

# By name, in the order of a call.
Trees = Mapping[str, Any]


@dataclass(frozen=True)
class Leaf:
    """An array of a pytree. It is named by its path, and its fields are those of `Array`."""

    dtype: Any
    shape: Sequence[Size | str]
    split: int | None = None
    pad: int | float = 0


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
        results: the same, for the results that are not donated arguments.
        donate: the arguments that are updated in place.
        unpadded: named sizes. `function` also gets each one's value before padding, as an int32 argument of that name.
        reference, example: as in `Op`, but on pytrees.
        more: the other fields of `Op`.
    """
    step = _Step(arguments, results, tuple(donate), tuple(unpadded))

    @functools.wraps(function)
    def on_leaves(xla: Xla, params: Any, /, **leaves: Any) -> tuple[Any, ...]:
        sizes = {name: leaves[name] for name in step.unpadded}
        return step.flatten_results(params, function(xla, params, **step.nest_arguments(params, leaves), **sizes))

    def reference_on_leaves(params: Any, /, **leaves: Any) -> tuple[Any, ...]:
        assert reference is not None
        return step.flatten_results(params, reference(params, **step.nest_arguments(params, leaves)))

    return Op(
        signature=step.signature,
        xla=on_leaves,
        reference=reference_on_leaves if reference else None,
        example=lambda params, sizes, rng: dict(_leaves(example(params, sizes, rng))),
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
        given = [_declared(name, leaf) for name, leaf in _leaves(self.arguments(params))]
        returned = (_declared(name, leaf) for name, leaf in _leaves(self.results(params)))
        return Signature(
            arrays=tuple(each for each in given if isinstance(each, Array)),
            results=tuple(each for each in returned if isinstance(each, Array)),
            scalars=tuple(each for each in given if isinstance(each, Scalar)),
            unpadded=self.unpadded,
        )

    def nest_arguments(self, params: Any, leaves: Mapping[str, Any]) -> dict[str, Any]:
        from nojit.xla.trees import fill

        return {name: fill(name, tree, leaves) for name, tree in self.arguments(params).items()}

    def flatten_results(self, params: Any, returned: Any) -> tuple[Any, ...]:
        declared = self.results(params)
        trees = (returned,) if len(declared) == 1 else returned
        if not isinstance(trees, tuple | list) or len(trees) != len(declared):
            raise BuildError(f"expected the step to return a tuple of {', '.join(declared)}")
        found, names = dict(_leaves(dict(zip(declared, trees, strict=True)))), dict(_leaves(declared)).keys()
        if differing := sorted(found.keys() ^ names):
            raise BuildError(f"the step's results and their declaration differ in the leaves {', '.join(differing)}")
        return tuple(found[name] for name in names)


def _leaves(trees: Trees) -> Iterator[tuple[str, Any]]:
    from nojit.xla.trees import named_leaves  # late: `import nojit_aot` loads no compiler

    return named_leaves(trees)


def _declared(name: str, leaf: Any) -> Array | Scalar:
    if isinstance(leaf, Array | Scalar):
        return dataclasses.replace(leaf, name=name)
    if not isinstance(leaf, Leaf):
        leaf = Leaf(leaf.dtype, leaf.shape)
    shape = tuple(size if isinstance(size, str) else expr_of(size) for size in leaf.shape)
    return Array(name, np.dtype(leaf.dtype).name, shape, split=leaf.split, pad=leaf.pad)
