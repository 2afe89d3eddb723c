"""`nojit verify`: every hash, and then every bucket that this machine can run."""

import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

import nojit
from nojit.blobs import read_blob
from nojit.bundle import choose_target
from nojit.index import Index, Variant
from nojit.runtime import Options, platform_of
from nojit_aot import parity
from nojit_aot.spec import OpSpec
from nojit_aot.verify.pool import side_by_side

# Once in each process of the pool.
_load = functools.cache(nojit.load)
# Threads that share a device take turns on it, since its memory is small.
_turn = threading.Lock()


class Finding(NamedTuple):
    status: Literal["ok", "FAILED", "not run"]
    subject: str
    detail: str = ""


class _Bucket(NamedTuple):
    spec: OpSpec
    variant: Variant


def verify(folder: Path, required: Sequence[str] = (), seed: int = 0, jobs: int = 1) -> Iterator[Finding]:
    """With `required`, only those targets are run, and it is a failure if one cannot be."""
    index = Index(folder)
    blobs = {blob for entry in index.values() for blob in entry.blobs()}
    for blob in blobs:
        read_blob(folder, blob)
    yield Finding("ok", f"the hashes of {len(blobs)} files", index.digest)
    for wanted in required or index:
        try:
            yield from _run_target(folder, index, wanted, seed, jobs)
        except nojit.IncompatibleBundleError as error:
            yield Finding("FAILED" if required else "not run", wanted, str(error).rpartition(f"{wanted}: ")[2])
        except ModuleNotFoundError as error:
            yield Finding("FAILED" if required else "not run", wanted, f"{error}; install the `build` extra")


def _run_target(folder: Path, index: Index, wanted: str, seed: int, jobs: int) -> Iterator[Finding]:
    target, entry, _ = choose_target(index, wanted, Options())
    specs = {name: OpSpec.from_entry(name, target, op) for name, op in entry.ops.items()}
    # An op's largest bucket takes longest, so it starts first.
    buckets = [_Bucket(specs[name], variant) for name, op in entry.ops.items() for variant in op.variants[::-1]]
    largest = max((parity.example_bytes(*bucket) for bucket in buckets), default=1)
    run = functools.partial(_run_bucket, folder=folder, digest=index.digest, seed=seed)
    return side_by_side(run, buckets, platform_of(target), jobs, largest)


def _run_bucket(bucket: _Bucket, folder: Path, digest: str, seed: int) -> Finding:
    spec, label = bucket.spec, bucket.spec.label(bucket.variant)
    with _turn:
        op = _load(folder, target=str(spec.target), digest=digest, check=True)[spec.name]
    try:
        problems = list(_problems(bucket, op, np.random.default_rng(seed)))
    except (nojit.Error, ModuleNotFoundError):
        raise
    except Exception as error:  # a compiler's own exceptions often do not pickle
        raise RuntimeError(f"{label}: {type(error).__name__}: {error}") from error
    detail = "; ".join(problems) or ("" if spec.op.reference else "against the JIT alone: it has no reference")
    return Finding("FAILED" if problems else "ok", label, detail)


def _problems(bucket: _Bucket, op: nojit.LoadedOp, rng: np.random.Generator) -> Iterator[str]:
    spec, variant = bucket
    if spec.target.platform == "cuda":
        parity.require_torch_with_cuda()
    artifact, jit = _in_turn(parity.artifact_runner(spec, op)), _in_turn(parity.jit_runner(spec, variant))
    for sizes in parity.edge_sizes(spec, variant, rng):
        for problem in parity.disagreements(spec, artifact, jit, spec.op.arguments(spec.params, sizes, rng)):
            yield f"at {sizes}, {problem}"


def _in_turn(runner: parity.Runner) -> parity.Runner:
    def run(arguments: Mapping[str, Any]) -> parity.Results:
        with _turn:
            return runner(arguments)

    return run
