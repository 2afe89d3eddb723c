"""The search, in two stages for each bucket.

Screening times candidates that each change one knob. Confirmation then times the best of them, and all the winners
combined, against the default once more, so that a lucky measurement decides nothing. One op's candidates compile while
another's are timed, and the tunings are saved after each comparison.
"""

import contextlib
import operator
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nojit import Error
from nojit.format.index import Variant
from nojit.format.schema import decode
from nojit_aot.authoring.targets import Target
from nojit_aot.build.autotune import with_usable_configs
from nojit_aot.build.builder import Bucket, Builder
from nojit_aot.build.runner import Progress, no_progress
from nojit_aot.build.tunings import reason_of, staleness
from nojit_aot.errors import TuningError
from nojit_aot.manifest import find_manifests, parse_manifest, read_manifest_text
from nojit_aot.spec import OpSpec
from nojit_aot.spec.tunings import Knobs, Stamp, Tuning, read_tunings, short_hash, spell, tunings_path, write_tunings
from nojit_aot.tuning.comparison import BENCH, Comparisons, OutOfTime, Program
from nojit_aot.tuning.speedup import Speedup

SCREENING_ROUNDS, CONFIRMATION_ROUNDS = 5, 11


@dataclass(eq=False)
class BucketSearch:
    """The state of the search for one bucket."""

    spec: OpSpec
    bounds: dict[str, int]
    # Its manifest's file of tunings.
    path: Path
    # Set only if it is valid for the op as it is now.
    tuning: Tuning | None = None
    failure: str | None = None
    # The reason for each candidate that was skipped.
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return self.tuning is not None and not self.tuning.finalists


def tune(
    manifests: Sequence[Path],
    target: Target,
    *,
    steps: Sequence[Any] = (),
    budget: float | None = None,
    jobs: int = 1,
    cache: str | os.PathLike[str] | None = None,
    progress: Progress = no_progress,
    bench: str = BENCH,
) -> list[BucketSearch]:
    """Tune each bucket of `manifests` on this machine's GPU, resuming from the file beside each manifest.

    `steps` are logged traffic to time, and `budget` is in seconds. `jobs` and `cache` are as for a build.
    """
    searches = []
    for manifest in find_manifests(manifests):
        specs = parse_manifest(manifest, read_manifest_text(manifest), [target])
        read_tunings(path := tunings_path(manifest))  # a file that could not be written back is refused at once
        searches += [BucketSearch(spec, variant.bucket, path) for spec in specs for variant in spec.variants()]
    with (
        contextlib.closing(Comparisons(bench, steps, budget)) as comparisons,
        contextlib.closing(_Tuner(searches, target, steps, Builder(jobs, cache), comparisons, progress)) as tuner,
        contextlib.suppress(OutOfTime),
    ):
        tuner.run()
    if not tuner.searches:
        named = ", ".join(map(str, manifests))
        raise TuningError(f"{named}: none of its ops has knobs to tune; they come from a `tuner` or `triton.autotune`")
    return tuner.searches


def single_changes(knobs: dict[str, Sequence[int]]) -> list[Knobs]:
    """Return a candidate for each value of each knob, except the first, which is the default."""
    return [{name: value} for name, values in knobs.items() for value in list(dict.fromkeys(values))[1:]]


def finalists(winners: Sequence[Knobs]) -> tuple[Knobs, ...]:
    """Return the candidates to confirm. `winners` are the single changes that won, the best first."""
    combined = {name: value for knobs in reversed(winners) for name, value in knobs.items()}
    return (*winners[:1], *([dict(sorted(combined.items()))] if len(combined) > 1 else []))


def program_of(trial: Bucket, builder: Builder) -> Program | str:
    """Assemble a candidate whose compiles have run, with its `schedule` and its layer, or say why it failed."""
    parts = builder.parts(trial)
    try:
        entry = builder.entry(trial.spec.only(trial.variant), [trial], [parts] if parts else None)
    except Error as error:
        return reason_of(error)
    cubins = {kernel.cubin: builder.runner.contents[kernel.cubin] for kernel in entry.kernels()}
    return Program(entry, cubins, builder.fingerprint(trial.spec.target))


