"""Take over Triton's call sites in this process, and send their launches to a bundle's cubins."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MethodType
from typing import Any, Self

import triton
from triton.runtime.autotuner import Autotuner, Heuristics

from nojit.cuda import driver
from nojit.errors import IncompatibleBundleError
from nojit.format.blobs import Blob
from nojit.format.index import TargetEntry
from nojit.triton import triton_private
from nojit.triton.autotuning import TunerServer
from nojit.triton.kernel_server import Catalog, KernelServer
from nojit.triton.launches import COMPILED_DIRECTLY
from nojit.triton.misses import Misses, NotBuilt
from nojit.triton.wrappers import WrapperServer

# Gives the target's entry and its blobs. It is called at the first launch, since loading a bundle starts CUDA.
Source = Callable[[], tuple[TargetEntry, Mapping[Blob, bytes]]]


class TritonServing:
    """Serves until `stop`, or until the end of a `with` block. See `Bundle.serve_triton` for the arguments."""

    def __init__(self, source: Source, strict: bool, exact: bool, misses: Path | None) -> None:
        self._source, self._exact, self._misses = source, exact, Misses(strict, misses)
        self._jit_run = triton.JITFunction.run
        self._patches = triton_private.Patches(
            [
                *self._replacements(),
                *triton_private.patches_to_watch_compiles(self._compile),
                *triton_private.patches_to_spare_gcc(_device_properties),
            ]
        )

    def stats(self) -> dict[str, Any]:
        """Count this process's launches: `hits`, `slow` and `misses`, in all and for each of `kernels`.

        `inductor` counts the kernels that `torch.compile` passed to Triton's compiler.
        """
        return self._misses.summary()

    def stop(self) -> None:
        """Give the call sites back to Triton."""
        self._patches.undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @functools.cached_property
    def _catalog(self) -> Catalog:
        entry, blobs = self._source()
        if entry.recorded is None:
            raise IncompatibleBundleError("the bundle has no recorded kernels for this GPU; `nojit record` makes them")
        return Catalog(entry.recorded, entry.fingerprint, blobs, self._exact, self._misses, self._jit_run, {})

    def _compile(self, name: str, by_inductor: bool) -> None:
        if by_inductor:
            self._misses.inductor += 1
        else:
            self._misses.miss(name, None, NotBuilt(COMPILED_DIRECTLY))

    def _replacements(self) -> list[tuple[Any, str, Any]]:
        """The functions here are on the path of every launch, so they are closures, and as short as they can be."""
        triton_getitem = triton.JITFunction.__getitem__
        tuner_run, tuner_warmup, heuristics_run = Autotuner.run, Autotuner.warmup, Heuristics.run
        runtime, is_dynamo_tracing = triton.knobs.runtime, triton_private.is_dynamo_tracing
        enter_hook, exit_hook = triton_private.empty_launch_hooks()
        # By the id of a kernel or a wrapper, which its server keeps alive.
        kernels: dict[int, KernelServer] = {}
        tuners: dict[int, TunerServer] = {}
        stacks: dict[int, WrapperServer] = {}

        def server_of(kernel: Any) -> KernelServer:
            return kernels.get(id(kernel)) or kernels.setdefault(id(kernel), KernelServer(kernel, self._catalog))

        def tuner_server_of(tuner: Any) -> TunerServer | None:
            if id(tuner) not in tuners and (kernel := triton_private.innermost(tuner)) is not None:
                tuners[id(tuner)] = TunerServer(tuner, server_of(kernel), forward)
            return tuners.get(id(tuner))

        def is_hooked(kernel: Any) -> bool:
            """Tell whether something must run around the kernel's launches, so that they must go through its `run`."""
            enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
            if enter is not enter_hook or leave is not exit_hook or enter.calls or leave.calls:
                return True
            return kernel.pre_run_hooks or getattr(kernel.run, "__func__", None) is not run

        def getitem(kernel: Any, grid: Any) -> Any:
            if (server := kernels.get(id(kernel))) is None or is_hooked(kernel) or grid is None:
                return triton_getitem(kernel, grid)
            return MethodType(server.guards.launch, grid)

        def wrapper_getitem(wrapper: Any, grid: Any) -> Any:
            if is_dynamo_tracing():
                return triton_getitem(wrapper, grid)
            if (stack := stacks.get(id(wrapper))) is None:
                kernel = triton_private.innermost(wrapper)
                stack = stacks[id(wrapper)] = WrapperServer(wrapper, kernel and server_of(kernel))
            if stack.kernel is None or is_hooked(stack.kernel) or grid is None:
                return triton_getitem(wrapper, grid)
            return MethodType(stack.guards.launch, grid)

        def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            for hook in kernel.pre_run_hooks:
                hook(*args, **kwargs)
            server = server_of(kernel)
            return server.warm_up(grid, args, kwargs) if warmup else server.run(grid, args, kwargs)

        def forward(inner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], named: dict[str, Any] | None) -> Any:
            """Launch what a wrapper wraps. Where `inner.run` is ours, skip it, which spares a copy of `kwargs`."""
            if (served := kernels.get(id(inner))) and not (kwargs["warmup"] or is_hooked(inner)):
                del kwargs["warmup"]
                return served.guards.launch(kwargs.pop("grid"), *args, **kwargs)
            if named and type(inner) is Autotuner and "run" not in inner.__dict__ and (server := tuners.get(id(inner))):
                return server.run(args, kwargs, named)
            return inner.run(*args, **kwargs)

        def run_heuristics(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_tracing():
                return heuristics_run(wrapper, *args, **kwargs)
            named = dict(zip(wrapper.arg_names, args, strict=False), **kwargs)
            for name, heuristic in wrapper.values.items():
                named[name] = kwargs[name] = heuristic(named)
            return forward(wrapper.fn, args, kwargs, named)

        def run_tuner(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_tracing() or (server := tuners.get(id(tuner)) or tuner_server_of(tuner)) is None:
                return tuner_run(tuner, *args, **kwargs)
            return server.run(args, kwargs, dict(zip(tuner.arg_names, args, strict=False), **kwargs))

        def warm_up_tuner(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            server = tuner_server_of(tuner)
            return server.warm_up(args, kwargs) if server else tuner_warmup(tuner, *args, **kwargs)

        return [
            (triton.JITFunction, "__getitem__", getitem),
            (triton.JITFunction, "run", run),
            (Heuristics, "__getitem__", wrapper_getitem),
            (Autotuner, "__getitem__", wrapper_getitem),
            (Heuristics, "run", run_heuristics),
            (Autotuner, "run", run_tuner),
            (Autotuner, "warmup", warm_up_tuner),
        ]


def _device_properties(ordinal: int) -> dict[str, int]:
    """Answer `driver.active.utils.get_device_properties`. The numbers are those of CUdevice_attribute in cuda.h."""
    attributes = {"max_shared_mem": 97, "max_num_regs": 12, "multiprocessor_count": 16, "warpSize": 10}
    attributes |= {"sm_clock_rate": 13, "mem_clock_rate": 36, "mem_bus_width": 37}
    return {name: driver.device(ordinal).attribute(number) for name, number in attributes.items()}
