"""`nojit diff`: what changed from one bundle to another, and why."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from nojit.format.blobs import read_blob
from nojit.format.index import Index, OpEntry, TargetEntry, Variant
from nojit.format.recorded import Definition, RecordedKernel, parse_blob
from nojit.format.schema import encode
from nojit.triton.matching import explain_source
from nojit_aot.bundles.inspect import input_key, read_table

# The fields of an op that cannot explain why its artifacts changed. They are reported separately, or not at all.
_NOT_CAUSES = {"variants", "plans", "buckets", "static", "origins"}


def changes(old: Index, new: Index) -> Iterator[str]:
    """Yield a line for each difference from `old` to `new`. Executables with equal input keys count as equal."""
    yield from _added_and_removed(old, new, "target ")
    for target in sorted(old.keys() & new.keys()):
        before, after = old[target], new[target]
        toolchain = list(_changed_values(before.fingerprint, after.fingerprint))
        yield from (f"{target}: toolchain: {edit}" for edit in toolchain)
        if (was := before.built_with) and (now := after.built_with):
            # A package that came or went did so with its ops, which get their own lines.
            kept = sorted(was.keys() & now.keys())
            versions = _changed_values({name: was[name] for name in kept}, {name: now[name] for name in kept})
            yield from (f"{target}: built with: {edit}" for edit in versions if edit not in toolchain)
        yield from (f"{target}: {line}" for line in _added_and_removed(before.ops, after.ops, "op "))
        for name in sorted(before.ops.keys() & after.ops.keys()):
            if lines := list(_op_changes(before, after, name, bool(toolchain))):
                yield f"{target}: {name}:"
                yield from (f"  {line}" for line in lines)
        yield from (f"{target}: {line}" for line in _recorded_changes(old, new, target))


def _recorded_changes(old: Index, new: Index, target: str) -> Iterator[str]:
    """Compare the recorded kernels of `target`. Pair them by digest, or by name if their source has changed."""
    before, after = old[target].recorded_kernels(), new[target].recorded_kernels()
    was, now = (encode(side.recorded and side.recorded.toolchain) for side in (old[target], new[target]))
    yield from (f"recorded with: {edit}" for edit in _changed_values(was or now or {}, now or was or {}))
    gone = {kernel.name: kernel for digest, kernel in before.items() if digest not in after}
    for digest, kernel in sorted(after.items(), key=lambda item: item[1].name):
        if (earlier := before.get(digest) or gone.pop(kernel.name, None)) is None:
            yield f"kernel {kernel.name} added"
        elif lines := list(_kernel_changes(old, earlier, new, kernel, digest in before)):
            yield f"{kernel.name}:"
            yield from (f"  {line}" for line in lines)
    yield from (f"kernel {name} removed" for name in sorted(gone))


def _kernel_changes(old: Index, was: RecordedKernel, new: Index, now: RecordedKernel, same: bool) -> Iterator[str]:
    """Compare the kernel `was` of `old` with `now` of `new`. `same` tells whether they have the same source."""
    yield from _changed_values({"package": was.package}, {"package": now.package})
    sides = (old, was), (new, now)
    if not same:
        sources = (
            parse_blob(dict[str, Definition], it.source, read_blob(index.folder, it.source)) for index, it in sides
        )
        yield explain_source(*sources)
    tables = [read_table(index, kernel) for index, kernel in sides]
    before, after = (
        {variant.specialization.digest(): kernel.cubin_of(variant) for variant in table.variants}
        for (_, kernel), table in zip(sides, tables, strict=True)
    )
    counts = {"added": after.keys() - before, "removed": before.keys() - after}
    counts["with other cubins"] = {digest for digest in before.keys() & after if before[digest] != after[digest]}
    yield from (f"{len(digests)} variants {change}" for change, digests in counts.items() if digests)
    if tables[0].choices != tables[1].choices:
        yield f"autotune choices changed: {len(tables[0].choices)} -> {len(tables[1].choices)}"


def _added_and_removed(old: Mapping[str, Any], new: Mapping[str, Any], noun: str) -> Iterator[str]:
    yield from (f"{noun}{name} removed" for name in old if name not in new)
    yield from (f"{noun}{name} added" for name in new if name not in old)


def _changed_values(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in sorted({*old, *new}):
        was, now = (repr(side[key]) if side.get(key) is not None else "unset" for side in (old, new))
        if was != now:
            yield f"{key} {was} -> {now}" if len(was + now) < 160 else f"{key} changed"


def _op_changes(before: TargetEntry, after: TargetEntry, name: str, other_toolchain: bool) -> Iterator[str]:
    old, new = before.ops[name], after.ops[name]
    causes = list(_changed_values(_causes(old), _causes(new)))
    yield from causes
    yield from (f"buckets: {edit}" for edit in _changed_values(_sizes(old), _sizes(new)))
    was, now = _contents(before, old), _contents(after, new)
    shared = [sizes for sizes in now if sizes in was]
    changed = Counter(kind for at in shared for kind in was[at] | now[at] if was[at].get(kind) != now[at].get(kind))
    why = "the changes above" if causes else "the toolchain" if other_toolchain else "the kernel's code"
    if retuned := list(_tuning_changes(old, new)):
        yield from retuned
        why = "the changes above"
    for kind, count in changed.items():
        if kind == "executable" and not all(kind in side[shared[0]] for side in (was, now)):
            yield f"executables {'added' if kind in now[shared[0]] else 'removed'}, because of --lower-only"
        else:
            yield f"{kind} changed in {count} of {len(shared)} buckets, because of {why}"


def _causes(op: OpEntry) -> dict[str, Any]:
    fields = {field.name: getattr(op, field.name) for field in dataclasses.fields(op) if field.name not in _NOT_CAUSES}
    return {f"key {key}": value for key, value in fields.pop("params").items()} | fields


def _tuning_changes(old: OpEntry, new: OpEntry) -> Iterator[str]:
    was = {frozenset(variant.bucket.items()): variant.tuning for variant in old.variants}
    for variant in new.variants:
        before = was.get(frozenset(variant.bucket.items()), variant.tuning)
        if edits := ", ".join(_changed_values(before or {}, variant.tuning or {})):
            yield f"tuning at {', '.join(f'{axis}={size}' for axis, size in variant.bucket.items())}: {edits}"


def _sizes(op: OpEntry) -> dict[str, list[int]]:
    return {axis: list(sizes) for axis, sizes in (op.buckets | op.static).items()}


def _contents(entry: TargetEntry, op: OpEntry) -> dict[frozenset[tuple[str, int]], dict[str, Any]]:
    return {frozenset((each.bucket | each.static).items()): _identities(entry, op, each) for each in op.variants}


def _identities(entry: TargetEntry, op: OpEntry, variant: Variant) -> dict[str, Any]:
    """Return, for each kind of artifact in a bucket, a value that differs if that artifact does."""
    found: dict[str, Any] = {}
    if variant.plan is not None:
        plans = [op.plans[position] for position in variant.all_plans]
        launches = [launch for plan in plans for launch in plan.launches]
        found["cubins"] = [launch.kernel for launch in launches]
        found["launch plan"] = [(it.grid, it.arguments) for it in launches], [plan.scratch_bytes for plan in plans]
    if variant.export:
        found["exported module"] = variant.export
    if variant.executable:
        found["executable"] = input_key(entry, op, variant)
    return found
