"""Build a recording: every variant that was recorded, and fallbacks for launches that were not."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nojit.cuda.cubin import machine_code_digest
from nojit.format.blobs import Blob, describe
from nojit.format.plan import Kernel, TensorMap
from nojit.format.recorded import (
    BuiltVariant,
    Recorded,
    RecordedKernel,
    Specialization,
    VariantKind,
    VariantTable,
    is_integer,
    without_hint,
)
from nojit.format.schema import decode, encode
from nojit.triton.names import names_by_source
from nojit_aot.authoring.targets import Target
from nojit_aot.build.builder import Builder
from nojit_aot.build.jobs import BuildJob
from nojit_aot.errors import BuildError, WorkerError
from nojit_aot.spec.recording import KernelRecord, Recording

_log = logging.getLogger(__name__)


class Wanted(NamedTuple):
    """A variant to build."""

    specialization: Specialization
    kind: VariantKind
    jit_code: str | None = None


def wanted_variants(kernel: KernelRecord) -> list[Wanted]:
    """Return the recorded variants, and then each of them with fewer and fewer hints."""
    recorded = [
        Wanted(each, "recorded", code) for variant in kernel.variants for each, code in variant.specializations()
    ]
    hints: defaultdict[str, set[str]] = defaultdict(set)
    for name, text in (item for each in recorded for item in each.specialization.arguments.items()):
        if is_integer(text) or text.startswith("*"):  # an optional pointer that is None says nothing about alignment
            hints[name].add(text.removeprefix(without_hint(text)))
    # An integer can vary and keep its hint, as a row's stride does. So the first fallback drops only hints that varied.
    tiers: list[tuple[VariantKind, Callable[[str, str], bool]]] = [
        ("varied", lambda name, text: len(hints[name]) > 1),
        ("varied", lambda name, text: len(hints[name]) > 1 or (is_integer(text) and name not in (kernel.steady or {}))),
        ("no integer hints", lambda name, text: is_integer(text)),
        ("general", lambda name, text: True),
    ]
    wanted: dict[str, Wanted] = {}
    for each in sorted(recorded, key=lambda each: each.jit_code is None):
        wanted.setdefault(each.specialization.digest(), each)
    for kind, drops in tiers:
        for original, *_ in recorded:
            arguments = {k: without_hint(it) if drops(k, it) else it for k, it in original.arguments.items()}
            fallback = replace(original, arguments=arguments)
            wanted.setdefault(fallback.digest(), Wanted(fallback, kind))
    return [each for _, each in sorted(wanted.items())]


class RecordingBuild:
    """Merges the recordings of one target, and builds their variants."""

    def __init__(self, recordings: Sequence[Recording], builder: Builder) -> None:
        toolchain = recordings[0].toolchain
        assert toolchain is not None
        self._toolchain, self._builder = toolchain, builder
        self.target, origins = recordings[0].target(), ", ".join(recording.origin for recording in recordings)
        self._merged = Recording(origins)
        for recording in recordings:
            for kernel in recording.kernels.values():
                self._merged.add(recording.toolchain or toolchain, kernel)
        self.check = builder.jobs.job(origins, self.target, "recorded:check_toolchain", (toolchain,), toolchain)
        self._variants = {
            digest: [(each, self._compile(kernel, each)) for each in wanted_variants(kernel)]
            for digest, kernel in sorted(self._merged.kernels.items())
        }

    def compiles(self) -> Iterator[BuildJob]:
        """Return the compile job of every variant."""
        return (job for variants in self._variants.values() for _, job in variants)

    def entry(self) -> Recorded:
        """Assemble the compiled variants, or raise the error of a recorded one that failed."""
        return Recorded(self._toolchain, {digest: self._kernel(digest) for digest in self._variants})

    def _compile(self, kernel: KernelRecord, wanted: Wanted) -> BuildJob:
        required = wanted.kind == "recorded"
        # Sorted, so that the order of a file's keys does not change the job's key.
        parts = (dict(sorted(it.items())) for it in (wanted.specialization.arguments, wanted.specialization.options))
        arguments = _source(kernel), Specialization(*parts), self._toolchain.arch, required
        subject = f"{kernel.name} for {self.target} ({wanted.kind} variant {wanted.specialization.digest()[:8]})"
        job = self._builder.jobs.job(subject, self.target, "recorded:compile", arguments, (arguments, self._toolchain))
        return replace(job, optional=not required)

    def _kernel(self, digest: str) -> RecordedKernel:
        kernel, cubins, variants = self._merged.kernels[digest], dict[Kernel, int](), []
        for (specialization, kind, jit_code), job in self._variants[digest]:
            try:
                facts, cubin = self._builder.runner[job]
            except WorkerError as error:
                if not job.optional:
                    raise
                _log.warning("%s. This fallback is left out.", str(error).partition("\n")[0])
                continue
            if jit_code not in (None, cubin and machine_code_digest(cubin)):
                raise BuildError(
                    f"{job.label}: its machine code is not what the JIT made when it was recorded. Build with the same "
                    f"ptxas, and record again after editing a source. To accept it, remove the `jit_code` {jit_code}."
                )
            if facts:
                position = cubins.setdefault(decode(Kernel, facts["kernel"]), len(cubins))
                unread, maps = tuple(facts["unread"]), decode(tuple[TensorMap, ...], facts["tensor_maps"])
                variants.append(
                    BuiltVariant(specialization, kind, position, facts["parameters"], unread, maps, jit_code)
                )
        names = names_by_source(kernel.definitions.values())
        table = json.dumps(encode(VariantTable(tuple(variants), tuple(kernel.choices), names)), sort_keys=True)
        return RecordedKernel(
            kernel.name, kernel.package, self._blob(_source(kernel)), self._blob(table), tuple(cubins)
        )

    def _blob(self, text: str) -> Blob:
        self._builder.runner.contents[blob := describe(text.encode())] = text.encode()
        return blob


def recording_builds(recordings: Iterable[Recording], builder: Builder) -> list[RecordingBuild]:
    """Group the recordings by target."""
    groups: defaultdict[Target, list[Recording]] = defaultdict(list)
    for recording in recordings:
        groups[recording.target()].append(recording)
    return [RecordingBuild(group, builder) for group in groups.values()]


def _source(kernel: KernelRecord) -> str:
    """Return its definitions as JSON, the kernel first."""
    first, *others = kernel.definitions
    ordered = {name: encode(kernel.definitions[name]) for name in (first, *sorted(others))}
    return json.dumps({name: json.loads(json.dumps(it, sort_keys=True)) for name, it in ordered.items()})
