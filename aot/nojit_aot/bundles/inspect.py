"""`nojit inspect`: what a bundle holds."""

import sys
from collections.abc import Iterator
from typing import Any

from rich import box, filesize
from rich.table import Table
from rich.text import Text

from nojit.binding import scalar_bounds
from nojit.cuda.compatibility import oldest_driver
from nojit.errors import CorruptBundleError
from nojit.format.blobs import Blob, read_blob
from nojit.format.expr import evaluate
from nojit.format.index import Index, OpEntry, TargetEntry, Variant
from nojit.format.plan import MULTIPROCESSORS, Kernel
from nojit.format.recorded import Recorded, RecordedKernel, VariantTable, parse_blob
from nojit.format.schema import encode
from nojit.format.stage import capacity_name
from nojit.runtime import PLATFORMS, Options, find_runtime, platform_of
from nojit_aot.files import digest_of


def as_json(index: Index) -> dict[str, Any]:
    """Describe the bundle of `index`, as `--json` prints it."""
    artifacts = [
        {
            "op": name,
            "target": target,
            "bucket": variant.bucket,
            "static": variant.static,
            "kind": kind,
            "path": blob.path,
            "sha256": blob.sha256,
            "bytes": blob.bytes,
            "key": input_key(entry, op, variant) if kind == "executable" else blob.sha256,
            "scratch_bytes": scratch_bytes(op, variant),
            **(_resources(kernels[blob]) if kind == "cubin" else {}),
        }
        for target, entry in index.items()
        for name, op in entry.ops.items()
        for kernels in [_kernels(op)]
        for variant in op.variants
        for kind, blob in op.artifacts(variant)
    ]
    artifacts += [
        {
            "op": recorded.name,
            "package": recorded.package,
            "target": target,
            "kind": "cubin",
            "variant": variant.kind,
            **encode(variant.specialization),
            "path": kernel.cubin.path,
            "sha256": kernel.cubin.sha256,
            "bytes": kernel.cubin.bytes,
            "key": kernel.cubin.sha256,
            **_resources(kernel),
        }
        for target, entry in index.items()
        for recorded in entry.recorded_kernels().values()
        for variant in read_table(index, recorded).variants
        for kernel in [recorded.cubin_of(variant)]
    ]
    refusals = {target: refusal(index, target) for target in index}
    targets = {
        target: {"runs_here": reason is None, "reason": reason, "built_with": index[target].built_with}
        | _requirements(index[target])
        for target, reason in refusals.items()
    }
    return {"digest": index.digest, "targets": targets, "artifacts": artifacts}


def _requirements(entry: TargetEntry) -> dict[str, Any]:
    driver = {"oldest_driver": oldest} if (oldest := oldest_driver(entry.fingerprint)) else {}
    return driver | ({"recorded_with": encode(entry.recorded.toolchain)} if entry.recorded else {})


def read_table(index: Index, kernel: RecordedKernel) -> VariantTable:
    """Read the variants and autotune choices of a recorded `kernel` from the bundle of `index`."""
    return parse_blob(VariantTable, kernel.table, read_blob(index.folder, kernel.table))


def refusal(index: Index, target: str) -> str | None:
    """Say why `nojit.load` would refuse `target` on this machine, or return None. No artifact is read."""
    if (platform := platform_of(target)) not in PLATFORMS:
        return f"this nojit does not know the platform {platform!r}; upgrade it"
    runtime = find_runtime(platform, Options())
    return runtime if isinstance(runtime, str) else runtime.refusal(target, index[target])


def input_key(entry: TargetEntry, op: OpEntry, variant: Variant) -> str:
    """Hash the inputs of `variant`'s executable. Its own bytes cannot identify it, as they differ between compiles."""
    return digest_of(encode(variant.export), encode(op.signature), entry.fingerprint)


