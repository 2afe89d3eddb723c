"""Answer each job from the cache, or else have a worker run it."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from nojit import Error
from nojit.blobs import Blob, describe
from nojit_aot.cache.products import Products
from nojit_aot.cache.store import Store
from nojit_aot.cache.toolchain import Toolchain, differences
from nojit_aot.errors import BuildError
from nojit_aot.workers.job import Job, Outcome, Product, Workers

# Called with a job's label when it ends, the jobs done, and the jobs known so far. The cache's hits are not jobs.
Progress = Callable[[str, int, int], None]

_log = logging.getLogger(__name__)


class Runner:
    """Holds the product of every job, from the cache or else from a worker."""

    def __init__(self, workers: Workers, store: Store, toolchain: Toolchain, progress: Progress) -> None:
        self._workers, self._cache, self._toolchain = workers, Products(store, toolchain), toolchain
        self._progress, self._done, self._known = progress, 0, 0
        self._products: dict[str, Product] = {}
        self._ran: set[str] = set()
        self.contents: dict[Blob, bytes] = {}

    def __getitem__(self, job: Job) -> Product:
        return self._products[job.key]

    def all(self, jobs: Iterable[Job]) -> tuple[int, int]:
        """Returns how many distinct jobs ran, now or before, and how many the cache answered."""
        distinct: dict[str, Job] = {}
        for job in jobs:
            distinct.setdefault(job.key, job)
        pending = [job for job in distinct.values() if job.key not in self._products]
        with ThreadPoolExecutor(8) as threads:  # they hide a remote cache's latency
            for job, product in zip(pending, threads.map(self._cache.get, pending), strict=True):
                if product is not None:
                    self._keep(job, product)
        if missing := [job for job in pending if job.key not in self._products]:
            self._run(missing)
        return len(distinct.keys() & self._ran), len(distinct.keys() - self._ran)

    def derive(self, job: Job, product: Product, source: Job) -> None:
        """Take `job` as done by `source`: it counts as run if that ran."""
        self._keep(job, product)
        if source.key in self._ran:
            self._ran.add(job.key)

    def _run(self, jobs: list[Job]) -> None:
        self._known += len(jobs)
        failures = []
        for job, outcome in self._workers.run(jobs):
            if isinstance(product := outcome.result, Error):
                failures.append(type(product)(f"{product}\n{outcome.output}".strip()))
                continue
            self._check_inputs(job, outcome)
            if outcome.output:
                _log.warning("%s:\n%s", job.label, outcome.output)
            self._cache.put(job, outcome.inputs, product)
            self._keep(job, product)
            self._ran.add(job.key)
            self._done += 1
            self._progress(job.label, self._done, self._known)
        if failures:
            raise failures[0]

    def _check_inputs(self, job: Job, outcome: Outcome) -> None:
        ours = {name: self._toolchain.measure(name) for name in outcome.inputs}
        if found := differences(ours, outcome.inputs):
            raise BuildError(f"{job.label}: {outcome.worker} has other code, or it changed during the build: {found}")

    def _keep(self, job: Job, product: Product) -> None:
        content = self.contents.setdefault(describe(product.content), product.content)
        self._products[job.key] = Product(product.facts, content)
