"""A launch plan: what an op's host function does on CUDA, for every size in a bucket."""

from dataclasses import dataclass
from typing import Literal

from nojit.format.blobs import Blob
from nojit.format.expr import Expr
from nojit.format.schema import Count

# Names that a plan may use beside the signature's. They are not identifiers, so no op can take them.
SCRATCH = "$scratch"
MULTIPROCESSORS = "$multiprocessors"

ArgumentType = Literal["ptr", "u1", "i32", "u32", "i64", "u64", "fp32", "fp64"]


def stride_name(array: str, dimension: int) -> str:
    """The name of a free stride, which counts elements."""
    return f"{array}.stride({dimension})"


@dataclass(frozen=True)
class Kernel:
    cubin: Blob
    name: str
    threads: Count
    shared_bytes: int
    # Programmatic dependent launch: the kernel may start before the one ahead of it ends.
    starts_early: bool = False
    # Triton's global scratch for each thread block. A launch plan counts it in its own.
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
    # For a pointer, the bytes past `base`. For a float, a number or the name of a scalar.
    value: Expr | float = 0
    # The array that a pointer points into, or SCRATCH; None for a null pointer.
    base: str | None = None


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[Expr, ...]
    # One for each parameter of the cubin's entry, hidden ones included.
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    scratch_bytes: Expr = 0
