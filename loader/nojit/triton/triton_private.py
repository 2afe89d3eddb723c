"""The private parts of Triton that recording and serving use. They are the same in 3.6 to 3.9, except where noted."""

import filecmp
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, cast

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars, native_specialize_impl
from triton._utils import canonicalize_ptr_dtype
from triton.backends.compiler import BaseBackend
from triton.backends.nvidia.compiler import CUDAOptions
from triton.backends.nvidia.driver import CudaUtils
from triton.compiler.compiler import LazyDict
from triton.runtime import _allocation, driver
from triton.runtime.jit import ConstexprFunction, JITCallable

from nojit.errors import Error
from nojit.format.recorded import Toolchain

# The attribute that holds a kernel's source.
SOURCE = "_src"
PIPELINE_HOOK = "add_stages_inspection_hook"
OPTION_NAMES = frozenset(CUDAOptions.__dataclass_fields__)
_LIBDEVICE = Path(triton.__file__).parent / "backends/nvidia/lib/libdevice.10.bc"

# Variables that change what is compiled, and that Triton does not count among its own.
_MORE_VARIABLES = (
    "PTXAS_OPTIONS",
    "TRITON_KERNEL_OVERRIDE",
    "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS",
    "TRITON_FORCE_DISABLE_FP_FUSION",
)
# Parts of the names of variables that only make the compiler report what it does.
_REPORTING = ("DUMP", "TIMING", "DIAGNOSTICS", "LLVM_DEBUG", "STACKTRACE", "REPRODUCER", "MULTITHREADING")


class Leaf(NamedTuple):
    """An argument of a launch, or an item of a tuple among them."""

    path: str
    value: Any
    # Triton's name for its type; or "tuple", whose items follow; or "constexpr".
    type: str
    multiple_of_16: bool = False
    # Triton made this integer a constant, because it is 1.
    equal_to_1: bool = False
    # The kernel declares it `tl.constexpr`.
    declared: bool = False


def toolchain(arch: str | None = None) -> Toolchain:
    """Return what Triton compiles with in this process, for `arch` or else for the current GPU."""
    variables = get_cache_invalidating_env_vars() | {name: os.getenv(name) for name in _MORE_VARIABLES}
    steering = {name: it for name, it in sorted(variables.items()) if it and not any(map(name.count, _REPORTING))}
    return Toolchain(triton.__version__, arch or f"sm{driver.active.get_current_target().arch}", steering)


