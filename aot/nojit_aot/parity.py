"""Hold an artifact to the JIT run of its source, bit for bit, and both to the op's reference."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nojit import CorruptBundleError, IncompatibleBundleError, LoadedOp, binding
from nojit.dtypes import ITEMSIZES
from nojit.index import Variant
from nojit.signature import Signature
from nojit_aot.errors import BuildError
from nojit_aot.spec import OpSpec

MAX_EXAMPLE_BYTES = 256 << 20
# For a process that runs references while others have the cores: its threads would spin as they wait for one.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

Results = tuple[NDArray[Any], ...]
# From NumPy arguments by name, which it leaves unchanged, to NumPy results.
Runner = Callable[[Mapping[str, Any]], Results]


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
    return tuple(_each(spec.op.reference(spec.params, **arrays, **scalars)))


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


def require_torch_with_cuda() -> None:
    """Triton's JIT runs on torch tensors, whichever framework the server uses."""
    import torch

    if not torch.cuda.is_available():
        raise IncompatibleBundleError(f"the JIT needs a build of torch that sees the GPU, found {torch.__version__}")


def artifact_runner(spec: OpSpec, op: LoadedOp) -> Runner:
    return functools.partial(_run, spec, lambda arguments: op.flat(**arguments))


def jit_runner(spec: OpSpec, variant: Variant) -> Runner:
    if spec.target.platform == "cuda":
        from nojit_aot.cuda.jit import bind_jit, current_gpu

        gpu = current_gpu(spec, variant.bucket)
        return functools.partial(_run, spec, lambda arguments: bind_jit(spec, gpu, arguments)())
    from nojit_aot.xla.jit import jit_variant

    jitted = jit_variant(spec, variant)
    return functools.partial(_run, spec, lambda arguments: jitted(**arguments))


def _run(spec: OpSpec, call: Callable[[dict[str, Any]], Any], arguments: Mapping[str, Any]) -> Results:
    if spec.target.platform != "cuda":
        return tuple(map(np.asarray, _each(call(dict(arguments)))))
    from nojit_aot.cuda.tensors import to_numpy, to_torch

    return tuple(map(to_numpy, _each(call({name: to_torch(value, "cuda") for name, value in arguments.items()}))))


def _each(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else (results,)
