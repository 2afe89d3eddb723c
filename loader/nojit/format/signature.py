"""What an op takes and returns. A bundle stores this as data, so the loader knows no op by name."""

import functools
import math
from dataclasses import dataclass
from typing import Annotated, Literal

from nojit.format.dtypes import known_dtype
from nojit.format.expr import Expr
from nojit.format.schema import Count, SchemaError, suggest

# The one axis of the mesh of an op that has `shards` and no `mesh`.
SHARDS_AXIS = "shards"


def _power_of_two(value: int) -> int:
    if value < 1 or value & (value - 1):
        raise ValueError(f"expected a power of two, found {value}")
    return value


def _make_plain(record: object, *fields: str) -> None:
    """Replace each bool or NumPy scalar among `fields`, such as `finfo(dtype).min`, with a number that JSON holds."""
    for field in fields:
        value = getattr(record, field)
        value = value.item() if hasattr(value, "item") else value
        object.__setattr__(record, field, int(value) if type(value) is bool else value)


@dataclass(frozen=True)
class Array:
    name: str
    dtype: Annotated[str, known_dtype]
    # A bare name takes its size from the first array that has it; every other dimension is checked.
    shape: tuple[Expr, ...]
    # CUDA: the dimensions that may have any stride. The others are packed, innermost first.
    strided: tuple[int, ...] = ()
    # CUDA: the address and the free strides are multiples of this many bytes.
    align: Annotated[int, _power_of_two] = 16
    # XLA: what fills the array up to its bucket's shape.
    pad: int | float = 0
    # The array may also come as one dimension; its last is then inferred.
    flat: bool = False
    # The manifest flag, false in this build, without which the argument is `None`.
    disabled_by: str | None = None
    # XLA: the dimension that is divided among an op's shards, or along the last axis of its mesh.
    split: int | None = None
    # XLA: the entries of a `PartitionSpec`. On a mesh, it takes the place of `split`.
    partition: tuple[str | tuple[str, ...] | None, ...] | None = None
    # XLA: the array is the uint32 data of typed PRNG keys of this implementation, such as "threefry2x32".
    key_impl: str | None = None

    def __post_init__(self) -> None:
        if self.partition is not None:
            object.__setattr__(self, "partition", tuple(self.partition))
        _make_plain(self, "pad")


@dataclass(frozen=True)
class Scalar:
    """A Python number that may differ from call to call. An integer one can appear in shapes."""

    name: str
    dtype: Literal["float32", "int32"]
    # None makes the argument required. The default need not be within the bounds, so it can mean "off".
    default: Expr | float | None = None
    low: Expr | float | None = None
    high: Expr | float | None = None

    def __post_init__(self) -> None:
        _make_plain(self, "default", "low", "high")


@dataclass(frozen=True)
class Rule:
    """`low <= array.flat[offset] <= high`, for all values of the counters in `over` at which `where` is not 0."""

    array: str
    offset: Expr
    low: Expr
    high: Expr
    meaning: str
    # Each counter runs from 0 up to its limit.
    over: dict[str, Expr] | None = None
    where: Expr = 1


@dataclass(frozen=True)
class Signature:
    """A call passes the arrays, then the scalars, then on CUDA any result that it has allocated itself."""

    arrays: tuple[Array, ...]
    # A result with the name of one of `arrays` is updated in place (CUDA) or donated (XLA).
    results: tuple[Array, ...]
    scalars: tuple[Scalar, ...] = ()
    # Checked in order under `load(check=True)`, so a rule may rely on those before it.
    rules: tuple[Rule, ...] = ()
    # XLA: the devices that the op runs on. The builder sets it from the manifest; shapes are those of whole arrays.
    shards: Count = 1
    # XLA: the named sizes whose values before padding the function also gets, as int32 scalars.
    unpadded: tuple[str, ...] = ()
    # What a named size or an integer scalar is a multiple of. Each call is checked, and Triton gets it as a hint.
    multiples: dict[str, Count] | None = None
    # XLA: the named axes that the `shards` are arranged on, outermost first. The builder sets it from the manifest.
    mesh: dict[str, Count] | None = None

    def __post_init__(self) -> None:
        if self.mesh is not None and math.prod(self.mesh.values()) != self.shards:
            raise SchemaError("mesh", f"expected {self.shards} devices in all, found {self.mesh}")
        sizes = [size for array in self.arrays for size in array.shape if isinstance(size, str)]
        sizes += [scalar.name for scalar in self.scalars if scalar.dtype == "int32"]
        for name, multiple in (self.multiples or {}).items():
            if name not in sizes:
                raise SchemaError("multiples", f"no size is named {name!r}; {suggest(name, dict.fromkeys(sizes))}")
            if not (type(multiple) is int and multiple > 0):
                raise SchemaError(f"multiples.{name}", f"expected a positive integer, found {multiple!r}")

    def multiple_of(self, name: str) -> int:
        """Return what the size or scalar `name` must be a multiple of."""
        return self.multiples.get(name, 1) if self.multiples else 1

    @property
    def axes(self) -> dict[str, int]:
        """The size of each axis of the op's mesh."""
        return self.mesh or {SHARDS_AXIS: self.shards}

    @property
    def split_count(self) -> int:
        """The number of parts of an array that has a `split`."""
        return list(self.axes.values())[-1]

    def mesh_axes_of(self, item: Array | Scalar) -> tuple[tuple[str, ...], ...]:
        """Return the mesh axes that each leading dimension of `item` is divided along."""
        if isinstance(item, Scalar):
            return ()
        if self.mesh and item.partition is not None:
            return tuple((axes,) if isinstance(axes, str) else axes or () for axes in item.partition)
        return () if item.split is None else (*[()] * item.split, (list(self.axes)[-1],))

    @functools.cached_property
    def inputs(self) -> tuple[Array, ...]:
        """The arrays that this build takes."""
        return tuple(array for array in self.arrays if array.disabled_by is None)

    @functools.cached_property
    def xla_scalars(self) -> tuple[Scalar, ...]:
        """What an executable takes after the arrays."""
        return (*self.scalars, *(Scalar(name, "int32") for name in self.unpadded))

    @functools.cached_property
    def outputs(self) -> tuple[Array, ...]:
        """The results that a call allocates."""
        taken = {array.name for array in self.arrays}
        return tuple(result for result in self.results if result.name not in taken)
