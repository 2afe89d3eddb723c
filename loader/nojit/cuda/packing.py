"""Lay out a launch plan's numbers in the memory that `cuLaunchKernelEx` reads. One layout serves all sizes."""

import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nojit.cuda import driver, launch_config
from nojit.cuda.computed import Computed, float_argument, tensor_map_argument
from nojit.errors import ArgumentError, CorruptBundleError
from nojit.format.expr import Expr, Formula, Formulas, names_in, show
from nojit.format.plan import Argument, Kernel, Launch

# The address of that memory, and the stream.
BUFFER, STREAM = "$buffer", "$stream"

CODES = {"ptr": "Q", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}

# From cuda.h.
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0
_CONFIG_BYTES, _EXTRA_BYTES, _POINTER_BYTES = launch_config.CONFIG.size, 40, 8


class Field(NamedTuple):
    type: str
    value: Formula = 0
    # For a field that changes between calls: the positions of the launcher's arguments that it depends on.
    varying: tuple[int, ...] = ()
    # How it follows from them. If None, there is one, and `value` is added to it.
    computed: Computed | None = None


class Run(NamedTuple):
    """Neighbouring fields that depend only on the sizes, or one field that changes between calls."""

    packer: struct.Struct
    fields: slice


class Place(NamedTuple):
    """Where one launch lies in the memory."""

    kernel: Kernel
    # The offset of its CUlaunchConfig.
    config: int
    # The offset of its `extra` list if `is_packed`, or else of a list of pointers to its parameters.
    parameters: int
    is_packed: bool


class Packing:
    def __init__(self, launches: Iterable[Launch], varying: Sequence[str], gpu: driver.Device) -> None:
        """Lay out `launches` for `gpu`. `varying` names what each call passes: addresses, float scalars and STREAM."""
        self.fields: list[Field] = []
        self.places: list[Place] = []
        for launch in launches:
            config, parameters = _size(self.fields), _size(self.fields) + _CONFIG_BYTES
            self.places.append(Place(launch.kernel, config, parameters, not launch.tensor_maps))
            fields = [_parameter(argument, launch, varying, gpu) for argument in launch.arguments]
            listed = _by_pointer(fields, launch, parameters) if launch.tensor_maps else _packed(fields, parameters)
            self.fields += _aligned([*_config(launch, varying), *listed])
        self.bytes, self.runs = _size(self.fields), list(_runs(self.fields))
        self._formulas = Formulas((field.value for field in self.fields), of_call=True)
        self._fills = [(packer, fields, self.fields[fields.start]) for packer, fields in self.runs]

    def fill(self, values: Mapping[str, Any]) -> list[Any]:
        """Return, for these sizes, each run's bytes, or else what to add to its argument or the function to call."""
        numbers = self._formulas.evaluate(values)
        try:
            return [
                (first.computed(values) if first.computed else int(numbers[fields.start]))
                if first.varying
                else packer.pack(*numbers[fields])
                for packer, fields, first in self._fills
            ]
        except (struct.error, OverflowError):
            for field, number in zip(self.fields, numbers, strict=True):
                _check_fit(field, number)
            raise


def grid_of(launch: Launch) -> tuple[Expr, ...]:
    """Return the grid of `launch` with all three dimensions."""
    return (*launch.grid, 1, 1, 1)[:3]


def _config(launch: Launch, varying: Sequence[str]) -> list[Field]:
    kernel = launch.kernel
    return [
        *(Field("u32", value) for value in (*grid_of(launch), kernel.threads, 1, 1, kernel.shared_bytes)),
        Field("ptr", varying=(varying.index(STREAM),)),
        *map(Field, ("ptr", "u32"), launch_config.attributes(kernel)),
    ]


def _packed(parameters: list[Field], start: int) -> list[Field]:
    """Return the `extra` list, the parameters as the kernel takes them, and their size."""
    first, size = start + _EXTRA_BYTES, _size(_aligned(parameters))
    extra = _BUFFER_POINTER, ("+", BUFFER, first), _BUFFER_SIZE, ("+", BUFFER, first + size + -size % 8), _END
    return [*(Field("ptr", value) for value in extra), *parameters, Field("u64", size)]


def _by_pointer(parameters: list[Field], launch: Launch, start: int) -> list[Field]:
    """Return a pointer to each parameter, and then the parameters. The driver knows where a tensor map must go."""
    pointers, values, at = [], list[Field](), start + len(parameters) * _POINTER_BYTES
    for argument, field in zip(launch.arguments, parameters, strict=True):
        if argument.type == "tensor_map":
            pointers.append(field)
        else:
            pointers.append(Field("ptr", ("+", BUFFER, at + _size(values))))
            values += [field, *[Field("u1")] * (_POINTER_BYTES - _size([field]))]
    return pointers + values


def _parameter(argument: Argument, launch: Launch, varying: Sequence[str], gpu: driver.Device) -> Field:
    kind, value = argument.type, argument.value
    if kind == "tensor_map":
        descriptor, layout = launch.descriptors[at := int(str(value))], launch.tensor_maps[at]
        encode = tensor_map_argument(descriptor, layout, gpu)
        return Field("ptr", 0, (_position(descriptor.base, varying),), encode)
    if argument.base is not None:
        return Field(kind, value, (_position(argument.base, varying),))
    if not (scalars := sorted(names_in(value).intersection(varying))):
        return Field(kind, value)
    positions = tuple(map(varying.index, scalars))
    if isinstance(value, str):
        return Field(kind, 0, positions)
    return Field(kind, value, positions, float_argument(value, kind, scalars))


def _position(array: str, varying: Sequence[str]) -> int:
    if array not in varying:
        raise CorruptBundleError(f"index.json: a launch plan points into {array!r}, which the op does not have")
    return varying.index(array)


def _aligned(fields: Iterable[Field]) -> Iterator[Field]:
    """Insert the padding that puts each of `fields` at a multiple of its width."""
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
    for _, run in itertools.groupby(range(len(fields)), lambda at: at if fields[at].varying else None):
        positions = list(run)
        span = slice(positions[0], positions[-1] + 1)
        yield Run(_packer(fields[span]), span)


def _check_fit(field: Field, number: float) -> None:
    try:
        _packer([field]).pack(number)
    except (struct.error, OverflowError):
        name = "a constant" if isinstance(field.value, float) else show(field.value)
        advice = "; annotate it as tl.int64, or give its sizes buckets, and build again" * (field.type == "i32")
        problem = f"{name} is {number}, which does not fit the kernel's {field.type} parameter"
        raise ArgumentError(problem + advice) from None
