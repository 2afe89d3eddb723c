"""Interval arithmetic: the range of an integer expression, given the ranges of its names."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from nojit.format.expr import Expr, evaluate


class Range(NamedTuple):
    """Both ends are included, and either may be infinite."""

    low: float = -math.inf
    high: float = math.inf


def range_of(expr: Expr, names: Mapping[str, Range]) -> Range:
    """Return a range that holds every value of `expr`, if each of its names stays within its range in `names`."""
    operators = {name: lambda left, right, name=name: combine(name, left, right) for name in _RULES}
    return _as_range(evaluate(expr, names, operators))


def combine(operator: str, left: Range | int, right: Range | int) -> Range:
    """Return a range that holds every value of `left operator right`."""
    return _RULES[operator](_as_range(left), _as_range(right))


def _as_range(value: Range | int) -> Range:
    return value if isinstance(value, Range) else Range(value, value)


def _product(left: Range, right: Range) -> Range:
    corners = [a * b if a and b else 0 for a in left for b in right]  # 0 * inf would be NaN
    return Range(min(corners), max(corners))


def _quotient(left: Range, right: Range) -> Range:
    if right.low < 0:
        return _either_sign(left)
    # A call that divides by zero is refused.
    corners = [a if math.isinf(a) else a // max(b, 1) for a in left for b in right]
    return Range(min(corners), max(corners))


def _remainder(left: Range, right: Range) -> Range:
    if right.low < 0:
        return _either_sign(right)
    return Range(0, min(max(right.high - 1, 0), left.high if left.low >= 0 else math.inf))


def _either_sign(bounds: Range) -> Range:
    largest = max(map(abs, bounds))
    return Range(-largest, largest)


_RULES: dict[str, Callable[[Range, Range], Range]] = {
    "+": lambda left, right: Range(left.low + right.low, left.high + right.high),
    "-": lambda left, right: Range(left.low - right.high, left.high - right.low),
    "*": _product,
    "//": _quotient,
    "%": _remainder,
    "<": lambda left, right: Range(int(left.high < right.low), int(left.low < right.high)),
    "min": lambda left, right: Range(*map(min, left, right)),
    "max": lambda left, right: Range(*map(max, left, right)),
}
