"""The search of each bucket: heats, in which one knob changes at a time, and a final between the best of them and
all the winners combined. The final is timed afresh, so a lucky heat decides nothing.

A bucket is timed as soon as its candidates have compiled, and the file is written after each contest.
"""

import contextlib
import functools
import operator
import os
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nojit_aot.cache.inputs import digest_of
from nojit_aot.errors import TuningError
from nojit_aot.manifest import find_manifests, parse_manifest, read_manifest_text
from nojit_aot.runner import Progress
from nojit_aot.spec import OpSpec
from nojit_aot.targets import Target
from nojit_aot.traffic import Step
from nojit_aot.tuning.contest import Contests
from nojit_aot.tuning.file import Entry, Knobs, read_tunings, spell, tunings_path, write_tunings
from nojit_aot.tuning.isolation import BENCH, Deadline, IsolatedBench, OutOfTime
from nojit_aot.tuning.programs import Program, Programs
from nojit_aot.tuning.survey import Survey
from nojit_aot.tuning.verdict import Verdict

HEAT_ROUNDS, FINAL_ROUNDS = 5, 11

T = TypeVar("T")


@dataclass(eq=False)
class Bucket:
    """Where the search of one bucket stands."""

    spec: OpSpec
    bounds: dict[str, int]
    # The file of its manifest's tunings.
    path: Path
    # Only if it holds for the op as it is now.
    entry: Entry | None = None
    failure: str | None = None
    # The reason for each candidate that was skipped.
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return self.entry is not None and not self.entry.finalists


class _Field(NamedTuple):
    """Those who enter a contest. The default is first."""

    knobs: list[Knobs]
    programs: list[Future[Program | str]]


def tune(
    manifests: Sequence[Path],
    target: Target,
    *,
    steps: Sequence[Step] = (),
    budget: float | None = None,
    jobs: int = 1,
    cache: str | os.PathLike[str] | None = None,
    progress: Progress = lambda label, done, known: None,
    bench: str = BENCH,
) -> list[Bucket]:
    """Goes on from the file beside each manifest, for at most `budget` seconds."""
    deadline = Deadline(budget)
    buckets = [bucket for manifest in find_manifests(manifests) for bucket in _buckets_of(manifest, target)]
    if not buckets:
        named = ", ".join(map(str, manifests))
        raise TuningError(f"{named}: none of its ops has knobs to tune; an op names them in its `tuner`")
    with (
        contextlib.closing(IsolatedBench(steps, deadline, bench)) as isolated,
        contextlib.closing(Programs(jobs, cache)) as programs,
        contextlib.suppress(OutOfTime),
    ):
        _Search(buckets, steps, programs, isolated, deadline, progress).run()
    return buckets


def _buckets_of(manifest: Path, target: Target) -> list[Bucket]:
    specs, path = parse_manifest(manifest, read_manifest_text(manifest), [target]), tunings_path(manifest)
    read_tunings(path)  # a file that we could not write back is refused before any work
    return [Bucket(spec, variant.bucket, path) for spec in specs if spec.op.tuner for variant in spec.variants()]


def single_changes(knobs: dict[str, tuple[int, ...]]) -> list[Knobs]:
    return [{name: value} for name, values in knobs.items() for value in list(dict.fromkeys(values))[1:]]


def finalists(winners: Sequence[Knobs]) -> tuple[Knobs, ...]:
    """`winners` are single changes, the best first."""
    combined = {name: value for knobs in reversed(winners) for name, value in knobs.items()}
    return (*winners[:1], *([dict(sorted(combined.items()))] if len(combined) > 1 else []))


