"""What `kernel[grid](...)` and `kernel.warmup(...)` return when a bundle serves them."""

import functools
import itertools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from nojit.cuda import driver
from nojit.format.plan import Kernel
from nojit.triton import triton_private
from nojit.triton.triton_private import Leaf


class Relauncher:
    """Launches a kernel again, with the constexprs and the options of an earlier launch."""

    def __init__(
        self, run: Callable[..., Any], names: list[str], leaves: list[Leaf], kwargs: Mapping[str, Any]
    ) -> None:
        """`run(grid, args, kwargs, stream)` launches the kernel, whose parameters are `names`."""
        self._run, self._names = run, names
        self._constexprs = {leaf.path: leaf.value for leaf in leaves if leaf.declared}
        self.options = {
            name: it for name, it in kwargs.items() if name in triton_private.OPTION_NAMES and it is not None
        }

    def __call__(self, grid: Any, *args: Any, stream: int | None = None) -> None:
        """Take every argument by position, as Triton's `CompiledKernel` does. It too ignores the constexprs."""
        if len(args) != len(self._names):
            raise TypeError(f"the compiled kernel takes {len(self._names)} arguments, found {len(args)}")
        named = dict(zip(self._names, args, strict=True)) | self._constexprs
        # A parameter that is also an option must go by keyword, and so must those after it.
        by_position = itertools.takewhile(lambda name: name not in self.options, self._names)
        self._run(grid, tuple(map(named.pop, by_position)), named | self.options, stream)


class ServedKernel:
    """Stands in for Triton's `CompiledKernel`, with the attributes that programs read. It has no IR and no PTX."""

    def __init__(self, kernel: Kernel, cubin: bytes, gpu: driver.Device, relaunch: Relauncher) -> None:
        self.name, self.hash, self.kernel, self.asm = kernel.name, kernel.cubin.sha256, cubin, {"cubin": cubin}
        self.function = gpu.function(kernel, cubin, prefer_shared=True)
        self.n_regs, self.n_spills = kernel.registers, kernel.spill_bytes // 4
        facts = {"num_warps": kernel.threads // 32, "num_ctas": kernel.cluster_size, "shared": kernel.shared_bytes}
        self.metadata = SimpleNamespace(
            **{"num_stages": 3} | relaunch.options | facts, name=kernel.name, global_scratch_size=kernel.scratch_bytes
        )
        self.packed_metadata, self._relaunch = tuple(facts.values()), relaunch
        # The `BoundLaunch` that returns this, so that whoever made the launch can find it again.
        self.bound: Any = None

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        """Return a function of all the kernel's arguments. Their hints are checked, so another variant may run."""
        return functools.partial(self._relaunch, grid)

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
