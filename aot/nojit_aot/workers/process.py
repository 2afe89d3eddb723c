"""One worker process, as the command that started it sees it."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing import Pipe

from nojit_aot.errors import WorkerError
from nojit_aot.workers.job import Job, Outcome

# For workers that run NumPy references side by side. Spare BLAS threads would spin while they wait for a core.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

_MAX_OUTPUT_BYTES = 4000
# Kills its own process group when its input closes, which happens however the command ends. A thread in the worker
# could not do this while a job holds the GIL.
_WATCHDOG = ["/bin/sh", "-c", "read line; kill -s KILL 0"]
# With a fixed hash seed, code that iterates over a set traces the same in every process.
_OVERRIDES = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "TRITON_INTERPRET": "0"}


class Process:
    """A worker. `multiprocessing` is not used: it runs the caller's main module again, and fails under a Dask nanny."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._backend, self._op_packages = "", tuple[str, ...]()
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._connection, their_connection = Pipe()
        self._watchdog = subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0)
        with their_connection:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.serve", str(their_connection.fileno())],
                env={**environment, **_OVERRIDES, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                pass_fds=[their_connection.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                process_group=self._watchdog.pid,  # a compiler's own subprocesses join it too
            )

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def can_run(self, job: Job) -> bool:
        """Tell whether the process has loaded the job's compiler, and no other op's code."""
        same_op = self._op_packages == job.op_packages or not (self._op_packages and job.op_packages)
        return same_op and self._backend == job.backend

    def run(self, job: Job, timeout: float | None = None) -> Outcome:
        """Run `job`, and kill the process after `timeout` seconds. A crash or a timeout gives a `WorkerError`."""
        self._backend, self._op_packages = job.backend, job.op_packages or self._op_packages
        try:
            self._connection.send(job)
            if self._connection.poll(timeout):
                result = self._connection.recv()
            else:
                self.kill()
                result = WorkerError(f"{job.label}: it did not end within {timeout:.3g} s")
        except (EOFError, OSError):
            status = self._child.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            result = WorkerError(f"{job.label}: the worker process crashed ({cause})")
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - _MAX_OUTPUT_BYTES, 0))
        output = self._output.read().decode(errors="replace").strip()
        self._output.truncate(0)
        return Outcome(result, output)

    def kill(self) -> None:
        """Kill the process and its subprocesses. Any thread may call this."""
        if self._watchdog.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.wait()
        self._child.kill()
        self._child.wait()

    def close(self) -> None:
        """Kill the process, and close its files."""
        with self._watchdog, self._connection, self._output:
            self.kill()
