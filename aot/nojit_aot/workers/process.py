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

_MOST_OUTPUT_BYTES = 4000
# With a fixed hash seed, code that iterates over a set traces the same in every process.
_OVERRIDES = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "TRITON_INTERPRET": "0"}


class Process:
    """`multiprocessing` will not do: it runs the caller's main module again, and cannot start under a Dask nanny."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._backend, self._op_packages = "", tuple[str, ...]()
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._connection, their_connection = Pipe()
        # Nothing is ever sent over this pipe. The worker exits when it closes, however this process ends.
        their_lifeline, self._lifeline = Pipe(duplex=False)
        with their_connection, their_lifeline:
            descriptors = [their_connection.fileno(), their_lifeline.fileno()]
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.serve", *map(str, descriptors)],
                env={**environment, **_OVERRIDES, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                process_group=0,  # so that a compiler's own subprocesses are killed with it
            )

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def suits(self, job: Job) -> bool:
        """Tell whether the process has loaded the job's compiler, and no other op's code."""
        same_op = self._op_packages == job.op_packages or not (self._op_packages and job.op_packages)
        return same_op and self._backend == job.backend

    def run(self, job: Job, timeout: float | None = None) -> Outcome:
        """Run the job. A crash gives a `WorkerError`, as does passing `timeout` seconds, which kills the process."""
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
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - _MOST_OUTPUT_BYTES, 0))
        output = self._output.read().decode(errors="replace").strip()
        self._output.truncate(0)
        return Outcome(result, output)

    def kill(self) -> None:
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()

    def close(self) -> None:
        self.kill()
        for file in (self._connection, self._lifeline, self._output):
            file.close()
