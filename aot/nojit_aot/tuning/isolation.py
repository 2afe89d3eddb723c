"""Keep the bench in a process of its own: a candidate may hang, or fault and take the GPU's context with it."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any
from unittest import mock

from nojit_aot.errors import TuningError, needing_extra
from nojit_aot.parity import ONE_THREAD
from nojit_aot.traffic import Step

BENCH = "nojit_aot.tuning.bench:Bench"


class OutOfTime(Exception):
    """The budget is spent."""


class BenchFault(TuningError):
    """The bench failed. The next call gets a new one, which has prepared nothing."""


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self._end = None if seconds is None else time.monotonic() + seconds

    def left(self, at_most: float | None = None) -> float | None:
        """Seconds to wait for, or None for ever. Raises `OutOfTime`."""
        if self._end is None:
            return at_most
        if (left := self._end - time.monotonic()) <= 0:
            raise OutOfTime
        return left if at_most is None else min(left, at_most)


class IsolatedBench:
    """The process starts at once, so that it loads torch while the first candidates compile."""

    def __init__(self, steps: Sequence[Step], deadline: Deadline, bench: str = BENCH) -> None:
        self._steps, self._deadline, self._bench = steps, deadline, bench
        self._process: BaseProcess | None = None
        self._ready = False
        self._start()

    def call(self, method: str, *arguments: Any, patience: float | None = None) -> Any:
        """Of a method of the bench. After `patience` seconds, it has hung."""
        if self._process is None:
            self._start()
        if not self._ready:
            self._exchange([], None)  # sending would block until it has loaded, whatever the deadline
            self._exchange([self._steps], None)
            self._ready = True
        return self._exchange([(method, arguments)], patience)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._bench), daemon=True)
        with theirs, mock.patch.dict(os.environ, ONE_THREAD):
            process.start()
        self._process, self._ready = process, False

    def _exchange(self, messages: list[Any], patience: float | None) -> Any:
        try:
            for message in messages:
                self._connection.send(message)
            answered = self._connection.poll(self._deadline.left(patience))
            result, fault = self._connection.recv() if answered else (None, f"it did not end within {patience} s")
        except (EOFError, ConnectionError):
            result, fault = None, "the process that ran it crashed"
        if fault is not None:
            self.close()
            self._deadline.left()
            raise BenchFault(fault)
        return result


def _serve(connection: Connection, name: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            with needing_extra("torch"):
                kind = pkgutil.resolve_name(name)
            connection.send((None, None))
            bench = kind(connection.recv())
            connection.send((None, None))
            while True:
                method, arguments = connection.recv()
                connection.send((getattr(bench, method)(*arguments), None))
        except Exception as error:
            if os.environ.get("NOJIT_TRACEBACK"):
                traceback.print_exc()
            connection.send((None, f"{type(error).__name__}: {error}"))
