"""The calling convention of an op's JAX function: it takes the arrays and then the scalars, and returns a tuple."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from nojit.format.dtypes import ITEMSIZES
from nojit.format.signature import Array, Scalar, Signature


def parameters(signature: Signature) -> tuple[Array | Scalar, ...]:
    return (*signature.inputs, *signature.xla_scalars)


def donated(signature: Signature) -> tuple[int, ...]:
    """Return the positions of the arrays that are updated in place."""
    results = {result.name for result in signature.results}
    return tuple(at for at, array in enumerate(signature.inputs) if array.name in results)


def needs_x64(signature: Signature) -> bool:
    """Tell whether the op needs JAX's 64-bit mode, without which such arrays are silently truncated."""
    return any(ITEMSIZES[array.dtype] == 8 for array in (*signature.inputs, *signature.results))


def precision(signature: Signature) -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = jax.enable_x64(needs_x64(signature))
    return context


def partitions(signature: Signature, items: Sequence[Array | Scalar]) -> tuple[PartitionSpec, ...]:
    return tuple(PartitionSpec(*[axes or None for axes in signature.mesh_axes_of(item)]) for item in items)


def arrange(signature: Signature, devices: Sequence[Any]) -> list[Any]:
    """Order `devices` as the op's mesh has them. On a TPU that follows the chips' links, as in `jax.make_mesh`."""
    if signature.mesh is None or devices[0].platform != "tpu":
        return list(devices)
    from jax.experimental.mesh_utils import create_device_mesh

    by_id = sorted(devices, key=lambda device: device.id)
    return list(create_device_mesh(list(signature.mesh.values()), by_id, allow_split_physical_axes=True).flat)


def shardings(signature: Signature, items: Sequence[Array | Scalar], devices: Sequence[Any]) -> tuple[Sharding, ...]:
    """Return the sharding of each of `items`, on `devices` that `arrange` has ordered."""
    if len(devices) == 1:
        return (make_single_device_sharding(devices[0]),) * len(items)
    mesh = Mesh(np.reshape(devices, list(signature.axes.values())), tuple(signature.axes))
    return tuple(NamedSharding(mesh, partition) for partition in partitions(signature, items))


def jit_on(function: Callable[..., Any], signature: Signature, devices: Sequence[Any]) -> Any:
    return jax.jit(
        function,
        in_shardings=shardings(signature, parameters(signature), devices),
        out_shardings=shardings(signature, signature.results, devices),
        donate_argnums=donated(signature),
        keep_unused=True,  # an array that is only written must still be donated
    )


def compile_export(export: bytes, signature: Signature, devices: Sequence[Any]) -> jax.stages.Compiled:
    """Compile a serialized `jax.export` module for `devices`, which may be compile-only."""
    with precision(signature):
        module = jax.export.deserialize(bytearray(export))

        def call(*arguments: Any) -> Any:
            return module.call(*arguments)

        # An executable records its function's name and source path. Profiles need the name; the path must not ship.
        call.__name__, call.__code__ = module.fun_name, call.__code__.replace(co_filename=__name__)
        arguments = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in module.in_avals]
        lowered = jit_on(call, signature, devices).lower(*arguments)
        if module.platforms == ("cpu",):
            _drop_names(lowered.compiler_ir())
        compiled: jax.stages.Compiled = lowered.compile()
    return compiled


def _drop_names(module: Any) -> None:
    """Strip the instructions' scope names. They are a quarter of a CPU executable, and make it slower to load."""
    from jax.extend.mlir.passmanager import PassManager  # slow to import, and only a compile needs it

    PassManager.parse("builtin.module(strip-debuginfo)", module.context).run(module.operation)
