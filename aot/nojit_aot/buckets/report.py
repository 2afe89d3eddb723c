"""Format the output of `nojit plan`."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nojit_aot.buckets.axis import AxisBuckets, padding
from nojit_aot.spec import OpSpec


def as_json(choices: Sequence[AxisBuckets]) -> dict[str, Any]:
    """Return the buckets and the figures of `choices`, as `--json` prints them."""
    return {
        "buckets": {choice.axis: list(choice.buckets) for choice in choices},
        "padding": {choice.axis: padding(choice.served, choice.buckets) for choice in choices},
        "powers_of_two": {choice.axis: list(choice.baseline) for choice in choices},
        "powers_of_two_padding": {choice.axis: padding(choice.served, choice.baseline) for choice in choices},
        "misses": {choice.axis: choice.misses for choice in choices},
        "calls": sum(choices[0].counts.values()),
        "artifacts": math.prod(len(choice.buckets) for choice in choices),
    }


def as_toml(choices: Sequence[AxisBuckets], op: str, scope: str | None) -> Iterator[str]:
    """Yield `choices` as the lines of a table for `op`, or for its override `scope`. The figures are comments."""
    figures = as_json(choices)
    yield f"[{'.'.join(map(_key, ['ops', op, *(['on', scope] if scope else []), 'buckets']))}]"
    yield from (f"{_key(choice.axis)} = {list(choice.buckets)}" for choice in choices)
    yield ""
    width = max(len(choice.axis) for choice in choices)
    yield f"# {figures['calls']:,} calls"
    yield f"# {'':{width}}  buckets  padding  with powers of two"
    for choice in choices:
        chosen, baseline = figures["padding"][choice.axis], figures["powers_of_two_padding"][choice.axis]
        yield f"# {choice.axis:{width}}  {len(choice.buckets):7}  {chosen:7.1%}  {baseline:18.1%}"
    yield f"# Artifacts for each target: {figures['artifacts']}"
    for choice in choices:
        if choice.misses:
            yield f"# {choice.misses:,} calls would miss: {choice.axis} reaches {max(choice.counts)}, past the limit"


def update_notes(written: Mapping[str, Sequence[int]], before: OpSpec, after: OpSpec) -> Iterator[str]:
    """Describe how the buckets `written` to a manifest changed one target's spec from `before` to `after`."""
    yield f"{after.target}: {math.prod(map(len, (after.buckets | after.static).values()))} artifacts"
    for axis, sizes in written.items():
        old, new = before.buckets[axis][-1], after.buckets[axis][-1]
        if after.buckets[axis] != sizes:
            yield f"{axis} still comes from {after.origins[axis]}"
        elif new < old:
            yield f"the largest {axis} fell from {old} to {new}, which --limit {axis}={old} would keep"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)
