"""Trace and compile buckets, and assemble them into an index's entries. `nojit build` and `nojit tune` share this."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nojit import Error
from nojit.format.index import OpEntry, Variant
from nojit.format.plan import Plan
from nojit_aot.authoring.targets import Target
from nojit_aot.backends import backend_of
from nojit_aot.build.cache import Store
from nojit_aot.build.jobs import BuildJob, Jobs
from nojit_aot.build.runner import Progress, Runner, no_progress
from nojit_aot.build.toolchain import Toolchain
from nojit_aot.errors import needing_extra
from nojit_aot.spec import OpSpec
from nojit_aot.workers.pool import Pool


class Bucket(NamedTuple):
    """One variant of an op, and the job that traces it."""

    spec: OpSpec
    variant: Variant
    trace: BuildJob


class Builder:
    """The workers, the cache and the products of one build. See `nojit_aot.build.build` for the arguments."""

    def __init__(
        self,
        jobs: int,
        cache: str | os.PathLike[str] | None,
        lower_only: bool = False,
        scheduler: str | None = None,
        progress: Progress = no_progress,
    ) -> None:
        self.toolchain = Toolchain(os.environ)
        self.jobs = Jobs(self.toolchain, lower_only)
        self._pool, self._cluster = Pool(jobs, self.toolchain.environment), None
        if scheduler is not None:
            with needing_extra("dask"):
                from nojit_aot.workers.cluster import ClusterWorkers
            self._cluster = ClusterWorkers(scheduler)
        self.runner = Runner(self._pool, self._cluster, Store(cache), progress)
        # The compile jobs of each finished trace, by its key.
        self._compiles: dict[str, list[BuildJob]] = {}

    def close(self) -> None:
        """Stop the workers."""
        self._pool.close()
        if self._cluster:
            self._cluster.close()

    def bucket(self, spec: OpSpec, variant: Variant, step: str = "trace") -> Bucket:
        """Pair `variant` of `spec` with the job that traces it. `step` is as for `Jobs.trace`."""
        return Bucket(spec, variant, self.jobs.trace(spec, variant, step))

    def fingerprint(self, target: Target) -> dict[str, str]:
        """Return the fingerprint that a bundle records for `target`."""
        self.runner.run([job := self.jobs.fingerprint(target)])
        return dict(self.runner[job].facts) | self.toolchain.settings(target.platform)

    def compiles(self, buckets: Iterable[Bucket]) -> list[BuildJob]:
        """Return the compile jobs of buckets whose traces have run. A bucket whose trace failed has none."""
        jobs: list[BuildJob] = []
        for spec, variant, trace in buckets:
            with contextlib.suppress(Error):
                if trace.key not in self._compiles:
                    self._compiles[trace.key] = self.jobs.compiles(spec, variant, self.runner[trace])
                jobs += self._compiles[trace.key]
        return jobs

    def parts(self, bucket: Bucket) -> list[Bucket]:
        """Return the buckets of `schedule` and of a layer that go with `bucket`, if its op has them."""
        return [self.bucket(part, bucket.variant) for part in bucket.spec.parts()]

    def entry(
        self, spec: OpSpec, buckets: Sequence[Bucket], parts: Sequence[Sequence[Bucket]] | None = None
    ) -> OpEntry:
        """Assemble the index entry of `spec` from its compiled `buckets`, or raise the error of one that failed.

        `parts` has each bucket's. Without them, the entry has no stage.
        """
        plans: dict[Plan, int] = {}

        def link(bucket: Bucket) -> Variant:
            traced, compiled = self.runner[bucket.trace], [self.runner[job] for job in self.compiles([bucket])]
            plan, export, executable = backend_of(spec.target.platform).link(traced, compiled)
            position = None if plan is None else plans.setdefault(plan, len(plans))
            return dataclasses.replace(bucket.variant, plan=position, export=export, executable=executable)

        variants = [link(bucket) for bucket in buckets]
        for at, of_bucket in enumerate(parts or ()):
            positions = tuple(plan for part in of_bucket for plan in link(part).all_plans)
            variants[at] = dataclasses.replace(variants[at], stage_plans=positions)
        sizes, stage = (spec.buckets, spec.origins, tuple(variants), spec.static), spec.stage if parts else None
        return OpEntry(spec.kernel, spec.keys, spec.signature, *sizes, tuple(plans), spec.open_ended, stage)
