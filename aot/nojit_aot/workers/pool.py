"""Run jobs in worker processes on this machine."""

import os
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from nojit import Error
from nojit_aot.errors import WorkerError
from nojit_aot.workers.job import J, Job, Outcome
from nojit_aot.workers.process import Process


def cores() -> int:
    """Return how many cores this process may use. A container may have fewer than its machine."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    """Worker processes that start on demand. A few idle ones are kept, because loading a compiler takes seconds."""

    def __init__(self, size: int, environment: Mapping[str, str]) -> None:
        # The most jobs that `run` runs at once. It may be lowered later.
        self.size = size
        self._threads, self._environment = ThreadPoolExecutor(size), environment
        self._lock, self._closed = threading.Lock(), False
        self._idle: list[Process] = []
        self._busy: set[Process] = set()

    def run(self, jobs: Sequence[J], keep_going: bool = False) -> Iterator[tuple[J, Outcome]]:
        """Run `jobs`; see `Workers.run`."""
        waiting: defaultdict[tuple[str, ...], deque[J]] = defaultdict(deque)
        for job in jobs:
            waiting[job.op_packages].append(job)
        running: dict[Future[Outcome], J] = {}
        while waiting or running:
            while waiting and len(running) < self.size:
                # Importing an op takes a second or two, so two workers share one only when no other op is waiting.
                packages = min(waiting, key=Counter(job.op_packages for job in running.values()).__getitem__)
                job = waiting[packages].popleft()
                running[self._threads.submit(self.run_one, job)] = job
                if not waiting[packages]:
                    del waiting[packages]
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                if isinstance((outcome := future.result()).result, Error) and not keep_going:
                    waiting.clear()
                yield running.pop(future), outcome

    def run_one(self, job: Job) -> Outcome:
        """Run `job` and wait for it. Any thread may call this."""
        # A crash may come from an earlier job or from a brief lack of memory, so a new process gets a second try.
        for fresh in (False, True):
            process = self._take(job, fresh)
            outcome = process.run(job)
            with self._lock:
                self._busy.remove(process)
                if process.is_alive and not self._closed:
                    self._idle.append(process)
                    break
            process.close()
        return outcome

    def close(self) -> None:
        """Kill all the processes, busy ones too."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()
            for process in self._busy:
                process.kill()
        self._threads.shutdown()

    def _take(self, job: Job, fresh: bool) -> Process:
        with self._lock:
            if self._closed:
                raise WorkerError(f"{job.label}: the command has ended")
            if not fresh and (process := next((idle for idle in reversed(self._idle) if idle.can_run(job)), None)):
                self._idle.remove(process)
            else:
                if len(self._idle) > len(self._busy) + 1:
                    self._idle.pop(0).close()
                process = Process(self._environment)
            self._busy.add(process)
            return process
