"""Run jobs on a Dask cluster. Each Dask worker hands them to worker processes, as a local build does."""

import contextlib
import logging
import os
import queue
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import dask.config
import dask.utils
import distributed

from nojit import Error
from nojit_aot.errors import BuildError
from nojit_aot.redaction import describe_error, redact_library_logs, redact_url
from nojit_aot.workers.job import J, Job, Outcome
from nojit_aot.workers.pool import Pool

# How long a build that has lost all its Dask workers waits for a new one. A cloud takes minutes to start a machine.
NEW_WORKER_SECONDS = 300.0
_POLL_SECONDS = 1

_log = logging.getLogger(__name__)

# On a Dask worker: each build's pool. No pool serves two builds, since the code may change between them.
_pools: dict[str, Pool] = {}


class ClusterWorkers:
    """The workers of the Dask scheduler at an address. It connects when there is a job to run."""

    def __init__(self, address: str) -> None:
        redact_library_logs(address)
        self._address, self._name = address, f"the Dask cluster at {redact_url(address)}"
        self._timeout = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        self._build = secrets.token_hex(8)
        self._client: Any = None

    def run(self, jobs: Sequence[J], keep_going: bool = False) -> Iterator[tuple[J, Outcome]]:
        """Run `jobs`; see `Workers.run`."""
        try:
            self._connect()
            yield from self._run(jobs, keep_going)
        except Error:
            raise
        except Exception as error:  # a worker may raise anything
            raise BuildError(f"{self._name}: {describe_error(error, self._address)}") from None

    def close(self) -> None:
        """Stop this build's processes on the cluster, which may be gone by now, and disconnect."""
        if self._client is not None:
            with contextlib.suppress(Exception):
                self._client.run(_close_pool, self._build, on_error="ignore", callback_timeout=self._timeout)
            with contextlib.suppress(Exception):
                self._client.close()

    def _connect(self) -> None:
        if self._client is None:
            self._client = distributed.Client(self._address, set_as_default=False)
            self._client.wait_for_workers(1, timeout=self._timeout)

    def _run(self, jobs: Sequence[J], keep_going: bool) -> Iterator[tuple[J, Outcome]]:
        """Keep two jobs submitted for each thread of the cluster. Dask itself reruns the jobs of a worker that dies."""
        waiting, finished = list(reversed(jobs)), queue.SimpleQueue[Any]()
        running: dict[Any, J] = {}
        while waiting or running:
            room = 2 * self._wait_for_threads()
            while waiting and len(running) < room:
                job = waiting.pop()
                future = self._client.submit(_run, self._build, job, key=f"nojit-{secrets.token_hex(8)}")
                running[future] = job
                future.add_done_callback(finished.put)
            try:
                future = finished.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            # The last worker may die between finishing a job and handing over its result.
            outcome = future.result(timeout=NEW_WORKER_SECONDS)
            if isinstance(outcome.result, Error) and not keep_going:
                waiting.clear()
            yield running.pop(future), outcome

    def _wait_for_threads(self) -> int:
        """Return how many jobs the cluster can run at once. If it has no workers, wait for one."""
        while not (threads := sum(self._client.nthreads(callback_timeout=self._timeout).values())):
            _log.warning("%s has lost all its workers; waiting %g s for a new one", self._name, NEW_WORKER_SECONDS)
            self._client.wait_for_workers(1, timeout=NEW_WORKER_SECONDS)
        return int(threads)


def _run(build: str, job: Job) -> Outcome:
    """Run `job` on a Dask worker. Dask cancels the task if its build is killed, but does not interrupt it."""
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(_pools.setdefault(build, Pool(1, os.environ)).run_one, job)
        while not wait([running], _POLL_SECONDS).done:
            if task.state == "cancelled":
                _close_pool(build)
    result, output = running.result()
    if isinstance(result, Error):
        result = type(result)(f"on the Dask worker {worker.address}: {result}")
    return Outcome(result, output)


def _close_pool(build: str) -> None:
    if pool := _pools.pop(build, None):
        pool.close()
