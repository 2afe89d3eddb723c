"""Run a host function on symbolic arrays, and record what it allocates and launches."""

import dataclasses
import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from nojit.binding import contiguous_strides
from nojit.format.dtypes import ITEMSIZES
from nojit.format.expr import Expr
from nojit.format.plan import MULTIPROCESSORS, SCRATCH, Argument, ArgumentType, stride_name
from nojit.format.signature import Array, Scalar
from nojit_aot.authoring.symbolic import Size, Sym, divisor_of, expr_of, minimum, size_of
from nojit_aot.authoring.targets import CUDA_ARCHS, CudaArch
from nojit_aot.backends.cuda import triton_private
from nojit_aot.backends.cuda.plan import SCRATCH_ALIGN, aligned
from nojit_aot.errors import BuildError
from nojit_aot.spec import OpSpec

# Triton's one hint: a pointer or an integer is a multiple of this, or nothing is known.
_HINT = 16


@dataclass(frozen=True, eq=False)
class SymArray:
    """Stands in for a tensor, with the same names for what a host function may ask of one."""

    base: str
    offset: Size
    dtype: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    align: int

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dimension: int | None = None) -> Any:
        return self.shape if dimension is None else self.shape[dimension]

    def stride(self, dimension: int | None = None) -> Any:
        return self.strides if dimension is None else self.strides[dimension]

    def numel(self) -> Size:
        return _product(self.shape)

    def element_size(self) -> int:
        return ITEMSIZES[self.dtype]


@dataclass(frozen=True)
class SymFloat:
    """A float scalar of the call. It can be passed to a kernel, and nothing else."""

    name: str

    def __bool__(self) -> bool:
        raise BuildError(f"{self.name} is not known until the op is called; branch on it inside the kernel")


@dataclass(frozen=True)
class TracedLaunch:
    kernel: triton_private.Specialized
    grid: tuple[Expr, ...]
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Trace:
    launches: tuple[TracedLaunch, ...]
    scratch_bytes: Expr


@dataclass(frozen=True)
class _SampleTensor:
    dtype: str
    address: int

    def data_ptr(self) -> int:
        return self.address


class _Tracer:
    """The `Gpu` of a build."""

    def __init__(self, arch: CudaArch, bucket: Mapping[str, int], tuning: Mapping[str, int]) -> None:
        self.arch, self.bucket, self.tuning = arch, bucket, tuning
        self.multiprocessors = minimum(Sym(MULTIPROCESSORS), arch.multiprocessors)
        self.scratch_bytes: Size = 0
        self.launches: list[TracedLaunch] = []

    def empty(self, shape: Sequence[Size], dtype: str) -> SymArray:
        array = SymArray(
            SCRATCH, self.scratch_bytes, dtype, tuple(shape), contiguous_strides(tuple(shape)), SCRATCH_ALIGN
        )
        self.scratch_bytes += aligned(array.numel() * array.element_size())
        return array

    def view(self, array: SymArray, dtype: str) -> SymArray:
        if ITEMSIZES[dtype] != array.element_size():
            raise BuildError(f"cannot view {array.dtype} as {dtype}, which has another size")
        return dataclasses.replace(array, dtype=dtype)

    def launch(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments, options = triton_private.name_arguments(kernel, args, kwargs)
        samples = {name: _sample(value) for name, value in arguments.items()}
        specialized = triton_private.specialize(kernel, samples, options, self.arch.capability)
        passed = [
            argument for name, kind in specialized.types.items() for argument in _flatten(name, kind, arguments[name])
        ]
        sizes = grid(arguments) if callable(grid) else grid
        self.launches.append(TracedLaunch(specialized, tuple(map(expr_of, sizes)), tuple(passed)))


def trace(spec: OpSpec, bucket: Mapping[str, int]) -> Trace:
    signature, host = spec.signature, spec.backend()
    arguments: dict[str, Any] = dict.fromkeys(array.name for array in signature.arrays)
    arguments |= {array.name: _symbolic_array(array) for array in (*signature.inputs, *signature.outputs)}
    arguments |= {scalar.name: _symbolic_scalar(scalar) for scalar in signature.scalars}
    tracer = _Tracer(CUDA_ARCHS[spec.target.chip], bucket, spec.tuning(bucket))
    try:
        with triton_private.intercept_launches(tracer.launch):
            host(tracer, spec.params, **arguments)
    except Exception as error:
        raise BuildError(f"the host function cannot be traced: {error}{_culprit(error, host)}") from error
    return Trace(tuple(tracer.launches), expr_of(tracer.scratch_bytes))


def _culprit(error: Exception, host: Any) -> str:
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == host.__code__.co_filename
    ]
    return f"\n  {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""


def _product(sizes: Sequence[Any]) -> Size:
    product: Size = math.prod(sizes)
    return product


def _symbolic_array(array: Array) -> SymArray:
    shape = tuple(map(size_of, array.shape))
    step = max(array.align // ITEMSIZES[array.dtype], 1)
    strides = tuple(
        Sym(stride_name(array.name, dimension), step) if dimension in array.strided else stride
        for dimension, stride in enumerate(contiguous_strides(shape))
    )
    return SymArray(array.name, 0, array.dtype, shape, strides, array.align)


def _symbolic_scalar(scalar: Scalar) -> Sym | SymFloat:
    return Sym(scalar.name) if scalar.dtype == "int32" else SymFloat(scalar.name)


def _sample(value: Any) -> Any:
    """A concrete value from which Triton learns no more than holds at every call."""
    match value:
        case SymArray():
            return _SampleTensor(value.dtype, _HINT + (value.align % _HINT != 0))
        case Sym():
            return _HINT + (divisor_of(value) % _HINT != 0)
        case SymFloat():
            return 1.0
        case tuple():
            return getattr(value, "_make", tuple)(map(_sample, value))
    return value


def _is_symbolic(value: Any) -> bool:
    return any(map(_is_symbolic, value)) if isinstance(value, tuple) else isinstance(value, SymArray | Sym | SymFloat)


def _flatten(name: str, kind: Any, value: Any) -> Iterator[Argument]:
    if isinstance(kind, tuple):
        for inner_kind, inner_value in zip(kind, value, strict=True):
            yield from _flatten(name, inner_kind, inner_value)
    elif kind == "constexpr":
        if _is_symbolic(value):
            raise BuildError(f"{name} is a constexpr, but is not known until the op is called; use the bucket's bound")
    elif isinstance(value, SymArray):
        yield Argument("ptr", expr_of(value.offset), value.base)
    elif kind not in get_args(ArgumentType):
        raise BuildError(f"{name} has the type {kind}; expected an array, an integer, a bool or a 32- or 64-bit float")
    elif isinstance(value, SymFloat):
        yield Argument(kind, value.name)
    else:
        yield Argument(kind, value if isinstance(value, float) else expr_of(value + 0))  # + 0: a bool as an int
