"""From checked manifests to a published bundle."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from nojit.blobs import describe
from nojit.index import OpEntry, TargetEntry, Variant
from nojit.plan import Kernel, Plan
from nojit.schema import decode, encode
from nojit_aot.cache.store import Store
from nojit_aot.cache.toolchain import Toolchain
from nojit_aot.cuda.plan import Draft
from nojit_aot.errors import needing_extra
from nojit_aot.jobs import Jobs
from nojit_aot.publish import check_folder, publish
from nojit_aot.runner import Progress, Runner
from nojit_aot.spec import OpSpec
from nojit_aot.tuning.stale import recorded_variants, with_fresh
from nojit_aot.tuning.survey import Survey
from nojit_aot.workers.job import Job, Product, Workers
from nojit_aot.workers.local import LocalWorkers


class Built(NamedTuple):
    digest: str
    # Buckets.
    traced: int
    # Distinct cubins and executables.
    compiled: int
    reused: int


def build(
    specs: Sequence[OpSpec],
    out: Path,
    *,
    jobs: int = 1,
    lower_only: bool = False,
    progress: Progress = lambda label, done, known: None,
    cache: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
) -> Built:
    """`cache` is a folder or an fsspec URL. `scheduler` is the address of a Dask cluster, to use instead of `jobs`."""
    check_folder(out)
    toolchain = Toolchain(os.environ)
    make = Jobs(toolchain, lower_only)
    fingerprints = {spec.target: make.fingerprint(spec.target) for spec in specs}
    with contextlib.closing(_workers(jobs, scheduler, toolchain)) as workers:
        run = Runner(workers, Store(cache), toolchain, progress)
        # Everything that can be refused is refused before anything compiles.
        specs = _tuned(specs, make, run, beside=fingerprints.values())
        traces = [_traces(make, spec) for spec in specs]
        traced, _ = run.all(job for of_spec in traces for job in of_spec)
        buckets = [
            [_Bucket.of(make, spec, variant, run[job]) for variant, job in zip(spec.variants(), of_spec, strict=True)]
            for spec, of_spec in zip(specs, traces, strict=True)
        ]
        compiled, reused = run.all(job for of_spec in buckets for bucket in of_spec for job in bucket.compiles)

    targets = {
        str(target): TargetEntry(run[job].facts | toolchain.settings(target.platform), {})
        for target, job in fingerprints.items()
    }
    for spec, of_spec in zip(specs, buckets, strict=True):
        targets[str(spec.target)].ops[spec.name] = _assemble(spec, of_spec, run)
    return Built(publish(out, targets, run.contents), traced, compiled, reused)


def _traces(make: Jobs, spec: OpSpec) -> list[Job]:
    return [make.trace(spec, variant) for variant in spec.variants()]


def _tuned(specs: Sequence[OpSpec], make: Jobs, run: Runner, beside: Iterable[Job]) -> list[OpSpec]:
    """Specs with no tunings are traced meanwhile, so that two workers need not both load the code of one op."""
    first = (
        [make.survey(spec, variant) for variant in recorded_variants(spec).values()] or _traces(make, spec)
        for spec in specs
    )
    run.all(itertools.chain(beside, *first))
    return [with_fresh(spec, _surveys(spec, make, run)) for spec in specs]


def _surveys(spec: OpSpec, make: Jobs, run: Runner) -> dict[str, Survey]:
    """A survey that came to a draft has done the work of that variant's trace."""
    surveys = {}
    for name, variant in recorded_variants(spec).items():
        job = make.survey(spec, variant)
        surveys[name] = decode(Survey, run[job].facts)
        if draft := surveys[name].draft:
            run.derive(make.trace(spec, variant), Product(encode(draft)), source=job)
    return surveys


def _workers(count: int, scheduler: str | None, toolchain: Toolchain) -> Workers:
    if scheduler is None:
        return LocalWorkers(count, toolchain.environment)
    with needing_extra("dask"):
        from nojit_aot.workers.cluster import ClusterWorkers
    return ClusterWorkers(scheduler)


class _Bucket(NamedTuple):
    variant: Variant
    # A draft on CUDA, and an exported module on XLA.
    traced: Draft | bytes
    compiles: list[Job]

    @classmethod
    def of(cls, make: Jobs, spec: OpSpec, variant: Variant, traced: Product) -> "_Bucket":
        if spec.target.platform != "cuda":
            return cls(variant, traced.content, make.executables(spec, variant, traced.content))
        draft = decode(Draft, traced.facts)
        return cls(variant, draft, make.cubins(spec, variant, draft))


def _assemble(spec: OpSpec, buckets: list[_Bucket], products: Runner) -> OpEntry:
    plans: dict[Plan, int] = {}
    variants: list[Variant] = []
    for variant, traced, compiles in buckets:
        if isinstance(traced, Draft):
            kernels = (decode(Kernel, products[job].facts) for job in compiles)
            plan = traced.finish(dict(zip((launch.key for launch in traced.launches), kernels, strict=True)))
            variants.append(dataclasses.replace(variant, plan=plans.setdefault(plan, len(plans))))
        else:
            executable = describe(products[compiles[0]].content) if compiles else None
            variants.append(dataclasses.replace(variant, export=describe(traced), executable=executable))
    return OpEntry(
        spec.kernel, spec.keys, spec.signature, spec.buckets, spec.origins, tuple(variants), spec.static, tuple(plans)
    )
