"""Give a build the saved tunings that are still valid, and report the others.

A tuning is used only if a trial trace with its knobs gives the same program that was compiled, checked and timed. So a
stale or edited tuning can cost speed, but cannot fail a build or change a result.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from nojit import Error
from nojit.format.schema import decode
from nojit_aot.build.builder import Bucket, Builder
from nojit_aot.spec import OpSpec
from nojit_aot.spec.tunings import Stamp, Tuning, spell

_log = logging.getLogger(__name__)


def tuned_buckets(specs: Sequence[OpSpec], builder: Builder) -> list[list[Bucket]]:
    """Return each spec's buckets, with their saved tunings where those are valid."""
    trials = [
        {
            name: builder.bucket(spec, replace(variant, tuning=tuning.knobs or None), "trial_trace")
            for variant in spec.variants()
            if (tuning := (spec.saved_tunings or {}).get(name := spell(variant.bucket))) and not tuning.finalists
        }
        for spec in specs
    ]
    builder.runner.run((trial.trace for of_spec in trials for trial in of_spec.values()), keep_going=True)
    return [_choose(spec, of_spec, builder) for spec, of_spec in zip(specs, trials, strict=True)]


def staleness(trial: Bucket, tuning: Tuning, builder: Builder) -> str | None:
    """Say why `tuning` is no longer valid, or return None. `trial` is the finished trial trace with its knobs."""
    if trial.spec.keys_hash() != tuning.stamp.keys:
        return "the op's keys have changed"
    try:
        stamp = decode(Stamp, builder.runner[trial.trace].facts["stamp"])
    except Error as error:
        return reason_of(error)
    if stamp.knobs != tuning.stamp.knobs:
        return "the op's knobs have changed"
    return None if stamp == tuning.stamp else "the kernel's source, Triton or the tuning itself has changed"


def reason_of(error: Error) -> str:
    """Return a job's error without the job's label, which names one of the buckets that may share the job."""
    return str(error).partition("): ")[2] or str(error)


def _choose(spec: OpSpec, trials: dict[str, Bucket], builder: Builder) -> list[Bucket]:
    if spec.saved_tunings is None:
        return [builder.bucket(spec, variant) for variant in spec.variants()]
    buckets: dict[str, Bucket] = {}
    left_out: defaultdict[str, list[str]] = defaultdict(list)
    for variant in spec.variants():
        if (name := spell(variant.bucket)) not in trials:
            left_out["not tuned yet"].append(name)
        elif reason := staleness(trials[name], spec.saved_tunings[name], builder):
            left_out[f"stale tunings, since {reason}"].append(name)
        else:
            buckets[name] = trials[name]
            continue
        buckets[name] = builder.bucket(spec, variant)
    subject = f"{spec.name} for {spec.target}"
    for reason, names in left_out.items():
        which = f"{len(names)} of {len(buckets)} buckets, such as {names[0]}"
        _log.warning("%s: %s. The default is built for %s; run `nojit tune`.", subject, reason, which)
    if gone := [name for name in spec.saved_tunings if name not in buckets]:
        _log.warning("%s: stale tunings for buckets that are gone, such as %r; run `nojit tune`.", subject, gone[0])
    return list(buckets.values())
