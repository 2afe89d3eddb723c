"""Run a command as a child, so that it gets the signals and gives the exit status that it would by itself."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

_FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_PR_SET_PDEATHSIG = 1


def run_command(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Wait for `command`, and return its `Popen.returncode`."""
    awaited, prctl = {*_FORWARDED, signal.SIGCHLD}, ctypes.CDLL(None).prctl
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare_child() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # the one signal that cannot be forwarded
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)

    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare_child)
        while child.poll() is None:
            received = signal.sigtimedwait(awaited, 1)
            # The terminal's own signals, such as Ctrl-C, have no sender, and reach the child too.
            if received and received.si_signo in _FORWARDED and received.si_pid:
                child.send_signal(received.si_signo)
        while signal.sigtimedwait(awaited, 0):
            pass
        return child.returncode
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)


def exit_like(returncode: int) -> NoReturn:
    """End this process as the child ended: with its status, or by its signal."""
    if returncode < 0:
        sys.stdout.flush()
        if -returncode != signal.SIGKILL:
            signal.signal(-returncode, signal.SIG_DFL)
        os.kill(os.getpid(), -returncode)
    sys.exit(returncode)
