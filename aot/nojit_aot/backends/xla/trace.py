"""An op's JAX function at one bucket, in the form that the loader calls."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

from nojit.binding import shape_of
from nojit.errors import CorruptBundleError
from nojit.format.index import Variant
from nojit.format.schema import suggest
from nojit.format.signature import Array, Scalar
from nojit.xla import convention
from nojit.xla.chips import CHIPS
from nojit.xla.padding import bucket_values
from nojit_aot.backends.xla.inline import XlaTracing, whole_function
from nojit_aot.backends.xla.pallas_private import interpreting_pallas
from nojit_aot.errors import BuildError
from nojit_aot.spec import OpSpec


def bucket_function(spec: OpSpec, variant: Variant, on_cpu: bool = False) -> Callable[..., tuple[Any, ...]]:
    """Return the op's function for `variant`. With `on_cpu`, its Pallas kernels are interpreted on any target."""
    xla = XlaTracing(spec.target, variant.bucket, spec.shards, spec.mesh, on_cpu)
    whole = whole_function(spec.op, spec.params, xla)

    def function(*arguments: Any) -> tuple[Any, ...]:
        with interpreting_pallas() if xla.interpret else contextlib.nullcontext():
            results = whole(*arguments)
        _check_results(spec, variant, results)
        return tuple(results)

    # The name that profiles show.
    function.__name__ = function.__qualname__ = spec.backend().__name__
    return function


def bucket_jaxpr(spec: OpSpec, variant: Variant) -> Any:
    with tracing_for(spec):
        return jax.make_jaxpr(bucket_function(spec, variant))(*argument_types(spec, variant)).jaxpr


def argument_types(spec: OpSpec, variant: Variant) -> list[jax.ShapeDtypeStruct]:
    """Return the shape, dtype and sharding of each argument of `bucket_function`."""
    signature = spec.signature
    parameters, sizes = convention.parameters(signature), variant.bucket | variant.static
    for name in set(signature.unpadded) - sizes.keys():
        raise BuildError(f"unpadded: there is no size {name!r}; {suggest(name, sizes)}")
    types = _types_of(parameters, spec, variant)
    if spec.shards == 1:
        return types
    mesh = _abstract_mesh(spec)
    placements = (NamedSharding(mesh, partition) for partition in convention.partitions(signature, parameters))
    return [kind.update(sharding=placement) for kind, placement in zip(types, placements, strict=True)]


@contextlib.contextmanager
def tracing_for(spec: OpSpec) -> Iterator[None]:
    """Fix the settings that would change a trace, and tell Pallas the chip, which need not be present."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(convention.precision(spec.signature))
        stack.enter_context(jax.default_matmul_precision(None))
        stack.enter_context(jax.sharding.use_abstract_mesh(_abstract_mesh(spec)))
        yield


def _abstract_mesh(spec: OpSpec) -> AbstractMesh:
    chip = CHIPS.get(spec.target.chip)
    device = AbstractDevice(chip.kinds[0], chip.cores_per_device, "tpu") if chip else None
    axes = spec.signature.axes if spec.shards > 1 else {}
    return AbstractMesh(tuple(axes.values()), tuple(axes), (AxisType.Auto,) * len(axes), abstract_device=device)


def _types_of(items: Sequence[Array | Scalar], spec: OpSpec, variant: Variant) -> list[jax.ShapeDtypeStruct]:
    signature, types = spec.signature, []
    for item in items:
        try:
            shape = shape_of(item, bucket_values(signature, variant)) if isinstance(item, Array) else ()
        except CorruptBundleError:
            raise BuildError(
                f"{item.name} has a size that is not static; on {spec.target} each named size must be among the op's "
                "`axes` or `static_sizes`"
            ) from None
        types.append(jax.ShapeDtypeStruct(shape, item.dtype))
    return types


def _check_results(spec: OpSpec, variant: Variant, results: Any) -> None:
    def describe(values: Any) -> str:
        return ", ".join(
            f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else f"a {type(value).__name__}"
            for value in values
        )

    expected = describe(_types_of(spec.signature.results, spec, variant))
    if (found := describe(results)) != expected:
        raise BuildError(f"expected {spec.backend_name} to return the signature's {expected}; found {found}")
