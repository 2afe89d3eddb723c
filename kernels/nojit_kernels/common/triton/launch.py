"""Helpers for kernel entry points: constants, programmatic dependent launch (PDL) and alignment hints."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Constants:
    """Wraps an object as one `tl.constexpr`, whose attributes are `tl.constexpr` too."""

    source: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self.source, name)
        return Constants(value) if is_dataclass(value) else tl.constexpr(value)


def unspecialized(*pointers: str) -> Callable[[Any], Any]:
    """Return a `triton.jit` that specializes neither on `tl.int32` parameters nor on the alignment of `pointers`."""

    def decorate(kernel: Any) -> Any:
        integers = [name for name, kind in kernel.__annotations__.items() if kind is tl.int32]
        return triton.jit(kernel, do_not_specialize=[*pointers, *integers])

    return decorate


@triton.jit
def await_inputs(config: tl.constexpr) -> None:
    """Let the next kernel launch, and wait for the previous one. Call this before touching global memory."""
    admit_next(config)
    await_previous(config)


@triton.jit
def await_previous(config: tl.constexpr) -> None:
    """Wait for the previous kernel, if `config` enables PDL."""
    if config.starts_early:
        gdc_wait()


@triton.jit
def admit_next(config: tl.constexpr) -> None:
    """Let the next kernel launch, if `config` enables PDL."""
    if config.starts_early:
        gdc_launch_dependents()


@triton.jit
def aligned_stride(stride: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """Return `stride` as a provable multiple of 16 bytes of `pointer`'s elements. The loader has checked that it is."""
    elements: tl.constexpr = 128 // pointer.dtype.element_ty.primitive_bitwidth
    return (stride // elements).to(tl.int64) * elements
