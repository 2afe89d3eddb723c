"""Check that an op can be split over as many devices as its manifest asks."""

import dataclasses
from typing import Any

from nojit.format.expr import show
from nojit.format.signature import Array
from nojit.xla.chips import CHIPS
from nojit_aot.authoring.op import Op
from nojit_aot.spec import OpSpec

MAX_CPU_SHARDS = 64


def check_shards(spec: OpSpec) -> None:
    """Raise `ValueError`, with the reason, if the op cannot be split over `spec.shards` devices."""
    target = spec.target
    if target.platform == "tpu" and not target.topology:
        raise ValueError(f"{target} is one device; name a slice, such as {target}:2x2, and set this key for it alone")
    devices = CHIPS[target.chip].device_count(target.topology) if target.topology else MAX_CPU_SHARDS
    if spec.shards > devices:
        raise ValueError(f"expected at most the {devices} devices of {target}, found {spec.shards}")
    if spec.op.shard is None and all(array.split is None for array in spec.signature.inputs):
        raise ValueError(f"{spec.kernel} cannot be split over devices; remove this key")
    check_split(spec.op, spec.params, spec.shards)


def check_split(op: Op[Any], params: Any, shards: int) -> None:
    """Raise `ValueError` unless every array of `op` divides evenly into `shards` parts."""
    whole = op.signature(params)
    arrays = (*whole.inputs, *whole.results)
    if op.shard is None:
        parts = [_divided(array, shards) for array in arrays]
    else:
        part = op.signature(op.shard(params, shards))
        parts = [*part.inputs, *part.results]
    for array, shard in zip(arrays, parts, strict=True):
        if _joined(shard, shards) != array:
            raise ValueError(
                f"{array.name} [{_shape(array)}] is not {shards} shards of [{_shape(shard)}]; use fewer shards"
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
