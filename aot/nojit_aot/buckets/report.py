"""What `nojit plan` prints."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nojit_aot.buckets.axis import AxisPlan, padding
from nojit_aot.spec import OpSpec


def as_json(plans: Sequence[AxisPlan]) -> dict[str, Any]:
    return {
        "buckets": {plan.axis: list(plan.buckets) for plan in plans},
        "padding": {plan.axis: padding(plan.served, plan.buckets) for plan in plans},
        "powers_of_two": {plan.axis: list(plan.doubling) for plan in plans},
        "powers_of_two_padding": {plan.axis: padding(plan.served, plan.doubling) for plan in plans},
        "misses": {plan.axis: plan.misses for plan in plans},
        "calls": sum(plans[0].counts.values()),
        "artifacts": math.prod(len(plan.buckets) for plan in plans),
    }


def as_toml(plans: Sequence[AxisPlan], op: str, scope: str | None) -> Iterator[str]:
    """The figures are comments, so that all of it can be pasted."""
    figures = as_json(plans)
    yield f"[{'.'.join(map(_key, ['ops', op, *(['on', scope] if scope else []), 'buckets']))}]"
    yield from (f"{_key(plan.axis)} = {list(plan.buckets)}" for plan in plans)
    yield ""
    width = max(len(plan.axis) for plan in plans)
    yield f"# {figures['calls']:,} calls"
    yield f"# {'':{width}}  buckets  padding  with powers of two"
    for plan in plans:
        ours, theirs = figures["padding"][plan.axis], figures["powers_of_two_padding"][plan.axis]
        yield f"# {plan.axis:{width}}  {len(plan.buckets):7}  {ours:7.1%}  {theirs:18.1%}"
    yield f"# Artifacts for each target: {figures['artifacts']}"
    for plan in plans:
        if plan.misses:
            yield f"# {plan.misses:,} calls would miss: {plan.axis} reaches {max(plan.counts)}, past the limit"


def update_notes(written: Mapping[str, Sequence[int]], before: OpSpec, after: OpSpec) -> Iterator[str]:
    """What an update did to one target."""
    yield f"{after.target}: {math.prod(map(len, (after.buckets | after.static).values()))} artifacts"
    for axis, sizes in written.items():
        old, new = before.buckets[axis][-1], after.buckets[axis][-1]
        if after.buckets[axis] != sizes:
            yield f"{axis} still comes from {after.origins[axis]}"
        elif new < old:
            yield f"the largest {axis} fell from {old} to {new}, which --limit {axis}={old} would keep"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)
