"""Run a host function on symbolic arrays, and record what it allocates and launches."""

import math
import sysconfig
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import triton

from nojit.binding import contiguous_strides
from nojit.format.dtypes import XLA_ONLY_DTYPES
from nojit.format.expr import Expr
from nojit.format.plan import MULTIPROCESSORS, SCRATCH, Argument, Check, Descriptor
from nojit.format.signature import Array
from nojit_aot.authoring.stand_in import Refusal, StandIn, raising_refusals, refuse
from nojit_aot.authoring.symbolic import Size, expr_of, known, minimum
from nojit_aot.authoring.targets import CUDA_ARCHS
from nojit_aot.backends.cuda import triton_private, zeros
from nojit_aot.backends.cuda.arguments import Flattened, constexpr_cases, sample, unhinted_names, unwrap
from nojit_aot.backends.cuda.arrays import SymArray, dtype_name, view_of
from nojit_aot.backends.cuda.autotune import ConfigChooser
from nojit_aot.backends.cuda.plan import SCRATCH_ALIGN, aligned
from nojit_aot.backends.cuda.symbols import Symbols
from nojit_aot.backends.cuda.type_checks import real_types
from nojit_aot.backends.cuda.views import View
from nojit_aot.errors import BuildError
from nojit_aot.spec import OpSpec

_ADVICE = (
    "A host function may only do arithmetic on sizes, make views, allocate with `gpu.empty` or `gpu.zeros`, "
    "and launch kernels"
)


@dataclass(frozen=True)
class TracedLaunch:
    kernel: triton_private.Specialized
    grid: tuple[Expr, ...]
    arguments: tuple[Argument, ...]
    descriptors: tuple[Descriptor, ...]
    # Whether nojit added it to clear an array.
    clears: bool
    # It runs only in calls where this is not 0.
    condition: Expr
    # The knob that chose its autotune config.
    knob: str | None
    # The sizes and strides that reach the kernel with no hint.
    unhinted: tuple[str, ...]


@dataclass(frozen=True)
class Trace:
    launches: tuple[TracedLaunch, ...]
    scratch_bytes: Expr
    checks: tuple[Check, ...]
    # See `ConfigChooser`.
    knobs: dict[str, tuple[int, ...]]
    configs: tuple[Any, ...]


class _LaunchResult(StandIn):
    def __repr__(self) -> str:
        return "the result of a launch"

    def __getattr__(self, name: str) -> NoReturn:
        self._refuse(f".{name}")

    def _real_type(self) -> type:
        real: type = triton.compiler.CompiledKernel
        return real

    def _refuse(self, use: str) -> NoReturn:
        refuse(f"a kernel is compiled only after the trace ({use}); `nojit inspect` shows its registers and memory")


