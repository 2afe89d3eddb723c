"""Open a bundle: choose its target, check its blobs and load its ops."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from nojit.errors import CorruptBundleError, IncompatibleBundleError, UnknownOpError
from nojit.format.blobs import Blob, read_blob
from nojit.format.index import Index, TargetEntry
from nojit.format.schema import suggest
from nojit.installed import find_bundle
from nojit.op import LoadedOp
from nojit.runtime import PLATFORMS, Options, Runtime, find_runtime, platform_of

if TYPE_CHECKING:
    from nojit.cuda.runtime import CudaRuntime
    from nojit.triton.serving import TritonServing


class Bundle(Mapping[str, LoadedOp]):
    """The ops of one target, by name. All files are in memory, so the folder may change or be removed."""

    def __init__(self, loaded: "LoadedTarget", ops: dict[str, LoadedOp]) -> None:
        self.target, self.digest, self._ops = loaded.name, loaded.index_.digest, ops
        self._entry, self._blobs, self._runtime = loaded.entry, loaded.blobs, loaded.runtime

    def serve_triton(
        self, strict: bool = False, *, exact: bool = False, misses: str | os.PathLike[str] | None = None
    ) -> "TritonServing":
        """Serve this process's Triton launches from the bundle's recorded kernels, as `nojit run` does.

        Args:
            strict: raise `NoBucketError` for a launch that was not built, instead of letting Triton compile it.
            exact: serve a launch only from the variant that the JIT would have compiled for it.
            misses: a file to append misses to, for `nojit record --merge`.
        """
        if self._entry.recorded is None:
            raise IncompatibleBundleError(f"the bundle has no recorded kernels for {self.target}; see `nojit record`")
        from nojit.triton import triton_private
        from nojit.triton.serving import TritonServing

        recorded = self._entry.recorded.toolchain
        # Check only Triton's version now. The program may still change its GPU and variables before the first launch.
        if mismatch := recorded.mismatch(replace(recorded, triton=triton_private.toolchain(recorded.arch).triton)):
            raise IncompatibleBundleError(f"the bundle's kernels were {mismatch}")
        return TritonServing(
            lambda: (self._entry, self._blobs), strict, exact, Path(misses).absolute() if misses else None
        )

    def preload(self) -> None:
        """Put the artifacts of every op and recorded kernel on the device now, so that no request waits for a load."""
        for op in self._ops.values():
            op.preload()
        if platform_of(self.target) == "cuda":
            cast("CudaRuntime", self._runtime).preload_recorded(self._entry, self._blobs)

    def stats(self) -> dict[str, Any]:
        """Return each op's hits, padding, misses and call sizes. Save the result as JSON for `nojit plan`."""
        from nojit.stats import FORMAT

        ops = {name: op.stats() for name, op in self._ops.items()}
        return {"format": FORMAT, "target": self.target, "digest": self.digest, "ops": ops}

    def __getitem__(self, name: str) -> LoadedOp:
        if name not in self._ops:
            raise UnknownOpError(f"the bundle has no op {name!r} for {self.target}; {suggest(str(name), self._ops)}")
        return self._ops[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ops)

    def __len__(self) -> int:
        return len(self._ops)

    def __repr__(self) -> str:
        return f"<Bundle for {self.target}: {', '.join(self._ops)}>"


def load(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    device: Any = None,
    digest: str | None = None,
    check: bool = False,
    allow_compile: bool = False,
) -> Bundle:
    """Open the bundle in the folder `path`, or in the installed wheel of that name.

    Args:
        target: a target such as "cuda:sm90", or a platform such as "cpu". By default, the best for this machine.
        device: the one device to run on: an index, "cuda:1", or a torch or JAX device.
        digest: refuse any bundle but the one with this digest, as `nojit inspect` prints it.
        check: also check the values in index arrays on every call, which waits for the device.
        allow_compile: on `tpu` and `cpu`, compile the exported modules if the executables are missing or do not fit.
    """
    folder = find_bundle(path)
    loaded = read_target(folder, target, digest, Options(device, check, allow_compile))
    index, target, entry, runtime, blobs = loaded
    ops = {name: runtime.open(target, name, op, blobs) for name, op in entry.ops.items()}
    from nojit.log import logger  # imported late, when a framework has already imported `logging`

    logger.info("loaded %s from %s for %s, of %s (%s)", ", ".join(ops), folder, target, ", ".join(index), index.digest)
    return Bundle(loaded, ops)


class LoadedTarget(NamedTuple):
    """The chosen target of a bundle, with its blobs in memory."""

    index_: Index
    name: str
    entry: TargetEntry
    runtime: Runtime
    blobs: dict[Blob, bytes]


def read_target(folder: Path, wanted: str | None, digest: str | None, options: Options) -> LoadedTarget:
    """Choose a target of the bundle in `folder`, and read and check its blobs. The other arguments are `load`'s."""
    index = Index(folder, digest)
    while True:
        name, entry, runtime = choose_target(index, wanted, options)
        try:
            return LoadedTarget(index, name, entry, runtime, {blob: read_blob(folder, blob) for blob in entry.blobs()})
        except CorruptBundleError:
            # A build may have replaced the bundle meanwhile, and removed the old blobs. If so, start again.
            stale, index = index, Index(folder, digest)
            if index.edition == stale.edition:
                raise


def choose_target(index: Index, wanted: str | None, options: Options) -> tuple[str, TargetEntry, Runtime]:
    """Return the best target of `index` that this machine can run. `wanted` may name a target or a platform."""
    refusals: dict[str, str] = {}
    for platform in PLATFORMS:
        # Descending, so that sm89 is tried before sm80, which also runs there.
        targets = sorted(t for t in index if platform_of(t) == platform and wanted in (None, platform, t))[::-1]
        if not targets:
            continue
        runtime = find_runtime(platform, options)
        if isinstance(runtime, str):
            refusals |= dict.fromkeys(targets, runtime)
            continue
        for target in targets:
            entry = index[target]
            if (refusal := runtime.refusal(target, entry)) is None:
                return target, entry, runtime
            refusals[target] = refusal
        break  # If an accelerator cannot run its target, report that instead of falling back to the CPU.
    if not refusals:
        raise IncompatibleBundleError(
            f"the bundle was built for {', '.join(index) or 'no target'}, not for {wanted or 'this machine'}; "
            "add the target to the manifest and build again"
        )
    reasons = "".join(f"\n  {target}: {refusal}" for target, refusal in refusals.items())
    raise IncompatibleBundleError(f"this machine cannot run the bundle, built for {', '.join(index)}:{reasons}")
