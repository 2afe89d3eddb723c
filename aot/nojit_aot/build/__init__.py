"""`nojit build`: compile checked manifests, and publish the bundle."""

import contextlib
import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nojit.format.index import TargetEntry
from nojit_aot.backends import backend_of
from nojit_aot.build.advice import advice
from nojit_aot.build.autotune import with_usable_configs
from nojit_aot.build.builder import Builder
from nojit_aot.build.publish import check_folder, publish
from nojit_aot.build.recorded import recording_builds
from nojit_aot.build.runner import Progress, no_progress
from nojit_aot.build.tunings import tuned_buckets
from nojit_aot.build.versions import built_with
from nojit_aot.spec import OpSpec
from nojit_aot.spec.recording import Recording

_log = logging.getLogger(__name__)


class Built(NamedTuple):
    """The summary of a finished build."""

    digest: str
    # Each target's fingerprint.
    targets: dict[str, dict[str, str]]
    # How many buckets were traced.
    traced: int
    # How many distinct cubins and executables were compiled, and how many came from the cache.
    compiled: int
    reused: int
    # What may make an op slow, for the user to read.
    advice: list[str]


def build(
    specs: Sequence[OpSpec | Recording],
    out: Path,
    *,
    jobs: int = 1,
    lower_only: bool = False,
    progress: Progress = no_progress,
    cache: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
) -> Built:
    """Build `specs`, as `read_manifests` returns them, into a bundle in the folder `out`.

    Args:
        jobs: how many worker processes to run on this machine.
        lower_only: for TPU targets, stop at the exported modules.
        progress: called as each job ends.
        cache: a folder or an fsspec URL in which to keep finished work.
        scheduler: the address of a Dask cluster to run the jobs on.
    """
    check_folder(out)
    ops = [spec for spec in specs if isinstance(spec, OpSpec)]
    with contextlib.closing(Builder(jobs, cache, lower_only, scheduler, progress)) as builder:
        # Run the cheap checks first, so that a mistake is reported before anything compiles.
        recordings = recording_builds((spec for spec in specs if isinstance(spec, Recording)), builder)
        used = dict.fromkeys([*(spec.target for spec in ops), *(recording.target for recording in recordings)])
        builder.runner.run([*map(builder.jobs.fingerprint, used), *(recording.check for recording in recordings)])
        by_spec = tuned_buckets(ops, builder)
        buckets = [bucket for of_spec in by_spec for bucket in of_spec]
        traced, _ = builder.runner.run(bucket.trace for bucket in buckets)
        _check_padding(ops, builder)
        buckets = with_usable_configs(buckets, builder)
        parts = [builder.parts(bucket) for bucket in buckets]
        all_parts = [part for of_bucket in parts for part in of_bucket]
        builder.runner.run(part.trace for part in all_parts)
        variants = [job for recording in recordings for job in recording.compiles()]
        compiled, reused = builder.runner.run(builder.compiles(buckets + all_parts) + variants)
        recorded = {recording.target: recording.entry() for recording in recordings}
        targets = {
            str(target): TargetEntry(builder.fingerprint(target), {}, recorded.get(target), built_with(target, ops))
            for target in used
        }
    remaining, entries = zip(buckets, parts, strict=True), []
    for spec, count in zip(ops, map(len, by_spec), strict=True):
        of_spec, parts_of_spec = zip(*itertools.islice(remaining, count), strict=True)
        targets[str(spec.target)].ops[spec.name] = entry = builder.entry(spec, of_spec, parts_of_spec)
        entries.append((entry, of_spec))
    fingerprints = {name: targets[name].fingerprint for name in sorted(targets)}
    digest = publish(out, targets, builder.runner.contents)
    return Built(digest, fingerprints, traced, compiled, reused, advice(entries, builder))


def _check_padding(specs: Sequence[OpSpec], builder: Builder) -> None:
    """Fail if padding changes an op's results. Warn about a check that cannot run here."""
    padded = [spec for spec in specs if backend_of(spec.target.platform).pads]
    builder.runner.run(jobs := [builder.jobs.check_padding(spec) for spec in padded])
    for spec, job in zip(padded, jobs, strict=True):
        if note := builder.runner[job].facts:
            _log.warning("%s for %s: %s", spec.name, spec.target, note)
