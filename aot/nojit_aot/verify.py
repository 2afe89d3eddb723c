"""`nojit verify`: every hash, and then every bucket that this machine can run."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

import nojit
from nojit.blobs import read_blob
from nojit.index import Index, Variant
from nojit.runtime import platform_of
from nojit_aot import parity
from nojit_aot.spec import OpSpec

# The memory that checking a bucket takes, in sizes of its largest array: the reference works in float64.
_COPIES = 12


class Finding(NamedTuple):
    status: Literal["ok", "FAILED", "not run"]
    subject: str
    detail: str = ""


def verify(folder: Path, required: Sequence[str] = (), seed: int = 0, jobs: int = 1) -> Iterator[Finding]:
    """With `required`, only those targets are run, and it is a failure if one cannot be."""
    index = Index(folder)
    blobs = {blob for entry in index.values() for blob in entry.blobs()}
    for blob in blobs:
        read_blob(folder, blob)
    yield Finding("ok", f"the hashes of {len(blobs)} files", index.digest)
    for target in required or index:
        try:
            bundle = nojit.load(folder, target=target, digest=index.digest, check=True)
            yield from _run_target(index, bundle, seed, jobs)
        except nojit.IncompatibleBundleError as error:
            yield Finding("FAILED" if required else "not run", target, str(error).rpartition(f"{target}: ")[2])
        except ModuleNotFoundError as error:
            yield Finding("FAILED" if required else "not run", target, f"{error}; install the `build` extra")


class _Bucket(NamedTuple):
    spec: OpSpec
    variant: Variant
    artifact: parity.Runner
    jit: parity.Runner


def _run_target(index: Index, bundle: nojit.Bundle, seed: int, jobs: int) -> Iterator[Finding]:
    if platform_of(bundle.target) == "cuda":
        parity.require_torch_with_cuda()
    # An accelerator takes one call at a time: its memory is small, and Triton's JIT would compile a kernel twice.
    turn = contextlib.nullcontext() if bundle.target == "cpu" else threading.Lock()
    buckets = []
    for name, entry in index[bundle.target].ops.items():
        spec = OpSpec.from_entry(name, bundle.target, entry)
        artifact = _in_turn(parity.artifact_runner(spec, bundle[name]), turn)
        buckets += [
            _Bucket(spec, each, artifact, _in_turn(parity.jit_runner(spec, each), turn)) for each in entry.variants
        ]
    # Most of the time goes on examples and references, in NumPy, which lets other threads run.
    with ThreadPoolExecutor(min(jobs, _room_for(buckets))) as threads:
        yield from threads.map(functools.partial(_run_bucket, seed=seed), buckets)


def _in_turn(runner: parity.Runner, turn: contextlib.AbstractContextManager[Any]) -> parity.Runner:
    def run(arguments: Mapping[str, Any]) -> parity.Results:
        with turn:
            return runner(arguments)

    return run


def _room_for(buckets: Sequence[_Bucket]) -> int:
    """How many can be checked at once in half of this machine's memory."""
    largest = max((parity.example_bytes(bucket.spec, bucket.variant) for bucket in buckets), default=1)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(memory // 2 // (_COPIES * largest), 1)


def _run_bucket(bucket: _Bucket, seed: int) -> Finding:
    (spec, variant, artifact, jit), rng = bucket, np.random.default_rng(seed)
    problems = [
        f"at {sizes}, {problem}"
        for sizes in parity.edge_sizes(spec, variant, rng)
        for problem in parity.disagreements(spec, artifact, jit, spec.op.arguments(spec.params, sizes, rng))
    ]
    detail = "; ".join(problems) or ("" if spec.op.reference else "against the JIT alone: it has no reference")
    return Finding("FAILED" if problems else "ok", spec.label(variant), detail)