def specialize(kernel: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[list[Leaf], dict[str, Any]]:
    """Apply the JIT's own rules to a launch. Return its arguments, and the options that are not at their defaults."""
    *_, backend, binder = kernel.device_caches[driver.active.get_current_device()]
    scope = binder.__globals__ | {"specialize_impl": specialize_value}
    bind = FunctionType(binder.__code__, scope, argdefs=binder.__defaults__)
    bind.__kwdefaults__ = binder.__kwdefaults__
    bound, specialization, unbound = bind(*args, **kwargs)
    for name in unbound.keys() - OPTION_NAMES:
        raise KeyError(f"Keyword argument {name} was specified but unrecognised")  # as Triton says
    leaves = [
        leaf
        for parameter, value, (kind, hint) in zip(kernel.params, bound.values(), specialization, strict=True)
        for leaf in _leaves(parameter.name, value, kind, hint, parameter.is_constexpr)
    ]
    given = {name: value for name, value in kwargs.items() if name in OPTION_NAMES and value is not None}
    given["debug"] = bool(given.get("debug", kernel.debug) or triton.knobs.runtime.debug)
    given["instrumentation_mode"] = triton.knobs.compilation.instrumentation_mode
    if libraries := _own_libraries(given.pop("extern_libs", {})):
        given["extern_libs"] = libraries
    defaults = _default_options(backend.target, tuple(toolchain("any").variables.items()))
    return leaves, {name: value for name, value in sorted(given.items()) if value != defaults[name]}


def _own_libraries(extern_libs: Any) -> dict[str, str]:
    """Return the files that Triton would link for this option, except for the libdevice that comes with it."""
    libraries = dict(extern_libs)
    libdevice = libraries.get("libdevice") or triton.knobs.nvidia.libdevice_path
    if not libdevice or (Path(libdevice).is_file() and filecmp.cmp(libdevice, _LIBDEVICE, shallow=False)):
        return {name: path for name, path in libraries.items() if name != "libdevice"}
    return libraries | {"libdevice": libdevice}


def launch_settings(kernel: Any) -> list[tuple[Any, str]]:
    """Return the attributes, each with its owner, that the JIT reads afresh at every launch of `kernel`."""
    runtime, compilation = triton.knobs.runtime, triton.knobs.compilation
    return [(kernel, "debug"), (runtime, "debug"), (runtime, PIPELINE_HOOK), (compilation, "instrumentation_mode")]


def has_custom_pipeline() -> bool:
    """Tell whether the program has changed the compiler's stages."""
    return getattr(triton.knobs.runtime, PIPELINE_HOOK) is not None


def specialize_value(backend: Any, value: Any, is_const: bool, specializes: bool, aligns: bool) -> tuple[Any, Any]:
    """Return a run-time argument's type and hint, exactly as Triton's `native_specialize_impl` does.

    That function imports all of Gluon at its first call, which takes longer than the rest of a first launch together.
    So it gets only the rarer arguments, such as tuples and tensor descriptors.
    """
    kind, torch = type(value), sys.modules.get("torch")
    if value is None or (kind is int and value == 1 and specializes):
        return "constexpr", value
    if kind is bool or kind is float:
        return "u1" if kind is bool else "fp32", None
    if kind is int and -(2**63) <= value < 2**63:
        name, number = "i32" if -(2**31) <= value < 2**31 else "i64", value
    elif torch and isinstance(value, torch.Tensor):
        name, number = canonicalize_ptr_dtype(value.dtype, is_const), specializes and value.data_ptr()
    else:
        return cast(tuple[Any, Any], native_specialize_impl(backend, value, is_const, specializes, aligns))
    return name, "D" * (aligns and number % 16 == 0) if specializes else None


@functools.cache
def _default_options(target: Any, variables: object) -> dict[str, Any]:
    """`variables` are here because some defaults follow them."""
    return dict(vars(triton.compiler.make_backend(target).parse_options({})))


def _leaves(path: str, value: Any, kind: Any, hint: Any, declared: bool = False) -> Iterator[Leaf]:
    if isinstance(kind, tuple):
        yield Leaf(path, value, "tuple")
        for position, item in enumerate(zip(value, kind, hint, strict=True)):
            yield from _leaves(f"{path}.{position}", *item)
    elif kind == "constexpr" and not declared and isinstance(value, int):
        yield Leaf(path, value, "i32", equal_to_1=True)
    else:
        yield Leaf(path, value, kind, kind != "constexpr" and hint == "D", declared=declared)


def type_and_hint(value: Any) -> Any:
    """Return all that the JIT learns from a run-time argument, as a hashable value."""
    return native_specialize_impl(BaseBackend, value, False, True, True)


def patches_to_watch_compiles(report: Callable[[str, bool], None]) -> list[tuple[Any, str, Any]]:
    """Call `report(name, by_inductor)` before each compile that does not come from the JIT."""
    compile = triton.compile

    @functools.wraps(compile)
    def watched(src: Any, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") != triton.JITFunction.__module__:
            # It is a kernel with its signature, or the path of a file of IR.
            name = f"{src.fn.__module__}:{src.name}" if hasattr(src, "fn") else Path(src).name
            report(name, name.startswith("torch._inductor"))
        return compile(src, *args, **kwargs)

    return [(module, "compile", watched) for module in (triton, triton.compiler, triton.compiler.compiler)]


def is_dynamo_tracing() -> bool:
    """Tell whether `torch.compile` is tracing the caller. It knows Triton's own wrappers, and not ours."""
    return "torch._dynamo" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def empty_launch_hooks() -> tuple[Any, Any]:
    """Return the chains of launch hooks that Triton starts with."""
    return type(triton.knobs.runtime).launch_enter_hook, type(triton.knobs.runtime).launch_exit_hook


def is_jit(value: Any) -> bool:
    return isinstance(value, JITCallable)


def unwrap(value: Any) -> tuple[Any, Any]:
    """Return the kind of a `Definition` for a function, and the plain Python function within it."""
    if isinstance(value, ConstexprFunction):
        return "constexpr_function", value.fn
    if isinstance(value, triton.JITFunction):
        return "gluon" if value.is_gluon() else "triton", value.fn
    if getattr(value, "__triton_builtin__", False) and hasattr(value, "__wrapped__"):
        return "builtin", value.__wrapped__
    return "function", value


def innermost(kernel: Any) -> Any:
    """Return the `JITFunction` within autotuners and heuristics, or None if there is none, as in the interpreter."""
    while kernel is not None and not isinstance(kernel, triton.JITFunction):
        kernel = getattr(kernel, "fn", None)
    return kernel


def autotune_key(tuner: Any, named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return the key under which `tuner.cache` holds the config of a launch with these arguments."""
    dtypes = (str(value.dtype) for name, value in named.items() if name in tuner.arg_names and hasattr(value, "dtype"))
    return (*(named[name] for name in tuner.keys if name in named and name in tuner.arg_names), *dtypes)


def set_choice(tuner: Any, key: tuple[Any, ...], config: Any, named: dict[str, Any]) -> None:
    """Do what Triton does when `config` has won for a new key, such as zeroing the arguments in `reset_to_zero`."""
    tuner.pre_hook(named | config.all_kwargs(), reset_only=True)
    tuner.cache[key] = config


def when_compiled(compiled: Any, callback: Callable[[bytes], None]) -> None:
    """Call back with the cubin of what `JITFunction.run` returned: at once, or when its asynchronous compile ends."""
    if future := vars(compiled).get("future"):
        future.add_done_callback(lambda done: None if done.exception() else callback(done.result().asm["cubin"]))
    else:
        callback(compiled.asm["cubin"])


def allocate_scratch(size: int, alignment: int, stream: int) -> Any:
    """Allocate through the function that the program gave to `triton.set_allocator`."""
    return _allocation._allocator.get()(size, alignment, stream)


def device_and_stream() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Return the functions with which Triton finds the current device, and that device's current stream."""
    return driver.active.get_current_device, driver.active.get_current_stream


def launch_metadata(name: str, function: int, stream: int, describe: Any, *arguments: Any) -> Any:
    """Return what Triton's launch hooks are called with. `describe` is the kernel's `launch_metadata`."""
    metadata = LazyDict({"name": name, "function": function, "stream": stream})
    if describe is not None:
        metadata.add(describe, arguments)
    return metadata


def patches_to_spare_gcc(device_properties: Callable[[int], dict[str, int]]) -> list[tuple[Any, str, Any]]:
    """Triton builds its driver module with gcc once a program asks for the target. Delay that until it is needed."""
    compile_module = CudaUtils.__init__

    def get_attribute(utils: Any, name: str) -> Any:
        if name.startswith("__") or "load_binary" in vars(utils):
            raise AttributeError(name)
        compile_module(utils)
        return getattr(utils, name)

    return [
        (CudaUtils, "__init__", lambda utils: None),
        (CudaUtils, "__getattr__", get_attribute),
        (CudaUtils, "get_device_properties", staticmethod(device_properties)),
    ]


class Patches:
    """Replaces attributes of Triton's classes and modules until `undo`. Only one set can be in place."""

    _active: "Patches | None" = None

    def __init__(self, replacements: list[tuple[Any, str, Any]]) -> None:
        if Patches._active:
            raise Error("this process already records or serves Triton's kernels; stop that first")
        Patches._active = self
        self._originals = [(owner, name, vars(owner).get(name)) for owner, name, _ in replacements]
        for owner, name, value in replacements:
            setattr(owner, name, value)

    def undo(self) -> None:
        if Patches._active is self:
            Patches._active = None
            for owner, name, original in self._originals:
                delattr(owner, name) if original is None else setattr(owner, name, original)
