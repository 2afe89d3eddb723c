"""The interface between an op and the builder."""

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from types import FunctionType
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from nojit import binding
from nojit.format.schema import suggest
from nojit.format.signature import Signature
from nojit.format.stage import Stage
from nojit_aot.authoring import defaults
from nojit_aot.authoring.symbolic import Size
from nojit_aot.authoring.targets import CudaArch, Target
from nojit_aot.errors import BuildError

ENTRY_POINT_GROUP = "nojit.ops"

_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "fp32": "float32", "f32": "float32"}

P = TypeVar("P")

Backend = str | Callable[..., Any]


class Gpu(Protocol):
    """What a CUDA host function may ask for. It launches in the ordinary way: `kernel[grid](...)`."""

    @property
    def arch(self) -> CudaArch: ...

    @property
    def bucket(self) -> Mapping[str, int]: ...

    @property
    def tuning(self) -> Mapping[str, int]:
        """The knobs that `nojit tune` changed from their defaults for this bucket. See `Tuner`."""

    @property
    def multiprocessors(self) -> Size: ...

    def empty(self, shape: Sequence[Size], dtype: Any) -> Any:
        """Allocate uninitialized scratch memory of this `shape` for the call. `dtype` is a name or a torch dtype."""

    def zeros(self, shape: Sequence[Size], dtype: Any) -> Any:
        """Allocate scratch memory as `empty` does, and clear it at each call."""

    def view(self, array: Any, dtype: Any) -> Any:
        """Reinterpret `array` as another `dtype`, as `Tensor.view` does."""


class Xla(Protocol):
    """What a JAX function is being traced for."""

    @property
    def target(self) -> Target: ...

    @property
    def bucket(self) -> Mapping[str, int]: ...

    @property
    def shards(self) -> int:
        """The number of devices that the function's arrays are split over. It is 1 if the op has `Op.shard`."""

    @property
    def mesh(self) -> Mapping[str, int]:
        """The size of each axis that a `PartitionSpec` may name. It is empty if `shards` is 1."""

    @property
    def interpret(self) -> bool:
        """Whether the function runs on the CPU, where every `pallas_call` is interpreted."""

    def inline(self, op: "Op[Any]", params: Any, /, **arguments: Any) -> Any:
        """Trace `op` with its `params` on whole arrays, and return what the loaded op would for these `arguments`."""


@dataclass(frozen=True)
class Tuner:
    """An op's knobs, besides any autotune configs. Functions are named as "module:function", as back ends are."""

    # (params, arch: CudaArch, bucket) -> each knob's values, the default first. Builds call it too, with no GPU.
    knobs: str
    # (params, sizes, steps) -> what to time; see `nojit_aot.tuning.batches`. By default, the op's `example`.
    batches: str | None = None


@dataclass(frozen=True)
class Stages(Generic[P]):
    """Lets a server do once for a step what all its layers share: see `LoadedOp.schedule`.

    A host function gets the arrays and scalars of `Stage.schedule_signature` or `Stage.layer_signature`.
    """

    # params -> the stage, or None to build none.
    declare: Callable[[P], Stage | None]
    cuda_schedule: Backend | None = None
    cuda_layer: Backend | None = None


