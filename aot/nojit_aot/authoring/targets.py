"""The hardware that a manifest can name."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from nojit.format.schema import suggest
from nojit.xla.chips import CHIPS, extents

# CUDA reserves this much of a multiprocessor's shared memory for each block.
_RESERVED_BYTES = 1024


class CudaArch(NamedTuple):
    """The limits of an NVIDIA architecture."""

    capability: int
    # The most that a block can opt in to, from the compute-capability tables of the CUDA programming guide.
    shared_bytes: int
    # Of the architecture's largest GPU. Launch plans use no more, which bounds their scratch.
    multiprocessors: int

    def runs_on(self, major: int, minor: int) -> bool:
        """Say whether a GPU of this compute capability runs these cubins. From sm90 on, it must match exactly."""
        found = 10 * major + minor
        return self.capability == found or (major == 8 and 80 <= self.capability < found)

    def programs_that_fit(self, shared_bytes: int) -> int:
        """Return how many programs that each use `shared_bytes` of shared memory fit on one multiprocessor."""
        return (self.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)


CUDA_ARCHS = {
    "sm80": CudaArch(80, 163 * 1024, 108),
    "sm86": CudaArch(86, 99 * 1024, 84),
    "sm89": CudaArch(89, 99 * 1024, 142),
    "sm90": CudaArch(90, 227 * 1024, 132),
    "sm100": CudaArch(100, 227 * 1024, 148),
    "sm103": CudaArch(103, 227 * 1024, 160),
    "sm120": CudaArch(120, 99 * 1024, 188),
    "sm121": CudaArch(121, 99 * 1024, 48),
}
TARGET_NAMES = ("cpu", *(f"cuda:{arch}" for arch in CUDA_ARCHS), *(f"tpu:{chip}" for chip in CHIPS))


@dataclass(frozen=True)
class Target:
    """What a build compiles for, such as cuda:sm90 or tpu:v6e:2x2."""

    platform: str
    chip: str = ""
    # A TPU slice of several chips, such as "2x2".
    topology: str = ""

    def __str__(self) -> str:
        return ":".join(filter(None, (self.platform, self.chip, self.topology)))


def parse_target(name: str) -> Target:
    """Return the target that a manifest calls `name`, or raise `ValueError`."""
    single = re.sub(r"^(tpu:\w+):[1-9]\d?(x[1-9]\d?){1,2}\Z", r"\1", name)
    if single not in TARGET_NAMES:
        raise ValueError(f"unknown target {name!r}; {suggest(name, TARGET_NAMES)}")
    target = Target(*name.split(":"))
    if target.topology and not (chip := CHIPS[target.chip]).has_slice(extents(target.topology)):
        known = ", ".join([*chip.slices, *chip.larger_slices, *["or more 4x4x4 cubes"] * (chip.axes == 3)])
        raise ValueError(f"unknown target {name!r}; the slices of a {target.chip} are {known}")
    return target
