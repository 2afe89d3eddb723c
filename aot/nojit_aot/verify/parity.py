"""Hold an artifact to the JIT run of its source, bit for bit, and both to the op's reference."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nojit import CorruptBundleError, LoadedOp, binding
from nojit.format.dtypes import ITEMSIZES
from nojit.format.index import Variant
from nojit.format.signature import Signature
from nojit_aot.backends import Results, Runner, as_tuple, backend_of
from nojit_aot.errors import BuildError
from nojit_aot.spec import OpSpec

MAX_EXAMPLE_BYTES = 256 << 20


def edge_sizes(spec: OpSpec, variant: Variant, rng: np.random.Generator) -> Iterator[dict[str, int]]:
    """A bucket's largest sizes, its smallest, and a random point between."""
    least = {axis: served[0] for axis, served in spec.served(variant.bucket).items()}
    between = {axis: int(rng.integers(least[axis], bound + 1)) for axis, bound in variant.bucket.items()}
    for point in (variant.bucket, least, between):
        for sizes in _affordable(spec.signature, point, least):
            yield sizes | variant.static


def example_bytes(spec: OpSpec, variant: Variant) -> int:
    """About the most that one array of an example takes. Static sizes cannot shrink."""
    return max(MAX_EXAMPLE_BYTES, _largest_bytes(spec.signature, dict.fromkeys(variant.bucket, 1) | variant.static))


def _affordable(signature: Signature, point: dict[str, int], least: dict[str, int]) -> Iterator[dict[str, int]]:
    """A CUDA bucket may hold more than any memory. Then each axis keeps its size in turn, while the others shrink."""
    if _largest_bytes(signature, point) <= MAX_EXAMPLE_BYTES:
        yield point
        return
    for kept in point:
        sizes = dict(point)
        for axis in sorted(point, key=kept.__eq__):
            while sizes[axis] > least[axis] and _largest_bytes(signature, sizes) > MAX_EXAMPLE_BYTES:
                sizes[axis] = max(sizes[axis] // 2, least[axis])
        yield sizes


def _largest_bytes(signature: Signature, sizes: Mapping[str, int]) -> int:
    """Of the arrays whose shapes these sizes decide, with integer scalars at their largest."""
    values = dict(sizes)
    values |= {each.name: int(binding.scalar_bounds(each, values)[1]) for each in signature.scalars}
    largest = 0
    for array in (*signature.inputs, *signature.outputs):
        with contextlib.suppress(CorruptBundleError):  # a size such as num_pages, which no bucket bounds
            largest = max(largest, math.prod(binding.shape_of(array, values)) * ITEMSIZES[array.dtype])
    return largest


def run_reference(spec: OpSpec, arguments: Mapping[str, Any]) -> Results:
    signature, values = spec.signature, binding.bind(spec.signature, arguments)
    arrays = {array.name: arguments.get(array.name) for array in signature.arrays}
    scalars = {scalar.name: values[scalar.name] for scalar in signature.scalars}
    if spec.op.reference is None:
        raise BuildError(f"{spec.kernel} has no `reference` to hold its results to; give its Op one")
    return as_tuple(spec.op.reference(spec.params, **arrays, **scalars))


def inaccuracies(spec: OpSpec, found: Results, expected: Results) -> list[str]:
    problems = (
        (result.name, spec.op.compare(spec.params, result.name, ours, theirs))
        for result, ours, theirs in zip(spec.signature.results, found, expected, strict=True)
    )
    return [f"{name} against the reference: {problem}" for name, problem in problems if problem]


def disagreements(spec: OpSpec, artifact: Runner, jit: Runner, arguments: Mapping[str, Any]) -> list[str]:
    found = artifact(arguments)
    differing = [
        f"{result.name} is not the JIT's, bit for bit"
        for result, ours, theirs in zip(spec.signature.results, found, jit(arguments), strict=True)
        if ours.shape != theirs.shape or ours.tobytes() != theirs.tobytes()
    ]
    return differing + (inaccuracies(spec, found, run_reference(spec, arguments)) if spec.op.reference else [])


def artifact_runner(spec: OpSpec, op: LoadedOp) -> Runner:
    return backend_of(spec.target.platform).runner(op.flat)


def jit_runner(spec: OpSpec, variant: Variant) -> Runner:
    return backend_of(spec.target.platform).jit_runner(spec, variant)
