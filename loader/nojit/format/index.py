"""Read and write `index.json`, which holds everything in a bundle except its blobs."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from nojit.errors import CorruptBundleError, IncompatibleBundleError
from nojit.format.blobs import Blob, read_file
from nojit.format.plan import Kernel, Plan
from nojit.format.recorded import Recorded, RecordedKernel
from nojit.format.schema import Count, SchemaError, decode, encode
from nojit.format.signature import Array, Signature
from nojit.format.stage import Stage

INDEX_NAME = "index.json"
FORMAT = 2
MAX_INDEX_BYTES = 1 << 27
# An index begins with this, which holds the SHA-256 of all that follows it. Format 1 has no checksum.
_HEAD = b'{"format":2,"checksum":"%s",'

Kind = Literal["cubin", "executable", "export"]


@dataclass(frozen=True)
class Variant:
    """What to run for one bucket: a launch plan on CUDA, an executable and its exported module on XLA."""

    bucket: dict[str, Count]
    # Sizes that a call must match exactly, such as `num_pages` on XLA.
    static: dict[str, Count] = field(default_factory=dict)
    # A position in the op's `plans`, which buckets share.
    plan: int | None = None
    executable: Blob | None = None
    export: Blob | None = None
    # The knobs that the launch plan was built with, where they are not the op's defaults.
    tuning: dict[str, int] | None = None
    # The plans of `schedule` and of a layer, if the op's stage has a state.
    stage_plans: tuple[int, ...] = ()

    @property
    def all_plans(self) -> tuple[int, ...]:
        return () if self.plan is None else (self.plan, *self.stage_plans)


@dataclass(frozen=True)
class OpEntry:
    """One op, as it was built for one target."""

    kernel: str
    # The manifest's keys, defaults filled in.
    params: dict[str, Any]
    signature: Signature
    # Each axis's bounds, ascending.
    buckets: dict[str, tuple[Count, ...]]
    # Where the manifest gives each axis and each static size, for messages.
    origins: dict[str, str]
    # One for each combination of `buckets` and `static`.
    variants: tuple[Variant, ...]
    static: dict[str, tuple[Count, ...]] = field(default_factory=dict)
    plans: tuple[Plan, ...] = ()
    # CUDA: the axes whose last bucket also serves every larger size.
    open_ended: tuple[str, ...] = ()
    stage: Stage | None = None

    def __post_init__(self) -> None:
        axes = self.buckets | self.static
        if any(not sizes or list(sizes) != sorted(set(sizes)) for sizes in axes.values()):
            raise SchemaError("buckets", "expected ascending sizes for each axis")
        if self.origins.keys() != axes.keys():
            raise SchemaError("origins", "expected one for each axis")
        found = {tuple(map((variant.bucket | variant.static).get, axes)) for variant in self.variants}
        count = math.prod(map(len, axes.values()))
        if len(self.variants) != count or found != set(itertools.product(*axes.values())):
            raise SchemaError("variants", "expected one for each combination of sizes")
        if any(not 0 <= plan < len(self.plans) for variant in self.variants for plan in variant.all_plans):
            raise SchemaError("variants", "a launch plan is missing")
        if self.open_ended and not (self.plans and {*self.open_ended} <= self.buckets.keys()):
            raise SchemaError("open_ended", "expected axes of an op that has launch plans")
        check_signature(self.signature, axes)
        if self.stage and not {*self.stage.arrays} <= {array.name for array in self.signature.inputs}:
            raise SchemaError("stage", "expected the names of arrays that the op takes")
        if any(len(variant.stage_plans) != (2 if self.stage and self.stage.state else 0) for variant in self.variants):
            raise SchemaError("variants", "expected two stage plans if the op's stage has a state, and otherwise none")

    def kernels(self) -> list[Kernel]:
        """Return the distinct kernels that the op's launch plans use."""
        return list(dict.fromkeys(launch.kernel for plan in self.plans for launch in plan.launches))

    def artifacts(self, variant: Variant) -> Iterator[tuple[Kind, Blob]]:
        """Yield the kind and the blob of each of `variant`'s artifacts."""
        launches = (launch for plan in variant.all_plans for launch in self.plans[plan].launches)
        for cubin in dict.fromkeys(launch.kernel.cubin for launch in launches):
            yield "cubin", cubin
        if variant.executable:
            yield "executable", variant.executable
        if variant.export:
            yield "export", variant.export


