"""Compile candidates in the background, with the workers and the cache of a build."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from nojit import Error
from nojit.blobs import Blob
from nojit.index import Variant
from nojit.plan import Kernel, Plan
from nojit.schema import decode
from nojit_aot.cache.store import Store
from nojit_aot.cache.toolchain import Toolchain
from nojit_aot.jobs import Jobs
from nojit_aot.runner import Runner
from nojit_aot.spec import OpSpec
from nojit_aot.tuning.file import Knobs, Stamp
from nojit_aot.tuning.survey import Survey
from nojit_aot.workers.job import Job, Product
from nojit_aot.workers.local import LocalWorkers


class Program(NamedTuple):
    """What a build would ship for one bucket."""

    plan: Plan
    cubins: dict[Blob, bytes]
    fingerprint: dict[str, str]
    stamp: Stamp


class Programs:
    """Work starts in the order in which it is asked for, and no job runs twice."""

    def __init__(self, jobs: int, cache: str | os.PathLike[str] | None) -> None:
        toolchain = Toolchain(os.environ)
        self._make, self._workers = Jobs(toolchain, lower_only=False), LocalWorkers(jobs, toolchain.environment)
        self._runner = Runner(self._workers, Store(cache), toolchain, lambda label, done, known: None)
        # A candidate may only be waiting for another's kernel, so more are under way than there are workers.
        self._candidates, self._jobs = ThreadPoolExecutor(2 * jobs), ThreadPoolExecutor(jobs)
        self._products: dict[str, Future[Product]] = {}
        self._lock = threading.Lock()

    def survey(self, spec: OpSpec, bucket: dict[str, int], knobs: Knobs) -> Future[Survey]:
        job = self._make.survey(spec, Variant(bucket, tuning=knobs))
        return self._candidates.submit(lambda: decode(Survey, self._once(job).result().facts))

    def compile(self, spec: OpSpec, bucket: dict[str, int], knobs: Knobs) -> Future[Program | str]:
        """The program, or why there is none."""
        return self._candidates.submit(self._compile, spec, Variant(bucket, tuning=knobs))

    def close(self) -> None:
        for pool in (self._candidates, self._jobs):
            pool.shutdown(wait=False, cancel_futures=True)
        self._workers.close()

    def _compile(self, spec: OpSpec, variant: Variant) -> Program | str:
        try:
            fingerprint = self._once(self._make.fingerprint(spec.target))
            survey = decode(Survey, self._once(self._make.survey(spec, variant)).result().facts)
            if survey.draft is None:
                return str(survey.fault)
            compiling = [self._once(job) for job in self._make.cubins(spec, variant, survey.draft)]
            products = [future.result() for future in compiling]
        except Error as error:
            return str(error).partition("): ")[2] or str(error)  # the label may be of another bucket with this kernel
        kernels = [decode(Kernel, product.facts) for product in products]
        plan = survey.draft.finish({at.key: kernel for at, kernel in zip(survey.draft.launches, kernels, strict=True)})
        cubins = {kernel.cubin: product.content for kernel, product in zip(kernels, products, strict=True)}
        return Program(plan, cubins, fingerprint.result().facts, survey.stamp(spec))

    def _once(self, job: Job) -> Future[Product]:
        with self._lock:
            if job.key not in self._products:
                self._products[job.key] = self._jobs.submit(self._run, job)
            return self._products[job.key]

    def _run(self, job: Job) -> Product:
        self._runner.all([job])
        return self._runner[job]
