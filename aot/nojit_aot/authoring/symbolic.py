"""Numbers that are known only when an op is called. Arithmetic on them builds the expressions of a bundle."""

import math
import numbers
import operator
from collections import Counter
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from nojit.format.expr import ELEMENT, MAX_DEPTH, OPERATORS, Expr, Formula, show
from nojit_aot.authoring.ranges import Range, combine
from nojit_aot.authoring.stand_in import StandIn, refuse

_ASSOCIATIVE = ("+", "*", "min", "max")
_ANY_INTEGER = Range()


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real)


def _operator(name: str, reflected: bool = False) -> Any:
    def method(self: Any, other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        return _apply(name, other, self) if reflected else _apply(name, self, other)

    return method


class _Number(StandIn):
    """The arithmetic that integers and floats share."""

    expr: Formula

    __add__, __sub__, __mul__, __floordiv__, __mod__ = map(_operator, ("+", "-", "*", "//", "%"))
    __rsub__, __rfloordiv__, __rmod__ = (_operator(name, reflected=True) for name in ("-", "//", "%"))
    __radd__, __rmul__ = __add__, __mul__
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Make `isinstance` and `match` see an int or a float."""
        return self._real_type()

    def __repr__(self) -> str:
        return show(self.expr)

    def __copy__(self, *_: Any) -> Any:
        return self

    __deepcopy__ = __copy__

    def __abs__(self) -> Any:
        return _apply("max", self, self * -1) + 0

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other


@dataclass(frozen=True, eq=False, repr=False)
class SymFloat(_Number):
    """A float. A call computes it in double precision, as Python does."""

    expr: Formula

    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)

    def __neg__(self) -> Any:
        return self * -1

    def _real_type(self) -> type:
        return float

    def _refuse(self, use: str) -> NoReturn:
        refuse(
            f"the float {self!r} is not known until the op is called, so Python cannot branch on it or convert it "
            f"({use}); use + - * / ** or `minimum` and `maximum`, or `cdiv` for sizes, or decide inside the kernel"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Sym(_Number):
    """An integer. A comparison gives a `Sym` that is 1 or 0, and Python can branch on it only if its range decides."""

    expr: Expr
    # Every value is a multiple of this, which the compiler may be told.
    divisor: int = 1
    range: Range = _ANY_INTEGER
    is_bool: bool = False
    # If it is a product, what was multiplied.
    factors: tuple["Size", ...] = ()

    def __neg__(self) -> Any:
        return 0 - self

    def __pow__(self, power: Any) -> Any:
        if isinstance(power, Sym):
            self._refuse("__pow__")
        return math.prod([self] * power) if isinstance(power, int) and power >= 0 else _apply("pow", self, power)

    def __lshift__(self, bits: int) -> Any:
        return self * (1 << operator.index(bits))

    def __rshift__(self, bits: int) -> Any:
        return self // (1 << operator.index(bits))

    def __lt__(self, other: "Size") -> "Sym":
        return _less(self, other)

    def __gt__(self, other: "Size") -> "Sym":
        return _less(other, self)

    def __le__(self, other: "Size") -> "Sym":
        return self < other + 1

    def __ge__(self, other: "Size") -> "Sym":
        return self > other - 1

    def __eq__(self, other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        return _settled(is_same(self, other) or (self <= other) & (self >= other))

    def __ne__(self, other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        return _settled(not is_same(self, other) and (self < other) | (self > other))

    def __and__(self, other: Any) -> "Sym":
        return self._logical("min", other)

    def __or__(self, other: Any) -> "Sym":
        return self._logical("max", other)

    __rand__, __ror__ = __and__, __or__

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __bool__(self) -> bool:
        return not self.range.low <= 0 <= self.range.high or bool(self.__index__())

    def __index__(self) -> int:
        value = known(self)
        return self._refuse("") if value is None else int(value)

    __int__ = __index__

    def _logical(self, name: str, other: Any) -> "Sym":
        if not (self.is_bool and isinstance(other, bool)):
            self._refuse("& and | take only comparisons")
        return _typed(_apply(name, self, other), is_bool=True)

    def _real_type(self) -> type:
        return bool if self.is_bool else int

    def _refuse(self, use: str) -> NoReturn:
        refuse(
            f"{self!r} is not known until the op is called, so Python cannot branch on it or convert it"
            f"{use and f' ({use})'}; use `minimum`, `maximum` and arithmetic, or the bound in `gpu.bucket`, "
            "or fix the size or its `multiples` in the signature"
        )


Size: TypeAlias = int | Sym


def symbols(names: str) -> tuple[Sym, ...]:
    """Return a `Sym` for each of the space-separated `names`, to write the expressions of a signature with."""
    return tuple(Sym(name) for name in names.split())


def expr_of(size: Size) -> Expr:
    """Return `size` as a bundle stores it."""
    return size.expr if isinstance(size, Sym) else operator.index(size)


def size_of(expr: Expr) -> Size:
    """Wrap `expr` so that it takes arithmetic."""
    return expr if isinstance(expr, int) else Sym(expr)


def divisor_of(size: Size) -> int:
    """Return a number that divides every value of `size`."""
    return size.divisor if isinstance(size, Sym) else abs(size)


def known(size: Size) -> int | None:
    """Return the value of `size` if it is the same at every call, or else None."""
    if not isinstance(size, Sym):
        return size
    return size._real_type()(size.range.low) if size.range.low == size.range.high else None


def is_same(left: Size, right: Size) -> bool:
    """Tell whether `left` and `right` are the same product. If not, they may still be equal."""
    (first, first_symbols), (second, second_symbols) = _split(left), _split(right)
    return first == second and Counter(map(expr_of, first_symbols)) == Counter(map(expr_of, second_symbols))


def divide(total: Size, part: Size) -> tuple[Size, Size]:
    """Return the quotient of `total` and `part` with common factors cancelled, and what is 0 if it is exact."""
    (above, kept), (below, cancelling) = _split(total), _split(part)
    common = math.gcd(above, below) or 1
    denominator: Size = below // common
    for factor in cancelling:
        if (at := next((at for at, each in enumerate(kept) if each.expr == factor.expr), None)) is None:
            denominator *= factor
        else:
            del kept[at]
    numerator = math.prod(kept, start=above // common)
    return numerator // denominator, numerator % denominator


def cdiv(size: Size, step: Size) -> Size:
    """Divide `size` by `step`, rounding up."""
    return (size + (step - 1)) // step


def minimum(left: Size, right: Size) -> Size:
    """Return the smaller of `left` and `right`. Unlike `min`, it takes numbers that are not known yet."""
    return _either("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    """Return the larger of `left` and `right`. Unlike `max`, it takes numbers that are not known yet."""
    return _either("max", left, right)


def element(array: str, offset: Size) -> Sym:
    """Refer, in a `Rule`, to the element of `array` at a row-major `offset`. The array needs a rule of its own."""
    return Sym((ELEMENT, array, expr_of(offset)))


def _either(name: str, left: Size, right: Size) -> Size:
    symbolic = isinstance(left, _Number) or isinstance(right, _Number)
    result: Size = _apply(name, left, right) if symbolic else OPERATORS[name](left, right) + 0
    return result


def _less(left: Size, right: Size) -> Sym:
    if not isinstance(result := _apply("<", left, right), Sym):
        result._refuse("a comparison with a float")
    return _typed(result, is_bool=True)


def _typed(size: Sym, is_bool: bool) -> Sym:
    return Sym(size.expr, size.divisor, size.range, is_bool, size.factors)


def _settled(condition: Any) -> Any:
    return condition if known(condition) is None else known(condition)


def _split(size: Size) -> tuple[int, list[Sym]]:
    """Return the constant factor of `size`, and its other factors."""
    factors = size.factors or (size,) if isinstance(size, Sym) else (size,)
    symbolic = [each for each in factors if isinstance(each, Sym)]
    return math.prod(each for each in factors if not isinstance(each, Sym)), symbolic


def _apply(name: str, left: Any, right: Any) -> Any:
    left, right = _operand(left), _operand(right)
    expr = name, *(each.expr if isinstance(each, _Number) else each for each in (left, right))
    if name not in OPERATORS or isinstance(left, float) or isinstance(right, float):
        return SymFloat(_shallow(expr))
    if isinstance(left, Sym) and (name, expr_of(right)) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
        return _typed(left, is_bool=False)
    first, second = divisor_of(left), divisor_of(right)
    bounds = combine(name, *(each.range if isinstance(each, Sym) else each for each in (left, right)))
    divides = name in ("//", "%") and not isinstance(right, Sym) and first % second == 0
    if name == "*":
        (a, a_symbols), (b, b_symbols) = _split(left), _split(right)
        return Sym(_within_depth(expr), first * second, bounds, factors=(a * b, *a_symbols, *b_symbols))
    if name == "//" and divides:
        return Sym(_within_depth(expr), first // second, bounds)
    divisor = 1 if name in ("//", "<") else math.gcd(first, second)
    return Sym(_within_depth(expr), divisor, Range(0, 0) if divides else bounds)


def _operand(value: Any) -> Any:
    if isinstance(value, _Number):
        return value
    if not _is_number(value):
        refuse(f"expected a number, found a {type(value).__name__}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _within_depth(expr: Any) -> Any:
    """A bundle limits how deep an expression is, and the offset of each scratch array adds one to a sum."""
    return expr if _depth(expr) <= MAX_DEPTH else _shallow(_balanced(expr))


def _shallow(expr: Any) -> Any:
    if _depth(expr) > MAX_DEPTH:
        refuse(f"an expression is nested more than {MAX_DEPTH} deep; compute it inside the kernel")
    return expr


def _depth(expr: Any) -> int:
    return 1 + max(_depth(expr[1]), _depth(expr[2])) if type(expr) is tuple else 0


def _balanced(expr: Any) -> Any:
    """Regroup each chain of one associative operator as a balanced tree."""
    if type(expr) is not tuple:
        return expr
    name = expr[0]
    if name not in _ASSOCIATIVE:
        return name, _balanced(expr[1]), _balanced(expr[2])
    terms = [*map(_balanced, _terms(name, expr))]
    while len(terms) > 1:
        terms = [(name, *terms[at : at + 2]) if at + 1 < len(terms) else terms[at] for at in range(0, len(terms), 2)]
    return terms[0]


def _terms(name: str, expr: Any) -> list[Any]:
    return [*_terms(name, expr[1]), *_terms(name, expr[2])] if type(expr) is tuple and expr[0] == name else [expr]