def check_signature(signature: Signature, axes: Mapping[str, object]) -> None:
    """Raise `SchemaError` if `signature` contradicts itself, or no argument gives the size of one of `axes`."""
    names = [array.name for array in signature.arrays] + [scalar.name for scalar in signature.scalars]
    if not signature.results or len(set(names)) < len(names):
        raise SchemaError("signature", "expected a result, and arguments with distinct names")
    sizes = {size for array in signature.inputs for size in array.shape}
    for axis in axes.keys() - sizes - {scalar.name for scalar in signature.scalars}:
        raise SchemaError("signature", f"no argument gives the size of the axis {axis!r}")
    for array in (*signature.arrays, *signature.results):
        if array.split is not None and not 0 <= array.split < len(array.shape):
            raise SchemaError("signature", f"{array.name} has no dimension {array.split} to split")
        if len(array.partition or ()) > len(array.shape):
            raise SchemaError("signature", f"{array.name} has fewer dimensions than its partition {array.partition}")
        if not _can_pad(array):
            raise SchemaError("signature", f"{array.name} cannot be padded with {array.pad}")
    for name in {rule.array for rule in signature.rules} - {array.name for array in signature.inputs}:
        raise SchemaError("signature", f"a rule is about {name!r}, which is not an argument")


def _can_pad(array: Array) -> bool:
    if "int" not in array.dtype:
        return type(array.pad) is float or abs(array.pad) < 2**63
    count = 2 ** int(array.dtype.rpartition("int")[2])
    low = 0 if array.dtype.startswith("u") else -count // 2
    return bool(low <= array.pad < low + count)


@dataclass(frozen=True)
class TargetEntry:
    """The ops and recorded kernels that were built for one target."""

    # The toolchain and hardware that the artifacts were built with and for.
    fingerprint: dict[str, str]
    ops: dict[str, OpEntry]
    recorded: Recorded | None = None
    # The versions of nojit, the compilers and the ops' packages. Older bundles have none, and the loader checks none.
    built_with: dict[str, str] | None = None

    def kernels(self) -> list[Kernel]:
        """Return the CUDA kernels of all ops and recordings."""
        of_ops = [kernel for op in self.ops.values() for kernel in op.kernels()]
        return of_ops + [kernel for each in self.recorded_kernels().values() for kernel in each.cubins]

    def recorded_kernels(self) -> dict[str, RecordedKernel]:
        """Return the recorded kernels, by the digest of their source."""
        return self.recorded.kernels if self.recorded else {}

    def is_lowered_only(self) -> bool:
        """Tell whether some bucket has an exported module but no executable."""
        return any(variant.export and not variant.executable for op in self.ops.values() for variant in op.variants)

    def blobs(self) -> set[Blob]:
        """Return every blob that the target needs."""
        blobs = {blob for op in self.ops.values() for variant in op.variants for _, blob in op.artifacts(variant)}
        for each in self.recorded_kernels().values():
            blobs |= {each.source, each.table, *(kernel.cubin for kernel in each.cubins)}
        return blobs


class Index(Mapping[str, TargetEntry]):
    """The targets of a bundle. Each is decoded when it is asked for, so a server decodes only its own."""

    def __init__(self, folder: Path, expected_digest: str | None = None) -> None:
        """Read the index in `folder`. If `expected_digest` is given, refuse an index with any other."""
        self.folder, self._path = folder, folder / INDEX_NAME
        content, status = read_file(self._path, MAX_INDEX_BYTES)
        # Changes whenever a build replaces the index, even with the content of an earlier one.
        self.edition = status.st_ino, status.st_mtime_ns
        # The index holds the hash of every blob, so its own hash pins the whole bundle.
        self.digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        if expected_digest not in (None, self.digest):
            raise CorruptBundleError(f"{self._path}: expected the digest {expected_digest}, found {self.digest}")
        try:
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise CorruptBundleError(f"{self._path}: not JSON: {error}") from None
        match document:
            case {"format": int(version)} if version > FORMAT:
                raise IncompatibleBundleError(
                    f"{self._path}: built in format {version}, and this nojit reads up to {FORMAT}; upgrade nojit"
                )
            case {"format": int(version), "targets": dict(targets), **others} if version == 1 and not others:
                self._targets: dict[str, object] = targets
            case {"format": int(version), "targets": dict(targets)} if version == FORMAT:
                if content.rstrip() != _with_checksum(content.rstrip()[len(_HEAD % bytes(64)) :]):
                    raise CorruptBundleError(
                        f"{self._path}: it does not match its checksum, so it was damaged, edited or reformatted; "
                        "build or copy the bundle again"
                    )
                self._targets = targets
            case _:
                raise CorruptBundleError(f"{self._path}: not the index of a nojit bundle")

    def __getitem__(self, target: str) -> TargetEntry:
        try:
            return decode(TargetEntry, self._targets[target])
        except SchemaError as error:
            raise CorruptBundleError(f"{self._path}: {error.under(target)}") from None

    def __contains__(self, target: object) -> bool:
        return target in self._targets

    def __iter__(self) -> Iterator[str]:
        return iter(self._targets)

    def __len__(self) -> int:
        return len(self._targets)


def dump_index(targets: Mapping[str, TargetEntry]) -> bytes:
    """Return the content of the `index.json` that holds `targets`."""
    document = json.dumps({"targets": encode(dict(sorted(targets.items())))}, separators=(",", ":"))
    return _with_checksum(document.removeprefix("{").encode()) + b"\n"


def _with_checksum(rest: bytes) -> bytes:
    return _HEAD % hashlib.sha256(rest).hexdigest().encode() + rest
