"""An op's JAX function on whole arrays, for a build or for another op to trace."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nojit import binding
from nojit.errors import ArgumentError
from nojit.format.signature import SHARDS_AXIS, Signature
from nojit.xla import convention
from nojit.xla.leaves import as_array, as_leaf
from nojit_aot.authoring.op import Op, backend_name, resolve_backend
from nojit_aot.authoring.targets import Target
from nojit_aot.backends.xla.shards import check_split
from nojit_aot.errors import BuildError


@dataclasses.dataclass(frozen=True)
class XlaTracing:
    """The `Xla` that a JAX function is given."""

    target: Target
    bucket: Mapping[str, int]
    shards: int = 1
    # The manifest's `mesh`.
    named_axes: dict[str, int] | None = None
    # The padding check runs every target's function on the CPU.
    on_cpu: bool = False

    @property
    def mesh(self) -> Mapping[str, int]:
        return (self.named_axes or {SHARDS_AXIS: self.shards}) if self.shards > 1 else {}

    @property
    def interpret(self) -> bool:
        return self.on_cpu or self.target.platform == "cpu"

    def inline(self, op: Op[Any], params: Any, /, **arguments: Any) -> Any:
        return inline(op, params, self, arguments)


def _on_devices(signature: Signature, xla: XlaTracing) -> Signature:
    return dataclasses.replace(signature, shards=xla.shards, mesh=xla.named_axes)


def whole_function(op: Op[Any], params: Any, xla: XlaTracing) -> Callable[..., tuple[Any, ...]]:
    """Return the op's function of positional arrays and scalars. Without `op.shard`, XLA divides the work."""
    signature, backend = _on_devices(op.signature(params), xla), resolve_backend(op.xla)
    parameters = convention.parameters(signature)
    disabled = {array.name: None for array in signature.arrays if array.disabled_by}

    def function(xla: XlaTracing, params: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        named = dict(zip((parameter.name for parameter in parameters), arguments, strict=True))
        results = backend(xla, params, **named, **disabled)
        if isinstance(results, tuple | list):
            return tuple(results)
        if len(signature.results) > 1 or not isinstance(results, jax.Array):
            raise BuildError(f"expected {backend_name(op.xla)} to return a tuple, found {type(results).__name__}")
        return (results,)

    if xla.shards == 1 or op.shard is None:
        return lambda *arguments: function(xla, params, arguments)
    one, part = dataclasses.replace(xla, shards=1, named_axes=None), op.shard(params, signature.split_count)
    inputs, outputs = (convention.partitions(signature, items) for items in (parameters, signature.results))
    return jax.shard_map(
        lambda *arguments: function(one, part, arguments), in_specs=inputs, out_specs=outputs, check_vma=False
    )


def inline(op: Op[Any], params: Any, xla: XlaTracing, arguments: Mapping[str, Any]) -> Any:
    """Trace `op` within the function that `xla` was given to. See `Xla.inline`."""
    signature = op.signature(params)
    if op.xla is None:
        raise BuildError("only an op with an `xla` back end can be inlined")
    if xla.shards > 1 and op.shard:
        check_split(op, params, _on_devices(signature, xla))
    # Scalars and unpadded sizes may be the outer function's own, which are traced.
    scalars = {scalar.name for scalar in signature.xla_scalars}
    traced = {name: value for name, value in arguments.items() if name in scalars and isinstance(value, jax.Array)}
    rest = dataclasses.replace(signature, scalars=tuple(each for each in signature.scalars if each.name not in traced))
    try:
        named = binding.name_arguments(rest, (), {name: arguments[name] for name in arguments.keys() - traced.keys()})
        named |= {array.name: as_array(array, named[array.name]) for array in signature.inputs}
        values = binding.bind(rest, named)
    except ArgumentError as error:
        raise ValueError(f"{backend_name(op.xla)}: {error}") from None  # so that the build quotes the calling line
    results = whole_function(op, params, dataclasses.replace(xla, bucket={axis: values[axis] for axis in op.axes}))(
        *(named[array.name].reshape(binding.shape_of(array, values)) for array in signature.inputs),
        *(jnp.asarray((values | traced)[scalar.name], scalar.dtype) for scalar in signature.xla_scalars),
    )
    results = tuple(map(as_leaf, signature.results, results))
    return results[0] if len(results) == 1 else results
