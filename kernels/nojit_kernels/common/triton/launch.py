"""What the kernels' entries share."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Constants:
    """Passes an object as one `tl.constexpr`, whose attributes Triton then also takes as such."""

    source: Any

    def __getattr__(self, name: str) -> tl.constexpr:
        if name.startswith("_"):
            raise AttributeError(name)
        return tl.constexpr(getattr(self.source, name))


@triton.jit
def await_inputs(config: tl.constexpr) -> None:
    """Let the next kernel take its place on the GPU, and wait for the one before. No memory is touched sooner."""
    admit_next(config)
    await_previous(config)


@triton.jit
def await_previous(config: tl.constexpr) -> None:
    """Only wait for the kernel before."""
    if config.starts_early:
        gdc_wait()


@triton.jit
def admit_next(config: tl.constexpr) -> None:
    """Only let the next kernel start."""
    if config.starts_early:
        gdc_launch_dependents()


@triton.jit
def whole_vectors(stride: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """The same stride, which the compiler now knows to be a multiple of 16 bytes, as the loader has checked."""
    elements: tl.constexpr = 128 // pointer.dtype.element_ty.primitive_bitwidth
    return (stride // elements).to(tl.int64) * elements
