"""Match a call's arguments to a signature, and learn the named sizes from them."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from nojit.errors import ArgumentError
from nojit.format.expr import evaluate, show
from nojit.format.schema import suggest
from nojit.format.signature import Array, Scalar, Signature

Shape = tuple[int, ...]

_PYTHON_TYPES: dict[str, tuple[Any, type]] = {"float32": (numbers.Real, float), "int32": (numbers.Integral, int)}
_LARGEST = {"float32": 3.4028234663852886e38, "int32": 2**31 - 1}


def parameter_names(signature: Signature, outputs: Sequence[Array]) -> list[str]:
    parameters: list[Array | Scalar] = [*signature.arrays, *signature.scalars, *outputs]
    return [parameter.name for parameter in parameters]


def name_arguments(
    signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Sequence[Array] = ()
) -> dict[str, Any]:
    """Return the arguments that are not `None`, by name. `outputs` are the results that the caller may pass."""
    names = parameter_names(signature, outputs)
    if len(args) > len(names):
        raise ArgumentError(f"expected at most {len(names)} arguments ({', '.join(names)}), found {len(args)}")
    named = dict(zip(names, args, strict=False))
    for name in kwargs:
        if name not in names:
            raise ArgumentError(f"there is no argument {name!r}; {suggest(name, names)}")
        if name in named:
            raise ArgumentError(f"{name} is given twice, by position and by name")
    named = {name: value for name, value in (named | dict(kwargs)).items() if value is not None}
    for array in signature.arrays:
        if array.disabled_by is None and array.name not in named:
            raise ArgumentError(f"{array.name} is missing; expected {_describe(array)}")
        if array.disabled_by is not None and array.name in named:
            raise ArgumentError(f"{array.name} must be None; to pass it, build with `{array.disabled_by} = true`")
    return named


def bind(signature: Signature, named: Mapping[str, Any]) -> dict[str, Any]:
    """Check the dtypes, shapes and scalars of the arguments `named`. Return every named size and scalar."""
    values = named_sizes(signature.inputs, named)
    for scalar in signature.scalars:
        values[scalar.name] = _scalar_value(scalar, named.get(scalar.name), values)
    for name, multiple in signature.multiples.items() if signature.multiples else ():
        if values.get(name, 0) % multiple:
            raise ArgumentError(f"{name}: expected a multiple of {multiple}, found {values[name]}")
    for array in (*signature.inputs, *signature.outputs):
        if array.name in named:
            _check_array(array, named[array.name], values)
    return values


def named_sizes(arrays: Sequence[Array], named: Mapping[str, Any]) -> dict[str, Any]:
    """Read each named size from the first of `arrays` that has it. `named` holds the arguments."""
    values: dict[str, Any] = {}
    for array in arrays:
        shape = named[array.name].shape
        if len(shape) == len(array.shape):
            for dimension, size in zip(array.shape, shape, strict=True):
                if isinstance(dimension, str):
                    values.setdefault(dimension, size)
        elif len(shape) == 1 and array.flat and isinstance(array.shape[-1], str):
            rows = math.prod(evaluate(dimension, values) for dimension in array.shape[:-1])
            values.setdefault(array.shape[-1], shape[0] // rows if rows else 0)
        else:
            raise ArgumentError(f"{array.name}: expected {_describe(array)}, found the shape {list(shape)}")
    return values


def shape_of(array: Array, values: Mapping[str, Any]) -> Shape:
    return tuple([size if type(size) is int else evaluate(size, values) for size in array.shape])


def contiguous_strides(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the row-major strides of `shape`, in elements. The sizes may be symbolic."""
    return tuple([math.prod(shape[dimension + 1 :]) for dimension in range(len(shape))])


def check_no_overlap(name: str, shape: Sequence[int], strides: Sequence[int]) -> None:
    """Refuse to write the array `name` if its `strides` may put two elements at one address."""
    extent = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < extent and 0 not in shape:
            raise ArgumentError(f"{name} is written, so its elements must not overlap; its strides are {strides}")
        extent += stride * (size - 1)


def scalar_bounds(scalar: Scalar, values: Mapping[str, Any]) -> tuple[float, float]:
    largest = _LARGEST[scalar.dtype]
    low, high = (-largest if scalar.low is None else scalar.low), (largest if scalar.high is None else scalar.high)
    return _number(low, values), _number(high, values)


def _number(value: Any, values: Mapping[str, Any]) -> Any:
    return value if isinstance(value, float) else evaluate(value, values)


def _scalar_value(scalar: Scalar, given: Any, values: Mapping[str, Any]) -> Any:
    kind, convert = _PYTHON_TYPES[scalar.dtype]
    if given is None and scalar.default is not None:
        return convert(_number(scalar.default, values))
    if not isinstance(given, kind) or isinstance(given, bool):
        raise ArgumentError(f"{scalar.name}: expected a Python {convert.__name__}, found {type(given).__name__}")
    low, high = scalar_bounds(scalar, values)
    if not low <= given <= high:
        raise ArgumentError(f"{scalar.name}: expected {low:.10g} to {high:.10g}, found {given}")
    return convert(given)


def _check_array(array: Array, given: Any, values: Mapping[str, Any]) -> None:
    dtype = str(given.dtype).removeprefix("torch.")
    if dtype != array.dtype:
        raise ArgumentError(f"{array.name}: expected the dtype {array.dtype}, found {dtype}")
    expected, found = shape_of(array, values), tuple(given.shape)
    if found != expected and not (array.flat and found == (math.prod(expected),)):
        flat = ", or the same flattened" if array.flat else ""
        raise ArgumentError(
            f"{array.name}: expected {_describe(array)} = {list(expected)}{flat}, found the shape {list(found)}"
        )


def _describe(array: Array) -> str:
    return f"{array.dtype} [{', '.join(map(show, array.shape))}]"
