"""Schedule a batch once, and call the resulting step in each layer."""

import abc
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from nojit import binding
from nojit.errors import ArgumentError, naming_errors
from nojit.format.signature import Signature
from nojit.format.stage import Stage
from nojit.stats import CallCounter

# For a step that was made while a framework traced.
_UNCOUNTED = CallCounter()


class Step:
    """A scheduled batch, as `LoadedOp.schedule` returns it. It serves any number of layers, on one stream at a time.

    It holds its own copy of all that it was scheduled from. It is also a JAX pytree.
    """

    def __init__(self, stages: "Stages", arrays: tuple[Any, ...], sizes: dict[str, int], bucket: Any) -> None:
        self.stages, self.arrays = stages, arrays
        # What the arrays of a layer's call must agree with.
        self.sizes = sizes
        self.bucket: Mapping[str, int] | None = bucket
        # The smallest `sizes` of the layer calls that a CUDA graph has captured.
        self.captured: dict[str, int] = {}
        # On CUDA under `load(check=True)`: the scheduled arrays, on the host.
        self.to_check: dict[str, Any] | None = None
        # On CUDA, counts its layers for `stats()`.
        self.counter = _UNCOUNTED

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run one layer. It takes the op's other arguments, and returns the op's results."""
        if _is_compiling():
            return self.stages.compile_layer(self, args, kwargs)
        return self.stages.run_layer(self, args, kwargs)

    def __repr__(self) -> str:
        return f"<Step of {self.stages.name} in the bucket {self.bucket}>"


class Stages(abc.ABC):
    """The two stages of one op. A runtime says what a step holds, and how a layer runs."""

    def __init__(self, op: Any, stage: Stage) -> None:
        self.name, self._op, self._stage = op.name, op, stage
        self._axes = tuple(op.buckets)
        self._layer_axes = stage.layer_axes(op.signature, self._axes)
        self._schedule_signature = stage.schedule_signature(op.signature, self._axes)
        self._layer_signature = stage.layer_signature(op.signature, self._axes)

    def schedule(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Step | None) -> Step:
        """See `LoadedOp.schedule`."""
        if _is_compiling():
            return self._compile_schedule(args, kwargs, out)
        with naming_errors(self.name):
            named = binding.name_arguments(self._schedule_signature, args, kwargs)
            for name in (name for name in self._stage.arrays if name in named and not hasattr(named[name], "dtype")):
                raise ArgumentError(f"{name}: expected an array, found a {type(named[name]).__name__}")
            values = binding.bind(self._schedule_signature, named)
            sizes = {axis: values[axis] for axis in self._axes}
            if out is not None:
                self._check_refill(out, sizes)
        bucket = out.bucket if out and out.bucket else self._op.choose_bucket(sizes)
        step = out or Step(self, (), {}, bucket)
        self._fill(step, named, values, bucket)
        step.sizes = {axis: sizes[axis] for axis in self._layer_axes}
        if "jax" in sys.modules:
            _register_pytree()
        return step

    @abc.abstractmethod
    def run_layer(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one layer of `step` on the caller's arguments."""

    def compile_layer(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Add a layer to the graph that `torch.compile` is tracing, and return what `run_layer` would."""
        signature = self._layer_signature
        named = _name_plainly(signature, (*step.arrays, *args), kwargs)
        made = self._trace_layer(named, step.sizes)
        made = list(made) if isinstance(made, tuple) else [made]
        results = [named[each.name] if each.name in named else made.pop(0) for each in signature.results]
        return results[0] if len(results) == 1 else tuple(results)

    @abc.abstractmethod
    def _fill(self, step: Step, named: dict[str, Any], values: dict[str, Any], bucket: Mapping[str, int]) -> None:
        """Give `step` its arrays for the arguments `named`, whose sizes are `values`. It may have earlier ones."""

    @abc.abstractmethod
    def _trace_schedule(self, named: dict[str, Any]) -> tuple[Any, ...]:
        """Return a step's arrays, under `torch.compile`."""

    @abc.abstractmethod
    def _trace_layer(self, named: dict[str, Any], sizes: dict[str, int]) -> Any:
        """Call the custom op of a layer."""

    def _compile_schedule(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Step | None) -> Step:
        """The sizes may be symbolic, so the step is made to hold just those, and one graph serves every bucket."""
        if out is not None:
            raise ArgumentError(f"{self.name}: refill a step outside `torch.compile`, or schedule it without `out`")
        named = _name_plainly(self._schedule_signature, args, kwargs)
        sizes = binding.named_sizes(self._schedule_signature.arrays, named) | named
        return Step(self, self._trace_schedule(named), {axis: sizes[axis] for axis in self._layer_axes}, None)

    def _check_refill(self, out: Step, sizes: dict[str, int]) -> None:
        if not isinstance(out, Step) or out.stages is not self or out.bucket is None:
            raise ArgumentError(f"out: expected a step that this op scheduled outside a compiled function, found {out}")
        for axis, size in sizes.items():
            if size > (most := out.captured.get(axis, out.bucket[axis])):
                holder = "a CUDA graph has captured its layers with" if axis in out.captured else "its bucket holds"
                raise ArgumentError(f"{axis} = {size} does not fit `out`: {holder} {most}; schedule a new step")

    def _name_layer(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        signature = self._layer_signature
        return binding.name_arguments(signature, (*step.arrays, *args), kwargs, signature.outputs)


class HeldStages(Stages):
    """A step only holds the scheduled arrays, and each layer calls the whole op, which checks and counts it."""

    def __init__(self, op: Any, stage: Stage, place: Callable[..., Any]) -> None:
        """`place(array, given, shape, padded_shape)` returns a copy of a NumPy or JAX array for the op to take."""
        super().__init__(op, stage)
        self._place = place

    def run_layer(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with naming_errors(self.name):
            named = self._name_layer(step, args, kwargs)
            given = [array for array in self._stage.per_layer(self._op.signature) if array.name in named]
            found = binding.named_sizes([array for array in given if hasattr(named[array.name], "shape")], named)
            for axis, size in step.sizes.items():
                if found.get(axis, size) != size:
                    raise ArgumentError(f"the step was scheduled for {axis} = {size}, found arrays with {found[axis]}")
        return self._op.flat(**named)

    def _fill(self, step: Step, named: dict[str, Any], values: dict[str, Any], bucket: Mapping[str, int]) -> None:
        held = []
        # An axis that a layer's arrays also have must keep its size.
        padded = values | {axis: bound for axis, bound in bucket.items() if axis not in self._layer_axes}
        for array in self._schedule_signature.arrays:
            given, shapes = named[array.name], (binding.shape_of(array, values), binding.shape_of(array, padded))
            held.append(given.clone() if hasattr(given, "clone") else self._place(array, given, *shapes))
        step.arrays = tuple(held)

    def _trace_schedule(self, named: dict[str, Any]) -> tuple[Any, ...]:
        return tuple([named[name].clone() for name in self._stage.arrays])

    def _trace_layer(self, named: dict[str, Any], sizes: dict[str, int]) -> Any:
        return self._op.as_torch_op()(**named)


def _is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def _name_plainly(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Name the arguments in a way that `torch.compile` can trace. The custom op checks them."""
    names = [each.name for each in signature.arrays] + [each.name for each in signature.scalars]
    return {**dict(zip(names, args, strict=False)), **kwargs}


@functools.cache
def _register_pytree() -> None:
    import jax

    def flatten(step: Step) -> tuple[Any, Any]:
        return step.arrays, (step.stages, tuple(step.sizes.items()), step.bucket and tuple(step.bucket.items()))

    def unflatten(static: Any, arrays: Any) -> Step:
        stages, sizes, bucket = static
        return Step(stages, tuple(arrays), dict(sizes), bucket and dict(bucket))

    jax.tree_util.register_pytree_node(Step, flatten, unflatten)
