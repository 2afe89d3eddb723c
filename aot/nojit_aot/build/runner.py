"""Get the product of each job from the cache, or else have a worker make it."""

import json
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from nojit import Error
from nojit.format.blobs import Blob, describe
from nojit_aot.backends import Product
from nojit_aot.build.cache import Store
from nojit_aot.build.jobs import BuildJob
from nojit_aot.workers.job import Workers

# Called when a job ends, with its label, the jobs done and the jobs known so far. Cache hits are not reported.
Progress = Callable[[str, int, int], None]

_log = logging.getLogger(__name__)


def no_progress(label: str, done: int, known: int) -> None:
    pass


class Runner:
    """Holds the product of every job of a build. No job runs twice."""

    def __init__(self, local: Workers, cluster: Workers | None, store: Store, progress: Progress = no_progress) -> None:
        self._local, self._cluster, self._store = local, cluster, store
        self._progress, self._done, self._known = progress, 0, 0
        self._results: dict[str, Product | Error] = {}
        self._ran: set[str] = set()
        self.contents: dict[Blob, bytes] = {}

    def __getitem__(self, job: BuildJob) -> Product:
        """Return the product of a job that has run, or raise its error."""
        if isinstance(result := self._results[job.key], Error):
            raise result
        return result

    def run(self, jobs: Iterable[BuildJob], keep_going: bool = False) -> tuple[int, int]:
        """Run `jobs`. Return how many distinct ones the workers ran, now or earlier, and how many the cache had.

        The first failure is raised, unless `keep_going`. Then it is raised only when its product is asked for.
        """
        distinct: dict[str, BuildJob] = {}
        for job in jobs:
            distinct.setdefault(job.key, job)
        cacheable = [job for job in distinct.values() if job.cacheable and job.key not in self._results]
        with ThreadPoolExecutor(8) as threads:  # they hide a remote cache's latency
            for job, entry in zip(cacheable, threads.map(self._store.get, [job.key for job in cacheable]), strict=True):
                if entry is not None:
                    facts, _, content = entry.partition(b"\n")
                    self._add_product(job, Product(json.loads(facts), content))
        missing = [job for job in distinct.values() if job.key not in self._results]
        self._known += len(missing)
        # A job that cannot be cached may read this machine's files, so it never goes to a cluster.
        self._run_on([job for job in missing if not (job.cacheable and self._cluster)], self._local, keep_going)
        if self._cluster:
            self._run_on([job for job in missing if job.cacheable], self._cluster, keep_going)
        for job in () if keep_going else distinct.values():
            if not job.optional:
                self[job]  # raises if it failed, now or earlier
        return len(distinct.keys() & self._ran), len(distinct.keys() - self._ran)

    def _run_on(self, jobs: list[BuildJob], workers: Workers, keep_going: bool) -> None:
        failures = []
        for job, (result, output) in workers.run(jobs, keep_going or any(job.optional for job in jobs)) if jobs else ():
            if isinstance(result, Error):
                self._results[job.key] = error = type(result)(f"{result}\n{output}".strip())
                failures += [] if job.optional else [error]
                continue
            if output and not job.optional:
                _log.warning("%s:\n%s", job.label, output)
            if job.cacheable:
                self._store.put(job.key, json.dumps(result.facts).encode() + b"\n" + result.content)
            self._add_product(job, result)
            self._ran.add(job.key)
            self._done += 1
            self._progress(job.label, self._done, self._known)
        if failures and not keep_going:
            raise failures[0]

    def _add_product(self, job: BuildJob, product: Product) -> None:
        content = self.contents.setdefault(describe(product.content), product.content)
        self._results[job.key] = Product(product.facts, content)
