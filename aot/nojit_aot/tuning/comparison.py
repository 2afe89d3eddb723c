"""Check a bucket's candidates against the reference, and time those that pass beside the default.

The GPU is driven from a worker process, because a candidate may hang, or fault and destroy the CUDA context.
"""

import functools
import os
import pkgutil
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from nojit import Error
from nojit.format.blobs import Blob
from nojit.format.index import OpEntry
from nojit_aot.errors import TuningError, needing_extra
from nojit_aot.spec import OpSpec
from nojit_aot.tuning.speedup import Samples, Speedup, estimate_speedup, typical_us
from nojit_aot.workers.job import Job
from nojit_aot.workers.process import ONE_THREAD, Process

BENCH = "nojit_aot.tuning.bench:Bench"
# A program that runs for longer has hung.
TIMEOUT_S = 10.0


class Program(NamedTuple):
    """What a build would ship for one bucket."""

    entry: OpEntry
    cubins: dict[Blob, bytes]
    fingerprint: dict[str, str]


class OutOfTime(Exception):
    """The time budget is spent."""


class Comparisons:
    """Nothing is checked or timed twice, even for another bucket."""

    def __init__(self, bench: str, steps: Sequence[Any], budget: float | None) -> None:
        self._bench, self._steps = bench, steps
        self._deadline = None if budget is None else time.monotonic() + budget
        self._process: Process | None = None
        self._answers: dict[Hashable, Any] = {}
        # Why each program of an op failed. It is not run again.
        self._faults: dict[Hashable, str] = {}

    def seconds_left(self, at_most: float | None = None) -> float | None:
        """Return how long to wait, or None for no limit. Raise `OutOfTime` once the budget is spent."""
        if self._deadline is None:
            return at_most
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return min(left, at_most or left)

    def compare(
        self, spec: OpSpec, bucket: dict[str, int], default: Program, candidates: Sequence[Program | str], rounds: int
    ) -> tuple[float, list[Speedup | str]]:
        """Return the default's microseconds, and each candidate's speed-up or the reason why it was skipped.

        A candidate that did not compile is given as that reason.
        """
        while True:
            if fault := self._fault(spec, bucket, default):
                raise TuningError(f"the default fails: {fault}")
            checked = [c if isinstance(c, str) else self._fault(spec, bucket, c) or c for c in candidates]
            # A knob may make no difference to this bucket, so programs may repeat.
            programs = {each.entry.plans: each for each in (default, *checked) if isinstance(each, Program)}
            try:
                samples = dict(zip(programs, self._time(spec, bucket, [*programs.values()], rounds), strict=True))
                break
            except TuningError:
                if not any(self._fails_alone(spec, bucket, program) for program in programs.values()):
                    raise
        baseline = samples[default.entry.plans]
        speedups = [c if isinstance(c, str) else estimate_speedup(baseline, samples[c.entry.plans]) for c in checked]
        return typical_us(baseline), speedups

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Call a method of the bench. After any failure the next call gets a new process, with nothing prepared."""
        if self._process is None:
            self._process = Process(os.environ | ONE_THREAD)
            self.call("set_steps", self._steps)
        job = Job(f"the {method} step", f"{__name__}:_call_bench", (self._bench, method, arguments))
        result, _ = self._process.run(job, self.seconds_left(timeout))
        if isinstance(result, Error):
            self.close()
            self.seconds_left()
            raise TuningError(str(result))
        return result

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None

    def _fault(self, spec: OpSpec, bucket: dict[str, int], program: Program) -> str | None:
        if (key := (spec.name, program.entry.plans)) not in self._faults:
            checked_batches, _ = self.call("prepare", spec, bucket)
            try:
                fault = self._once((key, checked_batches), "check", spec, bucket, program, timeout=TIMEOUT_S)
            except TuningError as error:
                fault = str(error)
            if fault:
                self._faults[key] = fault
        return self._faults.get(key)

    def _time(self, spec: OpSpec, bucket: dict[str, int], programs: list[Program], rounds: int) -> list[Samples]:
        _, timed_batches = self.call("prepare", spec, bucket)
        key = spec.name, timed_batches, rounds, *(program.entry.plans for program in programs)
        return list(self._once(key, "time", spec, bucket, programs, rounds, timeout=TIMEOUT_S * len(programs)))

    def _fails_alone(self, spec: OpSpec, bucket: dict[str, int], program: Program) -> bool:
        try:
            self._time(spec, bucket, [program], rounds=1)
        except TuningError as fault:
            self._faults[spec.name, program.entry.plans] = str(fault)
        return (spec.name, program.entry.plans) in self._faults

    def _once(self, key: Hashable, method: str, *arguments: Any, timeout: float) -> Any:
        if key not in self._answers:
            self._answers[key] = self.call(method, *arguments, timeout=timeout)
        return self._answers[key]


@functools.cache
def _bench_named(name: str) -> Any:
    with needing_extra("torch"):
        return pkgutil.resolve_name(name)()


def _call_bench(name: str, method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_bench_named(name), method)(*arguments)