def printable(text: str) -> str:
    """Escape the control characters in `text`, so that an untrusted index cannot send them to the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def as_tables(index: Index) -> Iterator[Table | Text]:
    """Describe the bundle of `index` as text and tables for a terminal."""
    for target, entry in index.items():
        facts = ", ".join(f"{key} {value}" for key, value in entry.fingerprint.items() if len(value) < 80)
        size = filesize.decimal(sum(blob.bytes for blob in entry.blobs()))
        yield Text.assemble((printable(target), "bold"), f": {size}; {printable(facts)}")
        if entry.built_with:
            versions = ", ".join(f"{name} {version}" for name, version in entry.built_with.items())
            yield Text(f"  It was built with {printable(versions)}.")
        if oldest := oldest_driver(entry.fingerprint):
            yield Text(f"  It needs a driver for CUDA {oldest} or newer.")
        reason = refusal(index, target)
        status = "  This machine can run it." if reason is None else f"  This machine cannot run it: {reason}"
        yield Text(printable(status), "green" if reason is None else "yellow")
        for name, op in entry.ops.items():
            yield _op_table(name, op)
            if op.plans:
                yield _kernel_table(op)
        if entry.recorded:
            yield _recorded_table(index, entry.recorded)
    yield Text(f"digest {index.digest}")


def scratch_bytes(op: OpEntry, variant: Variant) -> int | None:
    """Return the most scratch that a CUDA call in `variant`'s bucket allocates. None on XLA, or if it is unbounded."""
    if variant.plan is None:
        return None
    # Any large number will do, since a launch plan caps the multiprocessors at its architecture's maximum.
    largest: dict[str, Any] = {MULTIPROCESSORS: sys.maxsize}
    largest |= {axis: bound for axis, bound in variant.bucket.items() if not _is_open(op, axis, bound)}
    try:
        largest |= {scalar.name: scalar_bounds(scalar, largest)[1] for scalar in op.signature.scalars}
        largest |= {capacity_name(axis): largest[axis] for axis in variant.bucket if axis in largest}
        return max(int(evaluate(op.plans[plan].scratch_bytes, largest)) for plan in variant.all_plans)
    except CorruptBundleError:
        return None


def _is_open(op: OpEntry, axis: str, bound: int) -> bool:
    return axis in op.open_ended and bound == op.buckets[axis][-1]


def _op_table(name: str, op: OpEntry) -> Table:
    table = Table(title=Text(printable(f"  {name} ({op.kernel})")), title_justify="left", box=box.SIMPLE_HEAD)
    for heading in (*op.buckets, *op.static, "artifacts", "size", *(["scratch"] if op.plans else [])):
        table.add_column(Text(printable(heading)), justify="right")
    for variant in op.variants:
        artifacts = list(op.artifacts(variant))
        kinds = [kind for kind, _ in artifacts]
        cells = [f"{size}{'+' * _is_open(op, axis, size)}" for axis, size in (variant.bucket | variant.static).items()]
        cells.append(f"{len(kinds)} × cubin" if op.plans else ", ".join(kinds))  # noqa: RUF001
        cells.append(filesize.decimal(sum(blob.bytes for _, blob in artifacts)))
        if op.plans:
            scratch = scratch_bytes(op, variant)
            cells.append("unbounded" if scratch is None else filesize.decimal(scratch))
        table.add_row(*cells)
    return table


def _recorded_table(index: Index, recorded: Recorded) -> Table:
    settings = "".join(f", {name}={value}" for name, value in recorded.toolchain.variables.items())
    title = Text(printable(f"  kernels recorded with Triton {recorded.toolchain.triton}{settings}"))
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in ("kernel", "package"):
        table.add_column(heading, overflow="fold")
    for heading in ("recorded", "fallbacks", "tuned keys", "size", "spills, B"):
        table.add_column(heading, justify="right")
    for kernel in sorted(recorded.kernels.values(), key=lambda kernel: kernel.name):
        variants, choices = (found := read_table(index, kernel)).variants, found.choices
        own = [kernel.cubin_of(variant) for variant in variants if variant.kind == "recorded"]
        size, spills = sum(each.cubin.bytes for each in kernel.cubins), max((it.spill_bytes for it in own), default=0)
        figures = len(own), len(variants) - len(own), len(choices), filesize.decimal(size), spills
        table.add_row(Text(printable(kernel.name)), Text(printable(kernel.package)), *map(str, figures))
    return table


def _kernels(op: OpEntry) -> dict[Blob, Kernel]:
    return {launch.kernel.cubin: launch.kernel for plan in op.plans for launch in plan.launches}


def _resources(kernel: Kernel) -> dict[str, Any]:
    facts = ("threads", "registers", "spill_bytes", "shared_bytes")
    return {"kernel": kernel.name} | {fact: getattr(kernel, fact) for fact in facts}


def _kernel_table(op: OpEntry) -> Table:
    table = Table("kernel", "cubin", box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in ("size", "threads", "registers", "spills, B", "shared, B"):
        table.add_column(heading, justify="right")
    for cubin, kernel in _kernels(op).items():
        name, *figures = _resources(kernel).values()
        table.add_row(Text(printable(name)), cubin.sha256[:8], filesize.decimal(cubin.bytes), *map(str, figures))
    return table
