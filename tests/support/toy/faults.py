import os
import signal
import sys
from pathlib import Path


def strike(params, bucket):
    if bucket["rows"] != 64:
        return
    if params.fault == "crash":
        print("LLVM ERROR: out of registers", file=sys.stderr)
        os.kill(os.getpid(), signal.SIGKILL)
    if params.fault == "raise":
        raise ArithmeticError("no such schedule")
    # Kills the build or the Dask worker that started this process, once.
    if params.fault == "parent" and (fuse := Path(__file__).with_name("fuse")).exists():
        fuse.replace(fuse.with_name(f"blown-{os.getpid()}"))
        os.kill(os.getppid(), signal.SIGKILL)
