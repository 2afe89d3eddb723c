"""The build's check for padding leaks. It runs an op's smallest bucket on the CPU, whatever the target."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from nojit.format.index import Variant
from nojit_aot.authoring.targets import Target
from nojit_aot.backends.xla.devices import devices_for
from nojit_aot.backends.xla.jit import Jit
from nojit_aot.backends.xla.leaks import LeakCheck
from nojit_aot.backends.xla.shards import MAX_CPU_SHARDS
from nojit_aot.backends.xla.trace import argument_types
from nojit_aot.errors import BuildError
from nojit_aot.spec import OpSpec

# A call is cheap if it stays within both.
MAX_BYTES, MAX_FLOPS = 256 << 20, 2e10
# Static sizes are never padded, so they are halved until the arguments are this small, or the sizes are.
_SMALL_BYTES, _SMALL_SIZE = 4 << 20, 16
# Examples are small. That makes them quick, and gives them the most padding.
_MAX_EXAMPLE_STEP = 6
_CPU = Target("cpu")


def check_padding(spec: OpSpec) -> str | None:
    """Raise `BuildError` if padding changes the op's results. If that cannot be checked here, return a note."""
    bucket = {axis: _smallest_padded(spec, axis) for axis in spec.buckets}
    if all(len(sizes) == 1 for sizes in spec.served(bucket).values()):
        return None
    for attempt, variant in _attempts(spec, Variant(bucket, {key: sizes[0] for key, sizes in spec.static.items()})):
        try:
            leak = _find_leak(attempt, variant)
        except Exception as error:  # a check that cannot run proves nothing against the op
            reason = str(error) if isinstance(error, BuildError) else repr(error)
        else:
            if leak:
                raise BuildError(leak)
            return None
    return f"the build could not check that padding leaves its results unchanged, so `nojit verify` must: {reason}"


def _smallest_padded(spec: OpSpec, axis: str) -> int:
    """Return the smallest bound that serves more than one size. Of 1, 2 and 4, that is 4."""
    bounds = spec.buckets[axis]
    return next((bound for bound in bounds if len(spec.served({axis: bound})[axis]) > 1), bounds[0])


def _attempts(spec: OpSpec, variant: Variant) -> Iterator[tuple[OpSpec, Variant]]:
    """Yield ways to run the bucket, until one works: with smaller static sizes first, and last as a `cpu` op."""
    small = variant
    while _argument_bytes(spec, small) > _SMALL_BYTES and max(small.static.values(), default=0) > _SMALL_SIZE:
        key = max(small.static, key=small.static.__getitem__)
        small = Variant(variant.bucket, small.static | {key: small.static[key] // 2})
    for each in [variant] if small == variant else [small, variant]:
        for target in dict.fromkeys([spec.target, _CPU]):
            yield dataclasses.replace(spec, target=target), each


def _find_leak(spec: OpSpec, variant: Variant) -> str | None:
    _require_cheap(_argument_bytes(spec, variant), 0)
    if spec.shards > MAX_CPU_SHARDS:
        raise BuildError(f"it has {spec.shards} devices, and the limit is {MAX_CPU_SHARDS}")
    jit = Jit(spec, variant, devices_for(_CPU, spec.signature), quick=True)
    if jit.failure:
        raise BuildError(f"it does not run on the CPU ({jit.failure})")
    memory = jit.compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    _require_cheap((held + memory.temp_size_in_bytes) * spec.shards, jit.compiled.cost_analysis().get("flops", 0))
    check, served = LeakCheck(jit, np.random.default_rng(0)), spec.served(variant.bucket).items()
    least = {axis: sizes[0] for axis, sizes in served}
    middle = {axis: sizes[min((len(sizes) - 1) // 2, _MAX_EXAMPLE_STEP)] for axis, sizes in served}
    return check.find(middle | variant.static) or check.find(least | variant.static)


def _argument_bytes(spec: OpSpec, variant: Variant) -> int:
    return sum(math.prod(kind.shape) * kind.dtype.itemsize for kind in argument_types(spec, variant))


def _require_cheap(size: int, flops: float) -> None:
    if size > MAX_BYTES:
        raise BuildError(f"its smallest bucket takes {size >> 20} MiB, and the limit is {MAX_BYTES >> 20}")
    if flops > MAX_FLOPS:
        raise BuildError(f"its smallest bucket takes {flops:.1e} operations, and the limit is {MAX_FLOPS:.0e}")
