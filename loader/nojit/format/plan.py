"""A launch plan: what an op's host function does on CUDA, for every size in a bucket."""

from dataclasses import dataclass
from typing import Literal

from nojit.format.blobs import Blob
from nojit.format.expr import Expr, Formula
from nojit.format.schema import Count

# Names that a launch plan may use besides the signature's. They are not identifiers, so they cannot clash.
SCRATCH = "$scratch"
MULTIPROCESSORS = "$multiprocessors"

ArgumentType = Literal["ptr", "u1", "i32", "u32", "i64", "u64", "fp32", "fp64", "tensor_map"]


def stride_name(array: str, dimension: int) -> str:
    """Return the name of the free stride of `array` along `dimension`. It counts elements."""
    return f"{array}.stride({dimension})"


@dataclass(frozen=True)
class Kernel:
    cubin: Blob
    name: str
    threads: Count
    shared_bytes: int
    # Programmatic dependent launch: the kernel may start before the one ahead of it ends.
    starts_early: bool = False
    # Triton's global scratch for each thread block. A launch plan's `scratch_bytes` includes it.
    scratch_bytes: int = 0
    # For each thread.
    registers: int = 0
    spill_bytes: int = 0
    scratch_align: int = 1
    # Triton's `num_ctas`: each program is a cluster of this many thread blocks.
    cluster_size: Count = 1
    # All programs must be on the GPU at once, so that they can wait for each other.
    cooperative: bool = False

    def __post_init__(self) -> None:
        if not (self.name.isascii() and 0 <= self.shared_bytes < 2**31):
            raise ValueError("expected a kernel's name in ASCII, and a size for its shared memory")


@dataclass(frozen=True)
class Argument:
    type: ArgumentType
    # For a pointer, the bytes past `base`. For a tensor map, a position in the launch's `descriptors`.
    value: Formula = 0
    # The array that a pointer points into, or SCRATCH; None for a null pointer.
    base: str | None = None


@dataclass(frozen=True)
class TensorMap:
    """What the driver needs, besides a tensor's address, shape and strides, to encode a tensor descriptor."""

    data_type: int
    element_bytes: int
    block: tuple[int, ...]
    swizzle: int
    fp4_padded: bool = False


@dataclass(frozen=True)
class Descriptor:
    """A tensor descriptor that is made on the host."""

    # An array or SCRATCH, and the bytes past its start.
    base: str
    offset: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    pads_with_nan: bool = False
    # None if the Triton that built it has no such option.
    rounds_to_tf32: bool | None = None


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    # In thread blocks, so a program that is a cluster counts several times.
    grid: tuple[Expr, ...]
    # One for each parameter of the cubin's entry, hidden ones included.
    arguments: tuple[Argument, ...]
    # These two go in pairs.
    descriptors: tuple[Descriptor, ...] = ()
    tensor_maps: tuple[TensorMap, ...] = ()

    def __post_init__(self) -> None:
        if [each.value for each in self.arguments if each.type == "tensor_map"] != [*range(len(self.descriptors))]:
            raise ValueError("expected one argument for each tensor descriptor, in order")
        for descriptor, layout in zip(self.descriptors, self.tensor_maps, strict=True):
            if not 1 <= len(descriptor.shape) == len(descriptor.strides) == len(layout.block) <= 5:
                raise ValueError("expected a tensor descriptor's shape, strides and block to have 1 to 5 dimensions")


@dataclass(frozen=True)
class Check:
    """A call is refused if `condition` is 0, as when the host function would index past the end of an array."""

    condition: Expr
    problem: str


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    scratch_bytes: Expr = 0
    checks: tuple[Check, ...] = ()
