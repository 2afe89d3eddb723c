"""The main program of a worker process. Its argument is the descriptor of its connection; see `Process`."""

import contextlib
import os
import pkgutil
import signal
import sys
import sysconfig
import traceback
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from types import CodeType
from typing import Any

from nojit import Error
from nojit_aot.errors import BuildError, needing_extra
from nojit_aot.workers.job import Job

# An idle Dask worker is not told that a build was killed. If the build was only slow, it starts another process.
_IDLE_SECONDS = 600


def serve(connection: Connection) -> None:
    """Run jobs from `connection` and send back their results, until it closes or stays idle."""
    _ignore_cached_bytecode()
    with connection, contextlib.suppress(EOFError, ConnectionError):
        while connection.poll(_IDLE_SECONDS):
            connection.send(_run(connection.recv()))


def _ignore_cached_bytecode() -> None:
    """Import users' modules from source. Python trusts a .pyc file after a same-size edit within the same second."""
    from_cache, standard_library = SourceFileLoader.get_code, sysconfig.get_path("stdlib")

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        is_ours = name.partition(".")[0] in ("nojit", "nojit_aot")
        if is_ours or "site-packages" in loader.path or loader.path.startswith(standard_library):
            return from_cache(loader, name)
        return loader.source_to_code(loader.get_data(loader.path), loader.path)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]


def _run(job: Job) -> Any:
    try:
        with needing_extra("build"):
            function = pkgutil.resolve_name(job.function)
        return function(*job.arguments)
    except Error as error:
        kind = type(error) if type(error).__module__.startswith("nojit") else BuildError
        return kind(str(error) if job.label in str(error) else f"{job.label}: {error}")
    except Exception as error:  # a compiler's own exceptions often cannot be pickled
        if os.environ.get("NOJIT_TRACEBACK"):
            traceback.print_exc()
        return BuildError(f"{job.label}: {_explain(error, job)}")


def _explain(error: BaseException, job: Job) -> str:
    """Describe the root cause, and the last line of the op's code that led to it."""
    place = ""
    while True:
        for frame, line in traceback.walk_tb(error.__traceback__):
            if str(frame.f_globals.get("__name__")).partition(".")[0] in job.op_packages:
                place = f"\n  in {frame.f_code.co_name} at {frame.f_code.co_filename}:{line}"
        if error.__cause__ is None:
            return f"{type(error).__name__}: {error}{place}"
        if hasattr(error, "src"):  # Triton's errors quote the kernel's source
            place = f"\n{error}"
        error = error.__cause__


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
    os.killpg(0, signal.SIGKILL)  # the watchdog, and any subprocess that a job left
