"""What `kernel[grid](...)` and `kernel.warmup(...)` return when a bundle serves them."""

import ast
import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from nojit.cuda import driver
from nojit.format.plan import Kernel
from nojit.format.recorded import BuiltVariant


class ServedKernel:
    """Stands in for Triton's `CompiledKernel`, with the attributes that programs read. It has no IR and no PTX."""

    def __init__(
        self, variant: BuiltVariant, kernel: Kernel, cubin: bytes, gpu: driver.Device, launch: Callable[..., Any]
    ) -> None:
        """`launch(grid, args, options, stream)` launches the kernel that this is a variant of."""
        self.name, self.hash, self.kernel, self.asm = kernel.name, kernel.cubin.sha256, cubin, {"cubin": cubin}
        self.function = gpu.function(kernel, cubin, prefer_shared=True)
        self.n_regs, self.n_spills = kernel.registers, kernel.spill_bytes // 4
        self._options = {name: ast.literal_eval(text[1:]) for name, text in variant.specialization.options.items()}
        facts = {"num_warps": kernel.threads // 32, "num_ctas": kernel.cluster_size, "shared": kernel.shared_bytes}
        self.metadata = SimpleNamespace(
            **{"num_stages": 3} | self._options | facts, name=kernel.name, global_scratch_size=kernel.scratch_bytes
        )
        self.bound: Any = None
        self.packed_metadata, self._launch = tuple(facts.values()), launch

    def launched_by(self, bound: Any) -> "ServedKernel":
        """Return a copy for one `BoundLaunch` to return, so that whoever made the launch can find that again."""
        twin = copy.copy(self)
        twin.bound = bound
        return twin

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        """Return a function of all the kernel's arguments. Their hints are checked, so another variant may run."""

        def launch(*args: Any, stream: int | None = None) -> None:
            self._launch(grid, args, self._options, stream)

        return launch

    def run(self, x: int, y: int, z: int, stream: int, *rest: Any) -> None:
        """Launch as Triton's launcher does: the function, two kinds of metadata and two hooks precede the arguments."""
        self[x, y, z](*rest[5:], stream=stream)

    def launch_metadata(self, *_: Any) -> None:
        """`run` makes the hooks' metadata itself."""

    def _init_handles(self) -> None:
        """The cubin is on the device already."""

    def result(self) -> "ServedKernel":
        """Under `triton.AsyncCompileMode`, a warm-up returns a future."""
        return self
