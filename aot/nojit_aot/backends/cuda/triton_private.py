"""The private parts of Triton that building uses."""

import contextlib
import hashlib
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import ModuleType, SimpleNamespace
from typing import Any

import triton
from triton._C.libtriton import ir, native_specialize_impl
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.compiler import ASTSource, make_backend
from triton.compiler.code_generator import CodeGenerator
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.nvidia import hopper
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, KernelInterface, create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from nojit.format.plan import TensorMap
from nojit.triton.triton_private import OPTION_NAMES
from nojit_aot.authoring.stand_in import refuse
from nojit_aot.errors import BuildError

# A symbol as MLIR prints it. It escapes a quote as \22.
_SYMBOL = r'@(?:"[^"]*"|[\w$.]+)'

_DESCRIPTORS = TensorDescriptor, hopper.TensorDescriptor

_keys: dict[tuple[Any, ...], str] = {}


@dataclass(frozen=True)
class Specialized:
    """A kernel with its argument types, constants, hints and options chosen."""

    source: Any
    options: Any
    target: Any

    @property
    def key(self) -> str:
        """A hash of the front end's IR. Triton's own hash counts comments and lines, and misses `module.NAME`."""
        launch = self.source.fn, self.source.hash(), self.options.hash(), self.target
        if launch not in _keys:
            _keys[launch] = hashlib.sha256(f"{self._program()} {self.options.hash()}".encode()).hexdigest()
        return _keys[launch]

    def _program(self) -> str:
        backend, context = make_backend(self.target), ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        builtins = backend.get_codegen_implementation(self.options), backend.get_module_map()
        with _replacing(driver, "_active", _driver_for(self.target)):
            module = self.source.make_ir(self.target, self.options, *builtins, context)
        return _number_helpers(str(module.str_nodebug()))

    @property
    def types(self) -> dict[str, Any]:
        """Triton's name for each parameter's type, in order; a tuple for a tuple."""
        return dict(self.source.signature)

    def compile(self, line_info: bool = False) -> Any:
        """Compile without the user's Triton cache. Line information holds paths, so it is left out by default."""
        with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope(), triton.knobs.compilation.scope():
            triton.knobs.cache.dir = folder
            triton.knobs.compilation.disable_line_info |= not line_info
            with _replacing(driver, "_active", _driver_for(self.target)):
                return triton.compile(self.source, self.target, vars(self.options))

    def compile_as_the_jit(self) -> Any:
        """Get the JIT's machine code. ptxas schedules differently without line information, so drop that only after."""
        ptx_options = f"{self.options.ptx_options or ''} -suppress-debug-info".strip()
        return replace(self, options=replace(self.options, ptx_options=ptx_options)).compile(line_info=True)


def _driver_for(target: Any) -> Any:
    """Stand in for Triton's driver, which a kernel asks for its target through `tl.target_info`."""
    return SimpleNamespace(get_current_target=lambda: target)


@contextlib.contextmanager
def _replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def names_read() -> Iterator[set[str]]:
    """Collect the names that Triton's front end reads in a kernel's own body. It skips branches on false constexprs."""
    names, visit = set(), CodeGenerator.visit_Name

    def noting(generator: Any, node: Any) -> Any:
        if generator.is_kernel:
            names.add(node.id)
        return visit(generator, node)

    with _replacing(CodeGenerator, "visit_Name", noting):
        yield names


def tensor_maps(compiled: Any) -> list[TensorMap]:
    """Describe the tensor descriptors that a compiled kernel takes from the host."""
    descriptors = compiled.metadata.tensordesc_meta or ()
    if any(each.get("is_im2col") for each in descriptors):
        raise BuildError(f"{compiled.name} takes an im2col tensor descriptor, and only tiled ones can be launched")
    return [
        TensorMap(
            TMA_DTYPE_DEVICE_TO_HOST[it["elem_type"]],
            it["elem_size"],
            tuple(it["block_size"]),
            it["swizzle"],
            it["fp4_padded"],
        )
        for it in descriptors
    ]


def _number_helpers(program: str) -> str:
    """A helper's name spells out its constexpr arguments, used or not. Once it is inlined, no cubin shows the name."""
    inlined = re.findall(rf"^ *tt\.func private ({_SYMBOL}).*\bnoinline = false\b", program, re.MULTILINE)
    numbers = {name: f"@{number}" for number, name in enumerate(inlined)}
    return re.sub(_SYMBOL, lambda symbol: numbers.get(symbol[0], symbol[0]), program)


def toolchain(capability: int) -> dict[str, str]:
    """Return the architecture, the CUDA release and the Triton version that compile for this `capability`."""
    return {
        "arch": sm_arch_from_capability(capability),
        "cuda": get_ptxas(capability).version,
        "triton": triton.__version__,
    }


