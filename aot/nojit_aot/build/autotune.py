"""Find the default of each autotuned kernel: its first config that compiles and fits, since Triton skips the others."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nojit import Error
from nojit_aot.backends import backend_of
from nojit_aot.build.builder import Bucket, Builder


def with_usable_configs(buckets: Sequence[Bucket], builder: Builder, step: str = "trace") -> list[Bucket]:
    """Return `buckets`, each tuned past any autotune configs that fail. `step` is the one that traces them.

    If every config fails, the bucket keeps the last, and that error is raised when its product is asked for.
    """
    result, pending = list(buckets), dict(enumerate(buckets))
    while pending:
        builder.runner.run((bucket.trace for bucket in pending.values()), keep_going=True)
        pending = {at: bucket for at, bucket in pending.items() if _facts(bucket, builder).get("configs")}
        builder.runner.run(builder.compiles(pending.values()), keep_going=True)
        changes = {at: _next_configs(bucket, builder) for at, bucket in pending.items()}
        pending = {
            at: builder.bucket(spec, replace(variant, tuning=(variant.tuning or {}) | changes[at]), step)
            for at, (spec, variant, _) in pending.items()
            if changes[at]
        }
        result = [pending.get(at, bucket) for at, bucket in enumerate(result)]
    return result


def _facts(bucket: Bucket, builder: Builder) -> Any:
    with contextlib.suppress(Error):
        if backend_of(bucket.spec.target.platform).tunable:
            return builder.runner[bucket.trace].facts
    return {}


def _next_configs(bucket: Bucket, builder: Builder) -> dict[str, int]:
    """Return the next value of each knob whose config did not compile."""
    facts, changes = _facts(bucket, builder), dict[str, int]()
    for knob, job in zip(facts["launch_knobs"], builder.compiles([bucket]), strict=True):
        try:
            builder.runner[job]
        except Error:
            if values := facts["configs"].get(knob):
                later = values[values.index((bucket.variant.tuning or {}).get(knob, values[0])) + 1 :]
                changes |= {knob: later[0]} if later else {}
    return changes
