"""The hardware that a manifest can name."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from nojit.format.schema import suggest
from nojit.xla.chips import CHIPS


class CudaArch(NamedTuple):
    capability: int
    # The most that a block can opt in to, from the compute-capability tables of the CUDA programming guide.
    shared_bytes: int
    # Of the architecture's largest product. Plans use no more, which bounds their scratch.
    multiprocessors: int


CUDA_ARCHS = {
    "sm80": CudaArch(80, 163 * 1024, 108),
    "sm89": CudaArch(89, 99 * 1024, 142),
    "sm90": CudaArch(90, 227 * 1024, 132),
    "sm100": CudaArch(100, 227 * 1024, 148),
    "sm120": CudaArch(120, 99 * 1024, 188),
}
TARGET_NAMES = ("cpu", *(f"cuda:{arch}" for arch in CUDA_ARCHS), *(f"tpu:{chip}" for chip in CHIPS))


@dataclass(frozen=True)
class Target:
    platform: str
    chip: str = ""
    # A TPU slice of several chips, such as "2x2".
    topology: str = ""

    def __str__(self) -> str:
        return ":".join(filter(None, (self.platform, self.chip, self.topology)))


def parse_target(name: str) -> Target:
    single = re.sub(r"^(tpu:\w+):[1-9]\d?(x[1-9]\d?){1,2}\Z", r"\1", name)
    if single not in TARGET_NAMES:
        raise ValueError(f"unknown target {name!r}; {suggest(name, TARGET_NAMES)}")
    return Target(*name.split(":"))