class _Tracer:
    """The `Gpu` of a build."""

    def __init__(self, spec: OpSpec, bucket: Mapping[str, int]) -> None:
        self.symbols, self.arch, self.tuning = Symbols(spec, bucket), CUDA_ARCHS[spec.target.chip], spec.tuning(bucket)
        self.bucket, self.chooser = self.symbols.bucket, ConfigChooser(self.tuning)
        self.multiprocessors = minimum(self.symbols[MULTIPROCESSORS], self.arch.multiprocessors)
        self.scratch_bytes: Size = 0
        self.launches: list[TracedLaunch] = []
        self.checks: dict[Expr, Check] = {}

    def declared(self, array: Array) -> SymArray:
        return SymArray(View(array.name, array.align, 0, array.dtype, *self.symbols.layout(array), self._require), self)

    def empty(self, shape: Sequence[Size], dtype: Any) -> SymArray:
        sizes = tuple(_integer(size, "a shape") + 0 for size in shape)
        for size in sizes:  # a negative size would move the later arrays onto the earlier ones
            self._require(size >= 0, f"a scratch array cannot have the negative size {size!r}")
        layout = dtype_name(dtype), sizes, contiguous_strides(sizes)
        view = View(SCRATCH, SCRATCH_ALIGN, self.scratch_bytes, *layout, self._require)
        self.scratch_bytes += aligned(math.prod(sizes) * view.itemsize)
        return SymArray(view, self)

    def zeros(self, shape: Sequence[Size], dtype: Any) -> SymArray:
        return self.empty(shape, dtype).zero_()

    def view(self, array: SymArray, dtype: Any) -> SymArray:
        return SymArray(view_of(array).as_dtype(dtype_name(dtype)), self)

    def clear(self, view: View) -> None:
        zeros.launch_zero(SymArray(view.as_dtype(f"int{8 * view.itemsize}"), self), view)

    def launch(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _LaunchResult:
        named, options = triton_private.name_arguments(kernel, args, kwargs)
        options = {name: _constant(value) for name, value in options.items()}
        clears, knob = kernel is zeros.KERNEL, self.chooser.latest.get(kernel.fn)
        for arguments, condition in constexpr_cases(kernel, named):
            samples = {name: sample(value, self.symbols) for name, value in arguments.items()}
            specialized, flat = triton_private.specialize(kernel, samples, options, self.arch.capability), Flattened()
            for name, kind in specialized.types.items():
                flat.add(name, kind, arguments[name])
            first, *others = _grid(grid(arguments) if callable(grid) else grid)
            sizes = tuple(map(expr_of, (first * condition, *others)))
            unhinted = () if clears else tuple(unhinted_names(kernel, arguments, self.symbols))
            passed = tuple(flat.arguments), tuple(flat.descriptors)
            self.launches.append(TracedLaunch(specialized, sizes, *passed, clears, expr_of(condition), knob, unhinted))
        return _LaunchResult()

    def check_descriptor(self, descriptor: Any, check: Any) -> None:
        try:
            check(sample(descriptor, self.symbols))
        except AssertionError as error:
            refuse(
                f"this tensor descriptor is not valid at every call: {error}; "
                "declare the array's `align`, and the `multiples` of its sizes, in the signature"
            )

    def _require(self, condition: Any, problem: str) -> None:
        if known(condition) is None:
            self.checks.setdefault(expr_of(condition), Check(expr_of(condition), problem))
        elif not condition:
            refuse(problem)


def trace(spec: OpSpec, bucket: Mapping[str, int]) -> Trace:
    """Trace the host function of `spec`, for all the sizes that `bucket` serves."""
    signature, host, tracer = spec.signature, spec.backend(), _Tracer(spec, bucket)
    for array in (*signature.inputs, *signature.outputs):
        if array.dtype in XLA_ONLY_DTYPES:
            raise BuildError(f"{array.name} is {array.dtype}, which only tpu and cpu take; pack its bits into uint8")
    arguments: dict[str, Any] = dict.fromkeys(array.name for array in signature.arrays)
    arguments |= {array.name: tracer.declared(array) for array in (*signature.inputs, *signature.outputs)}
    try:
        with (
            raising_refusals(),
            triton_private.intercept_launches(tracer.launch, tracer.chooser.choose),
            triton_private.intercept_descriptors(tracer.check_descriptor),
            real_types(spec.packages()),
        ):
            host(tracer, spec.params, **arguments, **tracer.symbols.scalars)
    except Exception as error:
        reason = str(error) if isinstance(error, BuildError) else f"{type(error).__name__}: {error}"
        lines = _quote_lines(error, host)
        if "gpu.empty" not in reason and ("torch." in lines or isinstance(error, AttributeError | TypeError)):
            reason += f". {_ADVICE}"
        raise BuildError(f"the host function cannot be traced: {reason}{lines}") from error
    choices = tracer.chooser.knobs, tuple(tracer.chooser.chosen)
    return Trace(tuple(tracer.launches), expr_of(tracer.scratch_bytes), tuple(tracer.checks.values()), *choices)


def _grid(sizes: Any) -> list[Size]:
    if not (isinstance(sizes, Sequence) and 1 <= len(sizes) <= 3):
        refuse(f"expected a grid to be a tuple of one to three sizes, found {sizes!r}")
    return [_integer(size, "a grid") for size in sizes]


def _integer(value: Any, where: str) -> Any:
    if isinstance(value := unwrap(value), float):
        refuse(f"{where} takes integers, and {value!r} is a float; divide with // or `cdiv`")
    return value


def _constant(option: Any) -> Any:
    return (bool if isinstance(option, bool) else int)(option) if isinstance(option, StandIn) else option


def _quote_lines(error: Exception, host: Any) -> str:
    """Quote the last line of the host function's file that led to `error`, and the last line of any helper."""
    frames = error.stack if isinstance(error, Refusal) else traceback.extract_tb(error.__traceback__)
    tools = Path(__file__).parents[2], Path(triton.__file__).parent
    stdlib = Path(sysconfig.get_path("stdlib"))

    def is_helper(file: Path) -> bool:
        return not (any(map(file.is_relative_to, tools)) or stdlib in file.parents[:2] or file.name.startswith("<"))

    own = [frame for frame in frames if frame.filename == host.__code__.co_filename]
    helpers = [frame for frame in frames if is_helper(Path(frame.filename))]
    return "".join(dict.fromkeys(f"\n  {it.filename}:{it.lineno}: {it.line}" for it in (*own[-1:], *helpers[-1:])))
