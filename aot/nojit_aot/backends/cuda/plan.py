"""A plan before its kernels are compiled. Joining the two needs no Triton."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nojit.format.expr import Expr
from nojit.format.plan import SCRATCH, Argument, Kernel, Launch, Plan
from nojit_aot.authoring.symbolic import Size, cdiv, expr_of, size_of

SCRATCH_ALIGN = 256
# Triton appends two pointers to every kernel: its global scratch and its profile scratch.
HIDDEN_ARGUMENTS = (Argument("ptr"), Argument("ptr"))


@dataclass(frozen=True)
class CompiledKernel:
    kernel: Kernel
    cubin: bytes


@dataclass(frozen=True)
class DraftLaunch:
    # Equal for launches that compile to the same cubin.
    key: str
    grid: tuple[Expr, ...]
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Draft:
    launches: tuple[DraftLaunch, ...]
    scratch_bytes: Expr

    def finish(self, kernels: Sequence[Kernel]) -> Plan:
        """Make the launch plan, given the compiled kernel of each launch."""
        launches, scratch_bytes = [], size_of(self.scratch_bytes)
        for draft, kernel in zip(self.launches, kernels, strict=True):
            hidden = HIDDEN_ARGUMENTS
            if kernel.scratch_bytes:
                hidden = Argument("ptr", expr_of(scratch_bytes), SCRATCH), HIDDEN_ARGUMENTS[1]
                scratch_bytes += aligned(math.prod(map(size_of, draft.grid)) * kernel.scratch_bytes)
            launches.append(Launch(kernel, draft.grid, draft.arguments + hidden))
        return Plan(tuple(launches), expr_of(scratch_bytes))


def aligned(size: Size) -> Size:
    """The bytes that a part of the scratch takes."""
    return cdiv(size, SCRATCH_ALIGN) * SCRATCH_ALIGN
