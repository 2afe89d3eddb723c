"""Tell the user what may make a built op slower than its kernels are under the JIT."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nojit.format.index import OpEntry
from nojit.format.plan import Plan
from nojit_aot.build.builder import Bucket, Builder

_NO_HINT = (
    "{kernel} is not told that {subject} is a multiple of 16, which can make it many times slower. "
    "If it always is, declare that in the signature's `multiples`, or for a stride in the array's `align`."
)
_SPILLS = "{kernel} spills registers, up to {most} bytes for each thread."
_NOT_TUNED = "{kernel} has autotune configs, and got the first that compiles. `nojit tune` finds the fastest."


def advice(ops: Sequence[tuple[OpEntry, Sequence[Bucket]]], builder: Builder) -> list[str]:
    """Return a line for each finding in `ops`, which are entries with their buckets. Ops share a line if they can."""
    found: defaultdict[tuple[str, str, str], dict[str, int]] = defaultdict(dict)
    for entry, buckets in ops:
        for variant, bucket in zip(entry.variants, buckets, strict=True):
            findings = () if variant.plan is None else _findings(entry.plans[variant.plan], bucket, builder)
            for text, kernel, subject, amount in findings:
                amounts = found[text, kernel, subject]
                amounts[bucket.spec.name] = max(amount, amounts.get(bucket.spec.name, 0))
    return [
        f"{_list(list(amounts))}: {text.format(kernel=kernel, subject=subject, most=max(amounts.values()))}"
        for (text, kernel, subject), amounts in found.items()
    ]


def _findings(plan: Plan, bucket: Bucket, builder: Builder) -> Iterator[tuple[str, str, str, int]]:
    facts = builder.runner[bucket.trace].facts
    is_tuned = "stamp" in facts  # only a bucket with a saved tuning gets a trial trace
    for launch, unhinted, knob in zip(plan.launches, facts["unhinted"], facts["launch_knobs"], strict=True):
        if unhinted:
            yield _NO_HINT, launch.kernel.name, " or ".join(unhinted), 0
        if launch.kernel.spill_bytes:
            yield _SPILLS, launch.kernel.name, "", launch.kernel.spill_bytes
        if knob and not is_tuned:
            yield _NOT_TUNED, launch.kernel.name, "", 0


def _list(ops: list[str]) -> str:
    return " and ".join(ops) if len(ops) <= 2 else f"{ops[0]} and {len(ops) - 1} other ops"
