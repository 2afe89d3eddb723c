"""Check an artifact against the JIT run of its source, bit for bit, and against the op's reference."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nojit import LoadedOp, binding
from nojit.format.dtypes import ITEMSIZES
from nojit.format.index import Variant
from nojit.format.signature import Signature
from nojit.format.stage import capacity_name
from nojit_aot.authoring.defaults import with_free_sizes
from nojit_aot.backends import Results, Runner, backend_of
from nojit_aot.spec import OpSpec

MAX_EXAMPLE_BYTES = 256 << 20


def edge_sizes(spec: OpSpec, variant: Variant, rng: np.random.Generator) -> Iterator[dict[str, int]]:
    """Yield a bucket's largest sizes, its smallest, a random point between, and a point past each open end."""
    served = spec.served(variant.bucket)
    least = {axis: sizes[0] for axis, sizes in served.items()}
    between = {axis: sizes[rng.integers(len(sizes))] for axis, sizes in served.items()}
    past = [least | {axis: 2 * variant.bucket[axis] + served[axis].step} for axis in spec.open_axes(variant.bucket)]
    for point in (variant.bucket, least, between, *past):
        for sizes in _affordable(spec.signature, point, least):
            yield sizes | variant.static


def example_bytes(spec: OpSpec, variant: Variant) -> int:
    """Estimate the size of the largest array of an example. Static sizes cannot shrink."""
    return max(MAX_EXAMPLE_BYTES, _largest_bytes(spec.signature, dict.fromkeys(variant.bucket, 1) | variant.static))


def _affordable(signature: Signature, point: dict[str, int], least: dict[str, int]) -> Iterator[dict[str, int]]:
    """Yield `point` if its arrays fit in memory. Otherwise keep each axis at its size in turn, and shrink the rest."""
    if _largest_bytes(signature, point) <= MAX_EXAMPLE_BYTES:
        yield point
        return
    for kept in point:
        sizes = dict(point)
        for axis in sorted(point, key=kept.__eq__):
            while sizes[axis] > least[axis] and _largest_bytes(signature, sizes) > MAX_EXAMPLE_BYTES:
                half = sizes[axis] // 2
                sizes[axis] = max(half - half % signature.multiple_of(axis), least[axis])
        yield sizes


def _largest_bytes(signature: Signature, sizes: Mapping[str, int]) -> int:
    """Return the size of the largest array. An integer scalar that is not in `sizes` counts at its upper bound."""
    values = with_free_sizes(signature, sizes)
    for scalar in signature.scalars:
        values.setdefault(scalar.name, int(binding.scalar_bounds(scalar, values)[1]))
    arrays = (*signature.inputs, *signature.outputs)
    return max((math.prod(binding.shape_of(array, values)) * ITEMSIZES[array.dtype] for array in arrays), default=0)


def run_reference(spec: OpSpec, arguments: Mapping[str, Any]) -> Results:
    return spec.op.run_reference(spec.params, arguments)


def inaccuracies(spec: OpSpec, found: Results, expected: Results) -> list[str]:
    return spec.op.inaccuracies(spec.params, found, expected)


def disagreements(
    spec: OpSpec,
    artifact: Runner,
    jit: Runner,
    arguments: Mapping[str, Any],
    hardware_error: float = 0.0,
    expected: Results | None = None,
) -> list[str]:
    """Describe how `artifact` differs from `jit` and from the reference, on these `arguments`.

    Against the reference, each row of a float32 result may also be off by `hardware_error`, relative to its norm.
    `expected` are the reference's results, if the caller has them.
    """
    found = artifact(arguments)
    differing = [
        f"{result.name} is not the JIT's, bit for bit"
        for result, ours, theirs in zip(spec.signature.results, found, jit(arguments), strict=True)
        if ours.shape != theirs.shape or ours.tobytes() != theirs.tobytes()
    ]
    if not spec.op.reference:
        return differing
    expected = expected or run_reference(spec, arguments)
    if hardware_error:
        found = tuple(
            _without_error(ours, theirs, hardware_error) if _may_round(spec, result.name, ours, theirs) else ours
            for result, ours, theirs in zip(spec.signature.results, found, expected, strict=True)
        )
    return differing + inaccuracies(spec, found, expected)


def _may_round(spec: OpSpec, name: str, found: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Tell whether the result `name` is float32, and the op does not want it bit for bit, as it does a cache."""
    if found.dtype != np.float32 or found.shape != np.shape(expected):
        return False
    nudged = np.asarray(np.asarray(expected, np.float32) * np.float32(1 - 2.0**-23))
    return spec.op.compare(spec.params, name, nudged, expected) is None


def _without_error(found: NDArray[Any], expected: NDArray[Any], relative: float) -> NDArray[Any]:
    """Move each row of `found` towards that of `expected`, by at most `relative` times the latter's norm."""
    finite, row = np.isfinite(found) & np.isfinite(expected), tuple(range(found.ndim))[-1:]
    wanted = np.where(finite, expected, 0).astype(np.float64)
    error = np.where(finite, found, 0) - wanted
    size, distance = (np.sqrt(np.square(values).sum(row, keepdims=True)) for values in (wanted, error))
    excused = np.minimum(relative * size, distance) / np.where(distance > 0, distance, 1)
    return np.asarray(found - error * excused, np.float32)


def artifact_runner(spec: OpSpec, op: LoadedOp) -> Runner:
    return backend_of(spec.target.platform).runner(op.flat)


def jit_runner(spec: OpSpec, variant: Variant) -> Runner:
    return backend_of(spec.target.platform).jit_runner(spec, variant)


def step_runner(spec: OpSpec, op: LoadedOp) -> Runner:
    """Return a runner that schedules a step of the loaded `op`, and then calls one layer."""

    def call(**arguments: Any) -> Any:
        scheduled, per_layer = split_arguments(spec, arguments)
        return op.schedule(**scheduled)(**per_layer)

    return backend_of(spec.target.platform).runner(call)


def step_jit_runner(
    spec: OpSpec, variant: Variant, runner_of: Callable[[OpSpec, Variant], Runner] = jit_runner
) -> Runner:
    """Return a runner that does what `step_runner`'s does, with a `runner_of` each of the op's parts."""
    if not (parts := spec.parts()):
        return runner_of(spec, variant)
    schedule, layer = (runner_of(part, variant) for part in parts)

    def run(arguments: Mapping[str, Any]) -> Results:
        scheduled, per_layer = split_arguments(spec, arguments)
        state = schedule(scheduled | {capacity_name(axis): bound for axis, bound in variant.bucket.items()})
        return layer(dict(zip((array.name for array in parts[0].signature.results), state, strict=True)) | per_layer)

    return run


def split_arguments(spec: OpSpec, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments of `schedule` and of a layer, given those of a single call."""
    assert spec.stage
    signature, values = (
        spec.stage.schedule_signature(spec.signature, spec.buckets),
        binding.bind(spec.signature, arguments),
    )
    scheduled = {name: arguments[name] for name in spec.stage.arrays}
    sizes = {scalar.name: values[scalar.name] for scalar in signature.scalars if scalar.default is None}
    return scheduled | sizes, {name: value for name, value in arguments.items() if name not in scheduled}
