"""A launch plan before its kernels are compiled. Joining the two needs no Triton."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from nojit.format.expr import Expr
from nojit.format.plan import SCRATCH, Argument, Check, Descriptor, Kernel, Launch, Plan, TensorMap
from nojit_aot.authoring.symbolic import Size, cdiv, expr_of, size_of

SCRATCH_ALIGN = 256
# Triton appends two pointers to every kernel: its global scratch and its profile scratch.
HIDDEN_ARGUMENTS = (Argument("ptr"), Argument("ptr"))


@dataclass(frozen=True)
class CompiledKernel:
    kernel: Kernel
    # One for each tensor descriptor, if the kernel uses TMA.
    tensor_maps: tuple[TensorMap, ...] = ()


@dataclass(frozen=True)
class DraftLaunch:
    # Equal for launches that compile to the same cubin.
    key: str
    # In programs.
    grid: tuple[Expr, ...]
    # A tensor descriptor is one "tensor_map" here. Its other parameters depend on how it compiles.
    arguments: tuple[Argument, ...]
    descriptors: tuple[Descriptor, ...] = field(default=(), repr=False)

    def parameters(self, uses_tma: bool) -> list[Argument]:
        """Return an argument for each parameter of the cubin, except the hidden ones."""
        descriptors, parameters = iter(self.descriptors), []
        for argument in self.arguments:
            is_descriptor = argument.type == "tensor_map"
            parameters += _descriptor_parameters(argument, next(descriptors), uses_tma) if is_descriptor else [argument]
        return parameters


@dataclass(frozen=True)
class Draft:
    launches: tuple[DraftLaunch, ...]
    scratch_bytes: Expr
    checks: tuple[Check, ...] = field(default=(), repr=False)

    def identity(self) -> tuple[object, ...]:
        """Return what a tuning's stamp hashes. Existing tunings stay valid only while its `repr` does not change."""
        return self, *(descriptor for launch in self.launches for descriptor in launch.descriptors)

    def finish(self, kernels: Sequence[CompiledKernel]) -> Plan:
        """Make the launch plan, given the compiled kernel of each launch."""
        launches, scratch_bytes = [], size_of(self.scratch_bytes)
        for draft, compiled in zip(self.launches, kernels, strict=True):
            kernel, maps, hidden = compiled.kernel, compiled.tensor_maps, HIDDEN_ARGUMENTS
            blocks = expr_of(size_of(draft.grid[0]) * kernel.cluster_size), *draft.grid[1:]
            if kernel.scratch_bytes:
                hidden = Argument("ptr", expr_of(scratch_bytes), SCRATCH), HIDDEN_ARGUMENTS[1]
                scratch_bytes += aligned(math.prod(map(size_of, blocks)) * kernel.scratch_bytes)
            arguments = *draft.parameters(bool(maps)), *hidden
            launches.append(Launch(kernel, blocks, arguments, draft.descriptors if maps else (), maps))
        return Plan(tuple(launches), expr_of(scratch_bytes), self.checks)


def aligned(size: Size) -> Size:
    """Round `size`, in bytes, up to the alignment of the arrays in the scratch."""
    return cdiv(size, SCRATCH_ALIGN) * SCRATCH_ALIGN


def _descriptor_parameters(tensor_map: Argument, descriptor: Descriptor, uses_tma: bool) -> list[Argument]:
    """Without TMA, Triton passes the fields of the descriptor in place of a map."""
    strides = [Argument("i64", stride) for stride in descriptor.strides]
    sizes = [*(Argument("i32", size) for size in descriptor.shape), *strides]
    if uses_tma:
        return [tensor_map, *sizes]
    flags = [Argument("u1", int(it)) for it in (descriptor.pads_with_nan, descriptor.rounds_to_tf32) if it is not None]
    shape = [Argument("i64", size) for size in descriptor.shape]
    return [Argument("ptr", descriptor.offset, descriptor.base), *shape, *strides, *flags, *sizes]