class _Tuner:
    def __init__(
        self,
        searches: list[BucketSearch],
        target: Target,
        steps: Any,
        builder: Builder,
        comparisons: Comparisons,
        progress: Progress,
    ) -> None:
        self.searches, self._builder, self._comparisons, self._progress = searches, builder, comparisons, progress
        self._target, self._traffic = target, short_hash(steps) if steps else None
        self._background = ThreadPoolExecutor(1)
        # What the trial trace of each bucket's default found.
        self._defaults: dict[BucketSearch, Any] = {}
        # The knobs of each default. It has some only if a kernel's first autotune config does not compile.
        self._default_knobs: dict[BucketSearch, Knobs] = {}

    def run(self) -> None:
        self._report("tracing the defaults")
        self._await(self._background.submit(self._resume))
        self.searches = [each for each in self.searches if each in self._defaults or each.failure]
        for path in {search.path for search in self.searches}:
            self._save(path)
        for _stage in ("screening", "confirmation"):
            by_op: dict[str, dict[BucketSearch, list[Bucket]]] = {}
            for search in self._defaults:
                if not (search.finished or search.failure):
                    by_op.setdefault(search.spec.name, {})[search] = self._candidates(search)
            compiling = [(self._background.submit(self._compile, trials), trials) for trials in by_op.values()]
            for future, trials in compiling:
                gpu = self._comparisons.call("start")
                for search in trials:  # the reference runs while the compilers do
                    self._comparisons.call("prepare", search.spec, search.bounds)
                self._await(future)
                for search, candidates in trials.items():
                    self._compare(search, candidates, gpu)

    def close(self) -> None:
        self._background.shutdown(wait=False, cancel_futures=True)
        self._builder.close()

    def _trial(self, spec: OpSpec, bounds: dict[str, int], knobs: Knobs) -> Bucket:
        return self._builder.bucket(spec, Variant(bounds, tuning=knobs or None), "trial_trace")

    def _resume(self) -> None:
        """Trace each bucket's default to find its knobs, and keep the recorded tunings that are still valid."""
        recorded = {path: read_tunings(path).get(str(self._target), {}) for path in {s.path for s in self.searches}}
        trials = []
        for search in self.searches:
            tuning = recorded[search.path].get(search.spec.short_name, {}).get(spell(search.bounds))
            both = [self._trial(search.spec, search.bounds, knobs) for knobs in ({}, tuning.knobs if tuning else {})]
            trials.append((search, tuning, both))
        self._builder.fingerprint(self._target)
        self._builder.runner.run((trial.trace for *_, both in trials for trial in both), keep_going=True)
        defaults = with_usable_configs([default for *_, (default, _) in trials], self._builder, "trial_trace")
        for (search, tuning, (_, tuned)), default in zip(trials, defaults, strict=True):
            try:
                if (facts := self._builder.runner[default.trace].facts)["knobs"] or search.spec.op.tuner:
                    self._defaults[search], self._default_knobs[search] = facts, default.variant.tuning or {}
            except Error as error:
                search.failure = reason_of(error)
            if tuning and tuning.traffic == self._traffic_of(search) and not staleness(tuned, tuning, self._builder):
                search.tuning = tuning

    def _candidates(self, search: BucketSearch) -> list[Bucket]:
        """Return what to time next, the default first. Confirmation times the exact programs that a build makes."""
        base = self._default_knobs[search]
        if search.tuning:
            return [self._trial(search.spec, search.bounds, base | knobs) for knobs in ({}, *search.tuning.finalists)]
        # Buckets with the same default and knobs are screened with the largest one's programs, which serve them all.
        alike = (
            other.bounds
            for other, default in self._defaults.items()
            if other.spec is search.spec
            and default == self._defaults[search]
            and all(map(operator.ge, other.bounds.values(), search.bounds.values()))
        )
        largest = max(alike, key=lambda bounds: tuple(bounds.values()))
        changes = single_changes(self._defaults[search]["knobs"])
        return [self._trial(search.spec, largest, base | knobs) for knobs in ({}, *changes)]

    def _compile(self, trials: dict[BucketSearch, list[Bucket]]) -> None:
        buckets = [bucket for candidates in trials.values() for bucket in candidates]
        buckets += [part for bucket in buckets for part in self._builder.parts(bucket)]
        self._builder.runner.run((bucket.trace for bucket in buckets), keep_going=True)
        self._builder.runner.run(self._builder.compiles(buckets), keep_going=True)

    def _compare(self, search: BucketSearch, trials: list[Bucket], gpu: str) -> None:
        confirming, label = search.tuning is not None, f"{search.spec.name} {spell(search.bounds)}"
        default, *candidates = (program_of(trial, self._builder) for trial in trials)
        try:
            if isinstance(default, str):
                raise TuningError(f"the default does not compile: {default}")
            rounds = CONFIRMATION_ROUNDS if confirming else SCREENING_ROUNDS
            default_us, results = self._comparisons.compare(search.spec, search.bounds, default, candidates, rounds)
        except TuningError as error:
            search.failure = str(error)
            self._report(f"{label}: failed")
            return
        outcomes = [(self._change(search, it), it, result) for it, result in zip(trials[1:], results, strict=True)]
        search.skipped |= {spell(knobs): why for knobs, _, why in outcomes if isinstance(why, str)}
        winners = [(knobs, trial, s.mean) for knobs, trial, s in outcomes if isinstance(s, Speedup) and s.wins]
        winners.sort(key=lambda winner: -winner[2])
        _, trial, speedup = winners[0] if confirming and winners else (Knobs(), trials[0], 1.0)
        stamp = decode(Stamp, self._builder.runner[trial.trace].facts["stamp"])
        untried = () if confirming else finalists([knobs for knobs, *_ in winners])
        times = round(default_us, 2), round(default_us / speedup, 2)
        search.tuning = Tuning(trial.variant.tuning or {}, *times, gpu, stamp, self._traffic_of(search), untried)
        self._save(search.path)
        summary = ", ".join(f"{spell(knobs)} {gain:.3f}x" for knobs, _, gain in winners) or "the default is fastest"
        self._report(f"{label}: {'confirmation' if confirming else 'screening'}: {summary}")

    def _change(self, search: BucketSearch, trial: Bucket) -> Knobs:
        base = self._default_knobs[search]
        return {name: value for name, value in (trial.variant.tuning or {}).items() if base.get(name) != value}

    def _save(self, path: Path) -> None:
        """Write this target's tunings to `path`. An old tuning is kept until it is replaced or its bucket is gone."""
        tunings = read_tunings(path)
        before = tunings.get(str(self._target), {})
        ours: dict[str, dict[str, Tuning]] = {}
        for search in self.searches:
            op, name = search.spec.short_name, spell(search.bounds)
            if search.path == path and (tuning := search.tuning or before.get(op, {}).get(name)):
                ours.setdefault(op, {})[name] = tuning
        if ours != before:
            write_tunings(path, tunings | {str(self._target): ours})

    def _traffic_of(self, search: BucketSearch) -> str | None:
        """Return the hash of the logged steps, if the op makes its batches from them."""
        tuner = search.spec.op.tuner
        return self._traffic if tuner and tuner.batches else None

    def _await(self, future: Future[None]) -> None:
        while not future.done():
            wait([future], self._comparisons.seconds_left())
        future.result()

    def _report(self, label: str) -> None:
        done = sum(search.finished or search.failure is not None for search in self.searches)
        self._progress(label, done, len(self.searches))