@dataclass(frozen=True, kw_only=True)
class Op(Generic[P]):
    """A kernel as the builder sees it.

    `reference`, `cuda` and `xla` take the signature's arrays and scalars by name. A disabled array is `None`.
    A back end is a function, or its name as "module:function", so that builds for other targets do not import it.
    """

    # A frozen dataclass of the manifest's keys. Its `__post_init__` raises `SchemaError` for an impossible mix.
    params: type[P] = defaults.NoParams  # type: ignore[assignment]
    # The named sizes that a manifest gives buckets for.
    axes: tuple[str, ...]
    signature: Callable[[P], Signature]
    # (params, **arguments) -> the results, from NumPy arrays that it leaves unchanged.
    reference: Callable[..., Any] | None = None
    # (params, sizes, rng) -> valid random arguments of these sizes, by name. Floats may be left out: see `arguments`.
    example: Callable[[P, Mapping[str, int], np.random.Generator], dict[str, Any]] = defaults.no_example
    # (params, result name, found, expected) -> how a result differs from the reference's, or None.
    compare: Callable[[P, str, NDArray[Any], NDArray[Any]], str | None] = defaults.compare
    # (gpu: Gpu, params, **arguments, **outputs) -> None: allocates scratch and launches.
    cuda: Backend | None = None
    # (xla: Xla, params, **arguments) -> the results as a tuple, or the only one bare. Scalars come as 0-d arrays.
    # Arrays are padded to the bucket, and that must not change the results: see `Signature.unpadded`.
    xla: Backend | None = None
    # Keys that give a named size exactly, as one size or a list. XLA targets need them; CUDA ignores them.
    static_sizes: tuple[str, ...] = ()
    # (params, target, sizes) -> None: raises `SchemaError` for a bucket that does not fit the target.
    check: Callable[[P, Target, Mapping[str, int]], None] | None = None
    # (params, shards) -> the params of one shard, which `xla` and `check` then get. See `Array.split`.
    # Without it, `xla` gets whole arrays, and XLA divides the work.
    shard: Callable[[P, int], P] | None = None
    tuner: Tuner | None = None
    stages: Stages[P] | None = None
    # The top-level packages whose code the op runs, if its trace depends on nothing else: no data file and no variable.
    # Its traces are then cached by those packages' Python files. Any other op is traced on every build.
    sources: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.sources, str) or not all(name.isidentifier() for name in self.sources):
            raise TypeError(f"sources: expected a tuple of the names of top-level packages, found {self.sources!r}")
        for backend in (self.cuda, self.xla):
            if not isinstance(backend, str | FunctionType | None):
                raise TypeError(f'a back end is a plain function or "module:function", not a {type(backend).__name__}')

    def arguments(self, params: P, sizes: Mapping[str, int], rng: np.random.Generator) -> dict[str, Any]:
        """Return the `example` of these `sizes`, with unit normal values for the floats that it leaves out."""
        return defaults.complete_example(self.signature(params), self.example(params, sizes, rng), sizes, rng)

    def run_reference(self, params: P, arguments: Mapping[str, Any]) -> tuple[NDArray[Any], ...]:
        """Return the reference's results for NumPy `arguments`, given by name."""
        if self.reference is None:
            raise BuildError("the op has no `reference` to check its results against; give its Op one")
        signature = self.signature(params)
        values = binding.bind(signature, arguments)
        arrays = {array.name: arguments.get(array.name) for array in signature.arrays}
        results = self.reference(params, **arrays, **{each.name: values[each.name] for each in signature.scalars})
        return tuple(results) if isinstance(results, tuple | list) else (results,)

    def inaccuracies(self, params: P, found: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> list[str]:
        """Describe each result in `found` that `compare` rejects, given the reference's in `expected`."""
        return [
            f"{result.name} against the reference: {problem}"
            for result, ours, theirs in zip(self.signature(params).results, found, expected, strict=True)
            if (problem := self.compare(params, result.name, ours, theirs))
        ]


def backend_name(backend: Backend | None) -> str | None:
    return f"{backend.__module__}:{backend.__qualname__}" if callable(backend) else backend


def resolve_backend(backend: Backend | None) -> Callable[..., Any]:
    """Return the function that `backend` is or names. This imports its compiler."""
    function: Callable[..., Any] = backend if callable(backend) else pkgutil.resolve_name(str(backend))
    return function


@functools.cache
def op_reference(name: str) -> str:
    """Return "module:attribute" for the name of an entry point. A name that has that form is returned as it is."""
    if ":" in name:
        return name
    known = {entry.name: entry.value for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}
    if name not in known:
        raise ValueError(f"unknown kernel {name!r}; {suggest(name, sorted(known))}")
    return known[name]


def find_op(name: str) -> Op[Any]:
    """Import an op by `name`, which is an entry point or "module:attribute"."""
    reference = op_reference(name)
    try:
        op = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {reference!r}: {error}; install the package that has it") from None
    if not isinstance(op, Op):
        raise ValueError(f"expected {reference!r} to be a nojit_aot.Op, found a {type(op).__name__}")
    return op


def dtype_among(*allowed: str) -> Callable[[str], str]:
    """Return a check that a key is an `allowed` dtype: `Annotated[str, dtype_among("bfloat16", "float32")]`."""

    def check(name: str) -> str:
        name = _DTYPE_ALIASES.get(name, name)
        if name not in allowed:
            raise ValueError(f"unknown dtype {name!r}; {suggest(name, allowed)}")
        return name

    return check