class _Search:
    def __init__(
        self,
        buckets: list[Bucket],
        steps: Sequence[Step],
        programs: Programs,
        bench: IsolatedBench,
        deadline: Deadline,
        progress: Progress,
    ) -> None:
        self._buckets, self._programs, self._bench = buckets, programs, bench
        self._deadline, self._progress, self._contests = deadline, progress, Contests(bench)
        self._target, self._traffic = str(buckets[0].spec.target), digest_of(steps)[:12] if steps else None
        self._paths = {bucket.path for bucket in buckets}
        self._defaults: dict[Bucket, Survey] = {}
        self._fields: dict[Bucket, _Field] = {}

    def run(self) -> None:
        self._report("tracing the defaults")
        self._survey()
        for path in self._paths:
            self._save(path)
        for bucket in self._defaults:
            if not bucket.finished:
                self._enter(bucket)
        if not self._fields:
            return
        self._report("compiling candidates")
        self._gpu: str = self._bench.call("start")
        for bucket in self._fields:  # the reference runs while the compilers do
            self._contests.prepare(bucket.spec, bucket.bounds)
        while self._fields:
            self._contest(self._next_compiled())

    def _survey(self) -> None:
        """Traces each bucket's default, and takes up the entries that still hold."""
        recorded = {path: read_tunings(path).get(self._target, {}) for path in self._paths}
        tracing = []
        for bucket in self._buckets:
            entry = recorded[bucket.path].get(bucket.spec.short_name, {}).get(spell(bucket.bounds))
            survey = functools.partial(self._programs.survey, bucket.spec, bucket.bounds)
            tracing.append((bucket, entry, survey({}), survey(entry.knobs if entry else {})))
        for bucket, entry, default, tuned in tracing:
            if fault := self._await(default).fault:
                bucket.failure = fault
                continue
            self._defaults[bucket] = default.result()
            stale = entry is None or self._await(tuned).staleness(bucket.spec, entry)
            if entry and not stale and entry.traffic == self._traffic_of(bucket):
                bucket.entry = entry

    def _enter(self, bucket: Bucket) -> None:
        """Starts to compile for the bucket's next contest. A final is on its own programs, which it will ship."""
        if bucket.entry:
            bounds, knobs = bucket.bounds, [{}, *bucket.entry.finalists]
        else:
            bounds, knobs = self._stand_in(bucket).bounds, [{}, *single_changes(self._defaults[bucket].knobs)]
        self._fields[bucket] = _Field(knobs, [self._programs.compile(bucket.spec, bounds, each) for each in knobs])

    def _stand_in(self, bucket: Bucket) -> Bucket:
        """The largest bucket with the same default program and knobs, whose programs also serve this one's sizes."""
        alike = (
            other
            for other, survey in self._defaults.items()
            if other.spec is bucket.spec
            and all(map(operator.ge, other.bounds.values(), bucket.bounds.values()))
            and survey == self._defaults[bucket]
        )
        return max(alike, key=lambda other: tuple(other.bounds.values()))

    def _next_compiled(self) -> Bucket:
        while True:
            waiting: list[Future[Any]] = []
            for bucket, (_, programs) in self._fields.items():
                if not (compiling := [program for program in programs if not program.done()]):
                    return bucket
                waiting += compiling
            wait(waiting, self._deadline.left(), FIRST_COMPLETED)

    def _contest(self, bucket: Bucket) -> None:
        (_, *knobs), compiled = self._fields.pop(bucket)
        default, *candidates = (program.result() for program in compiled)
        is_final = bucket.entry is not None
        try:
            if isinstance(default, str):
                raise TuningError(f"the default does not compile: {default}")
            rounds = FINAL_ROUNDS if is_final else HEAT_ROUNDS
            default_us, verdicts = self._contests.hold(bucket.spec, bucket.bounds, default, candidates, rounds)
        except TuningError as error:
            bucket.failure = str(error)
            self._report(f"{_label(bucket)}: failed")
            return
        bucket.skipped |= {spell(each): why for each, why in zip(knobs, verdicts, strict=True) if isinstance(why, str)}
        speedups = {at: each.speedup for at, each in enumerate(verdicts) if isinstance(each, Verdict) and each.wins}
        ranked = sorted(speedups, key=speedups.__getitem__, reverse=True)
        kept, speedup, stamp = Knobs(), 1.0, default.stamp
        if is_final and ranked and isinstance(best := candidates[ranked[0]], Program):
            kept, speedup, stamp = knobs[ranked[0]], speedups[ranked[0]], best.stamp
        times = round(default_us, 2), round(default_us / speedup, 2)
        untried = () if is_final else finalists([knobs[at] for at in ranked])
        bucket.entry = Entry(kept, *times, self._gpu, stamp, self._traffic_of(bucket), untried)
        self._save(bucket.path)
        if untried:
            self._enter(bucket)
        winners = ", ".join(f"{spell(knobs[at])} {speedups[at]:.3f}x" for at in ranked)
        self._report(f"{_label(bucket)}: {'final' if is_final else 'heats'}: {winners or 'the default stands'}")

    def _save(self, path: Path) -> None:
        """Other targets are left alone. Of ours, an entry stays until it is replaced or its bucket is gone."""
        tunings = read_tunings(path)
        before = tunings.get(self._target, {})
        ours: dict[str, dict[str, Entry]] = {}
        for bucket in self._buckets:
            op, name = bucket.spec.short_name, spell(bucket.bounds)
            if bucket.path == path and (entry := bucket.entry or before.get(op, {}).get(name)):
                ours.setdefault(op, {})[name] = entry
        if ours != before:
            write_tunings(path, tunings | {self._target: ours})

    def _traffic_of(self, bucket: Bucket) -> str | None:
        """Only an op that makes its own batches can follow a log."""
        tuner = bucket.spec.op.tuner
        return self._traffic if tuner and tuner.batches else None

    def _await(self, future: Future[T]) -> T:
        while not future.done():
            wait([future], self._deadline.left())
        return future.result()

    def _report(self, label: str) -> None:
        done = sum(bucket.finished or bucket.failure is not None for bucket in self._buckets)
        self._progress(label, done, len(self._buckets))


def _label(bucket: Bucket) -> str:
    return f"{bucket.spec.name} {spell(bucket.bounds)}"
