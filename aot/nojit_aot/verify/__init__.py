"""`nojit verify`: check every hash, and then every bucket that this machine can run."""

import contextlib
import dataclasses
import functools
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

import nojit
from nojit.binding import bind
from nojit.bundle import choose_target
from nojit.format.blobs import read_blob
from nojit.format.index import Index, Variant
from nojit.runtime import Options, platform_of
from nojit_aot.backends import backend_of
from nojit_aot.errors import WorkerError
from nojit_aot.spec import OpSpec
from nojit_aot.verify import parity
from nojit_aot.verify.memory import memory_limit
from nojit_aot.verify.recorded import cannot_check, check_kernels
from nojit_aot.workers.job import Job
from nojit_aot.workers.pool import Pool
from nojit_aot.workers.process import ONE_THREAD

# The host memory needed to check an example, as a multiple of its largest array. The reference works in float64.
HOST_COPIES = 12

# Each worker process loads the bundle once.
_load = functools.cache(nojit.load)


class Finding(NamedTuple):
    status: Literal["ok", "FAILED", "not run"]
    subject: str
    detail: str = ""


def verify(folder: Path, required: Sequence[str] = (), seed: int = 0, jobs: int = 1) -> Iterator[Finding]:
    """Check the bundle in `folder`, at most `jobs` buckets at a time, on random inputs made from `seed`.

    If `required` names targets, only those are run, and one that cannot run here is a failure.
    """
    index = Index(folder)
    blobs = {blob for entry in index.values() for blob in entry.blobs()}
    for blob in blobs:
        read_blob(folder, blob)
    yield Finding("ok", f"the hashes of {len(blobs)} files", index.digest)
    for wanted in required or index:
        # Triton's cache key misses some edits, so the user's cache could give the JIT a kernel from older source.
        with (
            tempfile.TemporaryDirectory() as triton_cache,
            contextlib.closing(Pool(jobs, os.environ | ONE_THREAD | {"TRITON_CACHE_DIR": triton_cache})) as pool,
        ):
            named = [target for target in index if wanted in (target, platform_of(target))]
            for target in named:
                yield from _check_recorded(pool, index, target, bool(required))
            if named and all(index[target].recorded and not index[target].ops for target in named):
                continue
            # Only workers open the device, since a TPU belongs to one process.
            found, _ = pool.run_one(Job(wanted, f"{__name__}:_open_target", (folder, index.digest, wanted)))
            if isinstance(found, nojit.IncompatibleBundleError):
                yield Finding("FAILED" if required else "not run", wanted, str(found).rpartition(f"{wanted}: ")[2])
            elif isinstance(found, nojit.Error):
                yield Finding("FAILED", wanted, str(found).removeprefix(f"{wanted}: "))
            else:
                target, on_device, example_bytes = found
                pool.size = max(min(jobs, on_device, memory_limit() // 2 // (HOST_COPIES * example_bytes)), 1)
                yield from _check_target(pool, folder, index, target, seed)


def _check_recorded(pool: Pool, index: Index, target: str, required: bool) -> Iterator[Finding]:
    if (recorded := index[target].recorded) is None:
        return
    if reason := cannot_check(pool, recorded):
        yield Finding("FAILED" if required else "not run", f"the recorded kernels of {target}", reason)
        return
    for name, count, problems in check_kernels(pool, index, recorded):
        detail = "; ".join(problems) or f"{count} variants have the JIT's machine code"
        yield Finding("FAILED" if problems else "ok", f"{name} for {target}", detail)


def _buckets(index: Index, target: str) -> list[tuple[OpSpec, Variant]]:
    """List the target's buckets. An op's largest takes longest, so it comes first."""
    specs = [(OpSpec.from_entry(name, target, op), op) for name, op in index[target].ops.items()]
    return [(spec, variant) for spec, op in specs for variant in op.variants[::-1]]


def _check_target(pool: Pool, folder: Path, index: Index, target: str, seed: int) -> Iterator[Finding]:
    """Check the buckets in parallel, and report them in order."""
    jobs = [
        Job(spec.label(variant), f"{__name__}:_check_bucket", (folder, index.digest, spec, variant, seed))
        for spec, variant in _buckets(index, target)
    ]
    unreported, findings = [job.label for job in reversed(jobs)], {}
    for job, (result, _) in pool.run(jobs, keep_going=True):
        if isinstance(result, nojit.Error):
            hint = "; if memory ran out, pass fewer --jobs" * isinstance(result, WorkerError)
            result = Finding("FAILED", job.label, str(result).removeprefix(f"{job.label}: ") + hint)
        findings[job.label] = result
        while unreported and unreported[-1] in findings:
            yield findings[unreported.pop()]


def _open_target(folder: Path, digest: str, wanted: str) -> tuple[str, int, int]:
    """In a worker: return the target, how many processes its device can hold, and the bytes of its largest example."""
    index = Index(folder, digest)
    target, _, _ = choose_target(index, wanted, Options())
    backend, buckets = backend_of(platform_of(target)), _buckets(index, target)
    try:
        backend.require_jit()
    except ModuleNotFoundError as error:
        raise nojit.IncompatibleBundleError(f"{error}; install the `build` extra") from None
    example_bytes = max((parity.example_bytes(*bucket) for bucket in buckets), default=1)
    return target, backend.most_processes(platform_of(target), example_bytes), example_bytes


def _check_bucket(folder: Path, digest: str, spec: OpSpec, variant: Variant, seed: int) -> Finding:
    """In a worker: check one bucket at its largest sizes, its smallest, and some between."""
    op = _load(folder, target=str(spec.target), digest=digest, check=True)[spec.name]
    artifact, rng = parity.artifact_runner(spec, op), np.random.default_rng(seed)
    # For each way to call the op: what to say of it, its runner, and what makes the JIT's.
    ways = [("", artifact, functools.cache(lambda *bucket: parity.jit_runner(spec, _at(variant, bucket))))]
    if variant.stage_plans:
        step_jit_at = functools.cache(lambda *bucket: parity.step_jit_runner(spec, _at(variant, bucket)))
        ways.append(("in a scheduled step, ", parity.step_runner(spec, op), step_jit_at))
    problems, points = [], list(parity.edge_sizes(spec, variant, rng))
    backend = backend_of(spec.target.platform)
    hardware_error = backend.hardware_error(spec, variant)
    for sizes in points:
        arguments = spec.op.arguments(spec.params, sizes, rng)
        # The call may land in another bucket, as when an axis is a scalar whose bounds exclude this size.
        values = bind(spec.signature, arguments)
        bucket = op.bucket(**{axis: values[axis] for axis in variant.bucket}).items()
        expected = parity.run_reference(spec, arguments) if spec.op.reference else None
        for way, runner, jit_at in ways:
            found = parity.disagreements(spec, runner, jit_at(*bucket), arguments, hardware_error, expected)
            problems += [f"at {sizes}, {way}{problem}" for problem in found]
    leaks = backend.padding_leaks(spec, variant, artifact, points, seed)
    problems += itertools.islice(leaks, 1)
    detail = "; ".join(problems) or ("" if spec.op.reference else "against the JIT alone: it has no reference")
    return Finding("FAILED" if problems else "ok", spec.label(variant), detail)


def _at(variant: Variant, bucket: Sequence[tuple[str, int]]) -> Variant:
    return dataclasses.replace(variant, bucket=dict(bucket))
