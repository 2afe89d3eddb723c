"""Where a plan's numbers lie in the memory that `cuLaunchKernelEx` reads. It is worked out once, for all sizes."""

import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nojit.cuda import launch_config
from nojit.errors import ArgumentError, CorruptBundleError
from nojit.format.expr import Expr, Formulas, show
from nojit.format.plan import Argument, Kernel, Launch

# The address of that memory, and the stream.
BUFFER, STREAM = "$buffer", "$stream"

CODES = {"ptr": "Q", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}

# From cuda.h.
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0
_CONFIG_BYTES, _EXTRA_BYTES = launch_config.CONFIG.size, 40


class Field(NamedTuple):
    type: str
    value: Expr | float = 0
    # For a field that changes between calls: which of a launch's arguments is added to `value`.
    varying: int | None = None


class Run(NamedTuple):
    """Neighbouring fields that the sizes decide, or one that changes between calls."""

    packer: struct.Struct
    fields: slice
    varying: int | None


class Place(NamedTuple):
    """Of one launch: the offsets of its CUlaunchConfig and its `extra` list."""

    kernel: Kernel
    config: int
    extra: int


class Packing:
    def __init__(self, launches: Iterable[Launch], varying: Sequence[str]) -> None:
        """`varying` names what each call passes: addresses, float scalars and STREAM."""
        self.fields: list[Field] = []
        self.places: list[Place] = []
        for launch in launches:
            start = _size(self.fields)
            self.places.append(Place(launch.kernel, start, start + _CONFIG_BYTES))
            self.fields += _aligned(_fields(launch, start, varying))
        self.bytes, self.runs = _size(self.fields), list(_runs(self.fields))
        self._formulas = Formulas(field.value for field in self.fields)

    def fill(self, values: Mapping[str, Any]) -> list[bytes | int]:
        """Each run's bytes, or what to add to the value that a call gives it."""
        numbers = self._formulas.evaluate(values)
        try:
            return [
                packer.pack(*numbers[fields]) if varying is None else int(numbers[fields.start])
                for packer, fields, varying in self.runs
            ]
        except (struct.error, OverflowError):
            for field, number in zip(self.fields, numbers, strict=True):
                _check_fit(field, number)
            raise


def grid_of(launch: Launch) -> tuple[Expr, ...]:
    return (*launch.grid, 1, 1, 1)[:3]


def _fields(launch: Launch, start: int, varying: Sequence[str]) -> list[Field]:
    """A CUlaunchConfig, the `extra` list, the kernel's parameters, and their size."""
    kernel, parameters = launch.kernel, [_parameter(argument, varying) for argument in launch.arguments]
    first, size = start + _CONFIG_BYTES + _EXTRA_BYTES, _size(_aligned(parameters))
    extra = _BUFFER_POINTER, ("+", BUFFER, first), _BUFFER_SIZE, ("+", BUFFER, first + size + -size % 8), _END
    return [
        *(Field("u32", value) for value in (*grid_of(launch), kernel.threads, 1, 1, kernel.shared_bytes)),
        Field("ptr", varying=varying.index(STREAM)),
        *map(Field, ("ptr", "u32"), launch_config.attributes(kernel)),
        *(Field("ptr", value) for value in extra),
        *parameters,
        Field("u64", size),
    ]


def _parameter(argument: Argument, varying: Sequence[str]) -> Field:
    if isinstance(argument.value, str) and argument.value in varying:
        return Field(argument.type, varying=varying.index(argument.value))
    if argument.base is None:
        return Field(argument.type, argument.value)
    if argument.base not in varying:
        raise CorruptBundleError(f"index.json: a plan points into {argument.base!r}, which the op does not have")
    return Field(argument.type, argument.value, varying.index(argument.base))


def _aligned(fields: Iterable[Field]) -> Iterator[Field]:
    """With the bytes between them that put each at a multiple of its width."""
    offset = 0
    for field in fields:
        width = _size([field])
        gap = -offset % width
        yield from [*[Field("u1")] * gap, field]
        offset += gap + width


def _packer(fields: Iterable[Field]) -> struct.Struct:
    return struct.Struct("=" + "".join(CODES[field.type] for field in fields))


def _size(fields: Iterable[Field]) -> int:
    return _packer(fields).size


def _runs(fields: Sequence[Field]) -> Iterator[Run]:
    for _, run in itertools.groupby(range(len(fields)), lambda at: None if fields[at].varying is None else at):
        positions = list(run)
        span = slice(positions[0], positions[-1] + 1)
        yield Run(_packer(fields[span]), span, fields[span.start].varying)


def _check_fit(field: Field, number: float) -> None:
    try:
        _packer([field]).pack(number)
    except (struct.error, OverflowError):
        name = "a constant" if isinstance(field.value, float) else show(field.value)
        raise ArgumentError(f"{name} is {number}, which does not fit the kernel's {field.type} parameter") from None
