"""Check that an op can be divided among devices as its manifest asks."""

import dataclasses
import math
from typing import Any

from nojit.format.expr import evaluate, show
from nojit.format.schema import suggest
from nojit.format.signature import Array, Signature
from nojit.xla.chips import named_slice
from nojit.xla.padding import bucket_values
from nojit_aot.authoring.op import Op
from nojit_aot.spec import OpSpec

MAX_CPU_SHARDS = 64


def check_shards(spec: OpSpec) -> None:
    """Raise `ValueError`, with the reason, if the op cannot run on `spec.shards` devices of its target."""
    target, must_span = spec.target, False
    if target.platform == "tpu" and not target.topology:
        raise ValueError(f"{target} is one device; name a slice, such as {target}:2x2, and set this key for it alone")
    if target.topology:
        _, _, hosts, devices = named_slice(target.chip, target.topology)
        must_span = hosts > 1 or spec.mesh is not None
    else:
        devices = MAX_CPU_SHARDS
    if spec.shards > devices:
        raise ValueError(f"expected at most the {devices} devices of {target}, found {spec.shards}")
    if must_span and spec.shards < devices:
        subject = "a mesh" if spec.mesh else "an op on a slice of several hosts"
        raise ValueError(f"{subject} must span all {devices} devices of {target}, found {spec.shards}")
    if spec.shards == 1:
        return
    signature = spec.signature
    if not (spec.mesh or must_span or spec.op.shard or any(array.split is not None for array in signature.inputs)):
        hint = "name its axes with `mesh`" if any(array.partition for array in signature.inputs) else "remove this key"
        raise ValueError(f"{spec.kernel} cannot be split over devices; {hint}")
    check_split(spec.op, spec.params, signature)
    if spec.mesh:
        _check_partitions(spec, signature)


def check_split(op: Op[Any], params: Any, whole: Signature) -> None:
    """Raise `ValueError` unless each array with a `split` divides evenly along the last axis of the mesh of `whole`."""
    arrays, shards = (*whole.inputs, *whole.results), whole.split_count
    if op.shard is None:
        parts = [_divided(array, shards) for array in arrays]
    else:
        part = op.signature(op.shard(params, shards))
        parts = [*part.inputs, *part.results]
    for array, shard in zip(arrays, parts, strict=True):
        if not (whole.mesh and array.partition is not None) and _joined(shard, shards) != array:
            raise ValueError(
                f"{array.name} [{_shape(array)}] is not {shards} shards of [{_shape(shard)}]; use fewer shards"
            )


def _check_partitions(spec: OpSpec, signature: Signature) -> None:
    """Raise `ValueError` unless each `partition` names axes of the mesh, and divides its array in every bucket."""
    mesh, buckets = signature.axes, [bucket_values(signature, variant) for variant in spec.variants()]
    for array in (*signature.inputs, *signature.results):
        dimensions = signature.mesh_axes_of(array)
        for axis in (used := [axis for axes in dimensions for axis in axes]):
            if axis not in mesh:
                raise ValueError(f"{array.name} is divided along {axis!r}, which is no axis; {suggest(axis, mesh)}")
            if used.count(axis) > 1:
                raise ValueError(f"{array.name} is divided along {axis!r} twice")
        for size, axes in zip(array.shape, dimensions, strict=False):
            parts = math.prod(mesh[axis] for axis in axes)
            for found in [size] if isinstance(size, int) or not axes else [evaluate(size, each) for each in buckets]:
                if axes and isinstance(found, int) and found % parts:
                    raise ValueError(
                        f"{array.name} [{_shape(array)}] is divided into {parts} parts along {' and '.join(axes)}, "
                        f"which does not divide {found}"
                    )


def _divided(array: Array, count: int) -> Array:
    shape = [
        size // count if at == array.split and isinstance(size, int) else size for at, size in enumerate(array.shape)
    ]
    return dataclasses.replace(array, shape=tuple(shape))


def _joined(shard: Array, count: int) -> Array:
    shape = [
        size * count if at == shard.split and isinstance(size, int) else size for at, size in enumerate(shard.shape)
    ]
    if shard.split is not None and not isinstance(shape[shard.split], int):
        raise ValueError(f"{shard.name} is split along {show(shape[shard.split])}; only a fixed size can be split")
    return dataclasses.replace(shard, shape=tuple(shape))


def _shape(array: Array) -> str:
    return ", ".join(map(show, array.shape))
