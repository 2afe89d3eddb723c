"""Strict conversion between parsed JSON or TOML and frozen dataclasses, driven by their annotations.

`Annotated[T, check]` decodes a `T` and passes it through `check`, which raises `ValueError` to refuse it.
"""

import dataclasses
import functools
import reprlib
import types
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")

MAX_COUNT = 2**31 - 1

_NOUNS: dict[type, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "a table",
}


class SchemaError(Exception):
    """A value that does not match its schema. `key` is its dotted path."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}" if self.key else self.problem

    def under(self, parent: object) -> "SchemaError":
        """Return this error with the key `parent` in front of its path."""
        return SchemaError(f"{parent}.{self.key}" if self.key else str(parent), self.problem)


def _positive(value: int) -> int:
    if not 0 < value <= MAX_COUNT:
        raise ValueError(f"expected an integer from 1 to {MAX_COUNT}, found {value}")
    return value


Count = Annotated[int, _positive]


def suggest(found: str, known: Iterable[str]) -> str:
    """Return the end of an error message about the unknown name `found`: the nearest of `known`, or all of them."""
    import difflib  # imported late, since only errors need it

    known = list(known)
    close = difflib.get_close_matches(found[:100], known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"expected one of: {', '.join(known) or '(none)'}"


def decode(kind: type[T], value: object) -> T:
    """Convert `value`, as parsed from JSON or TOML, to the type `kind`, or raise `SchemaError`."""
    return typing.cast(T, _convert(_decoders(typing.cast(Any, kind)), value))


def encode(value: Any) -> Any:
    """Convert `value` to dicts and lists, as the inverse of `decode`. Fields at their defaults are left out."""
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: encode(item) for field, item in fields if not _is_same(item, field.default)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    return [encode(item) for item in value] if isinstance(value, tuple | list) else value


def _is_same(value: object, default: object) -> bool:
    """Compare the types too, since 0 equals -0.0 in Python but not in a kernel."""
    return type(value) is type(default) and value == default


# For each type of parsed value that an annotation admits, how to convert it.
_Decoders = dict[type, Callable[[Any], Any]]


class _Field(NamedTuple):
    decoders: _Decoders
    required: bool


def _convert(decoders: _Decoders, value: object, key: object = None) -> Any:
    try:
        if (decoder := decoders.get(type(value))) is None:
            kinds = [kind for kind in decoders if kind in _NOUNS and not (kind is int and float in decoders)]
            raise ValueError(f"expected {' or '.join(_NOUNS[kind] for kind in kinds)}, found {reprlib.repr(value)}")
        return decoder(value)
    except (ValueError, OverflowError) as error:
        raise SchemaError("" if key is None else str(key), str(error)) from None
    except SchemaError as error:
        raise (error if key is None else error.under(key)) from None


def _same(value: T) -> T:
    return value


def _chain(first: Callable[[Any], Any], then: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: then(first(value))


def _choice(choices: tuple[str, ...], value: str) -> str:
    if value not in choices:
        raise ValueError(f"unknown value {reprlib.repr(value)}; {suggest(value, choices)}")
    return value


def _record(kind: type[T], fields: dict[str, _Field], table: dict[str, object]) -> T:
    for key in table:
        if key not in fields:
            raise SchemaError(key, f"unknown key; {suggest(key, fields)}")
    for key, field in fields.items():
        if field.required and key not in table:
            raise SchemaError(key, "this key is required; add it")
    return kind(**{key: _convert(fields[key].decoders, value, key) for key, value in table.items()})


@functools.cache
def _decoders(kind: Any) -> _Decoders:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return {parsed: _chain(decoder, arguments[1]) for parsed, decoder in _decoders(arguments[0]).items()}
    if origin in (typing.Union, types.UnionType):
        return {parsed: decoder for member in arguments[::-1] for parsed, decoder in _decoders(member).items()}
    if origin is Literal:
        return {str: functools.partial(_choice, arguments)}
    if origin is tuple:
        item = _decoders(arguments[0])
        return {list: lambda values: tuple([_convert(item, value, at) for at, value in enumerate(values)])}
    if origin is dict:
        item = _decoders(arguments[1])
        return {dict: lambda table: {key: _convert(item, value, key) for key, value in table.items()}}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind, include_extras=True)
        fields = {
            field.name: _Field(_decoders(hints[field.name]), field.default is field.default_factory)  # both MISSING
            for field in dataclasses.fields(kind)
        }
        return {dict: functools.partial(_record, kind, fields)}
    if kind is Any:
        return dict.fromkeys([*_NOUNS, types.NoneType], _same)
    return {int: float, float: _same} if kind is float else {kind: _same}
