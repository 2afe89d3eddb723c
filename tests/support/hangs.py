"""A job that hangs as badly as one can, and a way to see what outlives its command."""

import contextlib
import ctypes
import os
import subprocess
import time
from pathlib import Path

import psutil

# Reached only if a test fails.
PATIENCE_SECONDS = 120


def hang(folder):
    """Starts a subprocess, as a compiler does, and then never lets go of the GIL."""
    compiler = subprocess.Popen(["sleep", "900"])
    Path(folder, "partial").write_text(f"{os.getpid()} {compiler.pid}")
    Path(folder, "partial").rename(Path(folder, "hanging"))
    ctypes.PyDLL(None).sleep(900)


def hang_in_64_rows(project):
    hanging = f"__import__('support.hangs').hangs.hang({str(project.root)!r})"
    project.edit("faults.py", 'if params.fault == "crash":', f'if {hanging} or params.fault == "crash":')


def killed_while_hanging(command, folder, signal_number):
    """Sends the signal once `hang` runs, and returns those of its processes that stay alive."""
    with command:
        while not (folder / "hanging").exists():
            assert command.poll() is None, command.stdout.read()
            time.sleep(0.05)
        processes = [psutil.Process(int(pid)) for pid in (folder / "hanging").read_text().split()]
        command.send_signal(signal_number)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (alive := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in alive:
        process.kill()
    return alive


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