def start_without_torch() -> None:
    """Keep Triton 3.6 from importing torch at its first specialization, which takes a second and 450 MB."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = stand_in = ModuleType("torch")
        vars(stand_in)["Tensor"] = type("Tensor", (), {})
        try:
            native_specialize_impl(BaseBackend, 0, False, False, False)
        finally:
            del sys.modules["torch"]


def cuobjdump() -> str:
    return str(triton.knobs.nvidia.cuobjdump.path)


@contextlib.contextmanager
def intercept_launches(handler: Callable[..., Any], choose: Callable[..., Any] | None = None) -> Iterator[None]:
    """Send `kernel[grid](*args, **kwargs)` to `handler(kernel, grid, args, kwargs)`, after any wrappers have run.

    An autotuner benchmarks nothing. It takes the config `choose(tuner, args, kwargs)`, or else its first.
    """
    real_run = JITFunction.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:
            refuse_warmup()
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        with _replacing(JITFunction, "run", real_run):
            return handler(kernel, grid, args, kwargs)

    def run_tuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        config = tuner.best_config = choose(tuner, args, kwargs) if choose else tuner.configs[0]
        if config.pre_hook is not None:
            config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | config.all_kwargs())
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    def refuse_warmup(*args: Any, **kwargs: Any) -> None:
        refuse("`warmup` compiles for the current GPU, and a build has none; launch with kernel[grid](...)")

    def refuse_benchmark(tuner: Any, *args: Any, **kwargs: Any) -> None:
        refuse(f"{type(tuner).__name__} benchmarks without `Autotuner.run`; launch its `fn` with a config of your own")

    with (
        _replacing(JITFunction, "run", run),
        _replacing(KernelInterface, "warmup", refuse_warmup),
        _replacing(Autotuner, "run", run_tuned),
        _replacing(Autotuner, "_bench", refuse_benchmark),
    ):
        yield


def allowed_configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, ...]:
    """Return the positions in `tuner.configs` that its `early_config_prune` keeps for this launch, in its order."""
    kept = configs = tuner.configs
    if len(configs) > 1 and tuner.early_config_prune:
        kept = list(tuner.early_config_prune(configs, dict(zip(tuner.arg_names, args, strict=False)), **kwargs))
    if not kept or any(config not in configs for config in kept):
        refuse(f"expected the `early_config_prune` of {tuner.base_fn.__name__} to return some of its `configs`")
    return tuple(dict.fromkeys(map(configs.index, kept)))


def is_descriptor(value: Any) -> bool:
    """Tell whether `value` is a tiled tensor descriptor, of Triton or of Gluon."""
    return isinstance(value, _DESCRIPTORS)


@contextlib.contextmanager
def intercept_descriptors(handler: Callable[[Any, Callable[[Any], None]], None]) -> Iterator[None]:
    """Call `handler(descriptor, check)` for each new tensor descriptor, in place of Triton's own `check` of it."""
    with contextlib.ExitStack() as stack:
        for kind in _DESCRIPTORS:
            check = kind.__post_init__
            stack.enter_context(_replacing(kind, "__post_init__", lambda new, check=check: handler(new, check)))
        yield


def name_arguments(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments of a launch of `kernel` by name, and its options such as `num_warps`.

    A keyword may be both, if the kernel has a parameter with the name of an option.
    """
    options = {name: value for name, value in kwargs.items() if name in OPTION_NAMES or name not in kernel.arg_names}
    bound = kernel.signature.bind(*args, **{name: value for name, value in kwargs.items() if name in kernel.arg_names})
    bound.apply_defaults()
    return dict(bound.arguments), options


def specialize(kernel: Any, arguments: dict[str, Any], options: dict[str, Any], capability: int) -> Specialized:
    """Specialize `kernel` on sample `arguments` by the JIT's own rules, so that it compiles to the JIT's cubin."""
    binder = create_function_from_signature(kernel.signature, kernel.params, make_backend(_target(capability)))
    values, specialization, _ = binder(**arguments)
    described = {name: (value, *learnt) for (name, value), learnt in zip(values.items(), specialization, strict=True)}
    return specialize_as(kernel, described, options, capability)


def specialize_as(
    kernel: Any, arguments: dict[str, tuple[Any, Any, Any]], options: dict[str, Any], capability: int
) -> Specialized:
    """Specialize a kernel, given each argument's value, and the type and hint that the JIT gives it."""
    backend = make_backend(target := _target(capability))
    options = options | {"debug": options.get("debug", kernel.debug) or triton.knobs.runtime.debug}
    values, specialization = {name: it[0] for name, it in arguments.items()}, [it[1:] for it in arguments.values()]
    parsed, types, constants, hints = kernel._pack_args(backend, options, values, specialization, options)
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, types, constants, hints)
    return Specialized(source, parsed, target)


def _target(capability: int) -> Any:
    return GPUTarget("cuda", capability, 32)
