"""Expressions stored as data: a number, a name, or `(operator, left, right)`."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

from nojit.errors import ArgumentError, CorruptBundleError

MAX_DEPTH = 64
# Far more than any size needs. It keeps a long chain of products from taking minutes.
MAX_BITS = 256

Operators = Mapping[str, Callable[[Any, Any], Any]]

OPERATORS: Operators = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "<": operator.lt,
    "min": min,
    "max": max,
}

# A `Formula` has two more. Unlike `**`, `math.pow` never makes a huge integer or a complex number.
_ALL_OPERATORS: Operators = {**OPERATORS, "/": operator.truediv, "pow": math.pow}

# Only in a `Rule`: the element of an array at a row-major offset.
ELEMENT = "at"


def _parse(value: Any, floats: bool = False, depth: int = 0) -> Any:
    if type(value) is str or (type(value) is int and abs(value) < 2**64) or (floats and type(value) is float):
        return value
    if depth == MAX_DEPTH:
        raise ValueError(f"an expression is nested more than {MAX_DEPTH} deep")
    match value:
        case (str(name), left, right) if name in (_ALL_OPERATORS if floats else OPERATORS) or name == ELEMENT:
            return name, _parse(left, floats, depth + 1), _parse(right, floats, depth + 1)
    raise ValueError("expected an integer, a name or [operator, left, right]")


# An integer expression.
Expr = Annotated[int | str | tuple[Any, ...], _parse]
# An expression that may also have floats.
Formula = Annotated[int | float | str | tuple[Any, ...], functools.partial(_parse, floats=True)]


def evaluate(expr: Expr, values: Mapping[str, Any], operators: Operators = _ALL_OPERATORS) -> Any:
    """Return the value of `expr`, given the `values` of its names. Other `operators` allow arrays or symbols."""
    if isinstance(expr, int):
        return expr
    if isinstance(expr, str) and expr in values:
        return values[expr]
    return _formula(expr).evaluate(values, operators)[0]


class Formulas:
    """Formulas flattened into a list of steps, in which a shared subexpression is evaluated once."""

    def __init__(self, formulas: Iterable[Formula], of_call: bool = False) -> None:
        """With `of_call`, a division by zero or the like is blamed on the call's arguments, not on the bundle."""
        self._of_call = of_call
        self._positions: dict[Any, int] = {}
        # Each distinct subexpression, after its operands.
        self._parts: list[Any] = []
        self._names: list[tuple[int, str]] = []
        self._steps: list[tuple[int, str, int, int]] = []
        self._results = [self._position(formula) for formula in formulas]

    def evaluate(self, values: Mapping[str, Any], operators: Operators = _ALL_OPERATORS) -> list[Any]:
        """Return the value of each formula, in order, given the `values` of their names."""
        known = self._parts.copy()
        try:
            for at, name in self._names:
                known[at] = values[name]
            for at, name, left, right in self._steps:
                known[at] = result = operators[name](known[left], known[right])
                if type(result) is int and result.bit_length() > MAX_BITS:
                    raise OverflowError(f"more than {MAX_BITS} bits")
        except (KeyError, ArithmeticError, ValueError) as error:
            part = show(self._parts[at])[:200]
            if self._of_call and not isinstance(error, KeyError):
                raise ArgumentError(f"cannot compute {part} for these arguments: {error}") from None
            raise CorruptBundleError(f"index.json: cannot evaluate {part}: {error!r}") from None
        return [known[at] for at in self._results]

    def _position(self, part: Any) -> int:
        # A leaf is keyed by its text, since 0, 0.0 and -0.0 are equal.
        key: Any = (part[0], self._position(part[1]), self._position(part[2])) if type(part) is tuple else repr(part)
        if key not in self._positions:
            self._positions[key] = at = len(self._parts)
            self._parts.append(part)
            if type(part) is tuple:
                self._steps.append((at, key[0], key[1], key[2]))
            elif type(part) is str:
                self._names.append((at, part))
        return self._positions[key]


@functools.lru_cache(maxsize=1024)
def _formula(expr: Expr) -> Formulas:
    return Formulas([expr])


def names_in(formula: Formula) -> set[str]:
    """Return the names that `formula` uses."""
    if isinstance(formula, tuple):
        return names_in(formula[1]) | names_in(formula[2])
    return {formula} if isinstance(formula, str) else set()


def show(expr: Formula) -> str:
    """Write `expr` as in Python, for a message."""
    if not isinstance(expr, tuple):
        return str(expr)
    name, left, right = expr
    return f"{name}({show(left)}, {show(right)})" if name.isalpha() else f"({show(left)} {name} {show(right)})"
