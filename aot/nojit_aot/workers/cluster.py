"""Run jobs on a Dask cluster. Each Dask worker hands them to worker processes, as a local build does."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import dask.config
import distributed

from nojit import Error
from nojit_aot.errors import BuildError
from nojit_aot.workers.job import J, Job, Outcome
from nojit_aot.workers.pool import Pool

# On a Dask worker: each build's pool. No pool serves two builds, since the code may change between them.
_pools: dict[str, Pool] = {}


class ClusterWorkers:
    def __init__(self, address: str) -> None:
        self._address, self._build = address, secrets.token_hex(8)
        self._client: Any = None

    def run(self, jobs: Sequence[J], keep_going: bool = False) -> Iterator[tuple[J, Outcome]]:
        try:
            self._connect()
            yield from self._run(jobs, keep_going)
        except Error:
            raise
        except Exception as error:  # a worker may raise anything
            raise BuildError(f"the Dask cluster at {self._address}: {type(error).__name__}: {error}") from None

    def close(self) -> None:
        if self._client is not None:
            with contextlib.suppress(Exception):  # the cluster may be gone
                self._client.run(_close_pool, self._build, on_error="ignore")
            self._client.close()

    def _connect(self) -> None:
        if self._client is None:
            self._client = distributed.Client(self._address, set_as_default=False)
            self._client.wait_for_workers(1, timeout=dask.config.get("distributed.comm.timeouts.connect"))

    def _run(self, jobs: Sequence[J], keep_going: bool) -> Iterator[tuple[J, Outcome]]:
        """Keep two jobs submitted for each thread of the cluster. Dask itself reruns the jobs of a worker that dies."""
        waiting, futures = list(reversed(jobs)), distributed.as_completed(loop=self._client.loop)
        running: dict[Any, J] = {}
        while waiting or running:
            room = 2 * max(sum(self._client.nthreads().values()), 1)
            while waiting and len(running) < room:
                job = waiting.pop()
                future = self._client.submit(_run, self._build, job, key=f"nojit-{secrets.token_hex(8)}")
                running[future] = job
                futures.add(future)
            future = next(futures)
            if isinstance((outcome := future.result()).result, Error) and not keep_going:
                waiting.clear()
            yield running.pop(future), outcome


def _run(build: str, job: Job) -> Outcome:
    result, output = _pools.setdefault(build, Pool(1, os.environ)).run_one(job)
    if isinstance(result, Error):
        result = type(result)(f"on the Dask worker {distributed.get_worker().address}: {result}")
    return Outcome(result, output)


def _close_pool(build: str) -> None:
    if pool := _pools.pop(build, None):
        pool.close()
