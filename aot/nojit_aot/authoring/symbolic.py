"""Integers whose values are known only at the call. Arithmetic on them builds the expressions of a bundle."""

import math
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from nojit.format.expr import ELEMENT, OPERATORS, Expr, show
from nojit_aot.errors import BuildError


@dataclass(frozen=True, eq=False)
class Sym:
    expr: Expr
    # Every value is a multiple of this; the compiler may be told so.
    divisor: int = 1

    def __add__(self, other: "Size") -> "Sym":
        return _apply("+", self, other)

    def __radd__(self, other: int) -> "Sym":
        return _apply("+", self, other)

    def __sub__(self, other: "Size") -> "Sym":
        return _apply("-", self, other)

    def __rsub__(self, other: int) -> "Sym":
        return _apply("-", other, self)

    def __mul__(self, other: "Size") -> "Sym":
        return _apply("*", self, other)

    def __rmul__(self, other: int) -> "Sym":
        return _apply("*", self, other)

    def __floordiv__(self, other: "Size") -> "Sym":
        return _apply("//", self, other)

    def __rfloordiv__(self, other: int) -> "Sym":
        return _apply("//", other, self)

    def __mod__(self, other: "Size") -> "Sym":
        return _apply("%", self, other)

    def __rmod__(self, other: int) -> "Sym":
        return _apply("%", other, self)

    def __neg__(self) -> "Sym":
        return _apply("-", 0, self)

    # A comparison is 1 or 0, so `*` is "and".
    def __lt__(self, other: "Size") -> "Sym":
        return _apply("<", self, other)

    def __gt__(self, other: "Size") -> "Sym":
        return _apply("<", other, self)

    def __le__(self, other: "Size") -> "Sym":
        return self < other + 1

    def __ge__(self, other: "Size") -> "Sym":
        return self > other - 1

    def _refuse(self, *_: object) -> NoReturn:
        raise BuildError(
            f"{show(self.expr)} is not known until the op is called, so Python cannot branch on it or convert it; "
            "use the bucket's bound, or `minimum`, `maximum` and integer arithmetic"
        )

    __bool__ = __index__ = __float__ = __eq__ = __ne__ = __truediv__ = __rtruediv__ = _refuse


Size: TypeAlias = int | Sym


def symbols(names: str) -> tuple[Sym, ...]:
    return tuple(Sym(name) for name in names.split())


def expr_of(size: Size) -> Expr:
    return size.expr if isinstance(size, Sym) else size


def size_of(expr: Expr) -> Size:
    return expr if isinstance(expr, int) else Sym(expr)


def divisor_of(size: Size) -> int:
    return size.divisor if isinstance(size, Sym) else abs(size)


def cdiv(size: Size, step: Size) -> Size:
    return (size + (step - 1)) // step


def minimum(left: Size, right: Size) -> Size:
    return _either("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    return _either("max", left, right)


def element(array: str, offset: Size) -> Sym:
    """For a `Rule`: the element of an array at a row-major offset. The array needs a rule of its own."""
    return Sym((ELEMENT, array, expr_of(offset)))


def _either(name: str, left: Size, right: Size) -> Size:
    if isinstance(left, int) and isinstance(right, int):
        return int(OPERATORS[name](left, right))
    return _apply(name, left, right)


def _apply(name: str, left: Size, right: Size) -> Sym:
    if not (isinstance(left, int | Sym) and isinstance(right, int | Sym)):
        raise BuildError(f"a launch plan has only integer arithmetic, found {left!r} {name} {right!r}")
    if isinstance(left, Sym) and (name, expr_of(right)) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
        return left
    first, second = divisor_of(left), divisor_of(right)
    if name == "*":
        divisor = first * second
    elif name == "//":
        divisor = first // second if isinstance(right, int) and first % second == 0 else 1
    else:
        divisor = 1 if name == "<" else math.gcd(first, second)
    return Sym((name, expr_of(left), expr_of(right)), divisor)
