"""The sizes, strides and scalars of a signature as symbols, with all that is known of them in one bucket."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from nojit.binding import contiguous_strides
from nojit.format.dtypes import ITEMSIZES
from nojit.format.expr import OPERATORS, Expr, evaluate
from nojit.format.plan import MULTIPROCESSORS, stride_name
from nojit.format.signature import Array, Scalar
from nojit_aot.authoring.ranges import Range, range_of
from nojit_aot.authoring.stand_in import StandIn, refuse
from nojit_aot.authoring.symbolic import Size, Sym, SymFloat, expr_of, maximum, minimum
from nojit_aot.spec import OpSpec

# On an open-ended axis, integer arguments are made wide enough for this size. A size plus a constant stays 32-bit.
_LARGEST_OPEN_SIZE = 2**30
_ON_SYMBOLS: dict[str, Any] = {**OPERATORS, "min": minimum, "max": maximum}


class Symbols:
    """Makes the symbols of one trace of `spec` at `bucket`."""

    def __init__(self, spec: OpSpec, bucket: Mapping[str, int]) -> None:
        signature, self._open = spec.signature, spec.open_axes(bucket)
        self._bounds, self._signature = bucket, signature
        self.bucket = {axis: _OpenBound(axis, size) if axis in self._open else size for axis, size in bucket.items()}
        self._symbols = {MULTIPROCESSORS: Sym(MULTIPROCESSORS, range=Range(1, math.inf))}
        # What integer arguments are sized for. A size with no bound counts at its smallest here, so it may overflow
        # an argument; that call is then refused.
        self._expected = {MULTIPROCESSORS: Range(1, math.inf)}
        for name in (size for array in signature.inputs for size in array.shape if isinstance(size, str)):
            self._define(name, Range(0, math.inf), Range(0, self._signature.multiple_of(name)))
        self.scalars = {scalar.name: self._scalar(scalar) for scalar in signature.scalars}

    def __getitem__(self, name: str) -> Sym:
        return self._symbols[name]

    def layout(self, array: Array) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
        """Return the shape and the strides of `array`."""
        shape = tuple(map(self._size, array.shape))
        strides = list(contiguous_strides(shape))
        for dimension in array.strided:
            name, step = stride_name(array.name, dimension), max(array.align // ITEMSIZES[array.dtype], 1)
            self._expected[name] = Range(0, min(self.expected_range(strides[dimension]).high, 2**31 - 1))
            strides[dimension] = self._symbols[name] = Sym(name, step, Range(0, math.inf))
        return shape, tuple(strides)

    def expected_range(self, size: Size) -> Range:
        """Return the values that a kernel's parameter must be able to hold, to take `size`."""
        return range_of(expr_of(size), self._expected)

    def _define(self, name: str, possible: Range, expected: Range) -> Sym:
        if name in self._open:
            expected = Range(expected.low, min(possible.high, max(self._bounds[name], _LARGEST_OPEN_SIZE)))
        elif name in self._bounds:
            possible = Range(possible.low, min(possible.high, self._bounds[name]))
            expected = Range(expected.low, possible.high)
        self._expected[name], self._symbols[name] = expected, Sym(name, self._signature.multiple_of(name), possible)
        return self._symbols[name]

    def _scalar(self, scalar: Scalar) -> Sym | SymFloat:
        if scalar.dtype == "float32":
            return SymFloat(scalar.name)
        possible = {name: symbol.range for name, symbol in self._symbols.items()}
        ranges = _scalar_range(scalar, possible, Range()), _scalar_range(scalar, self._expected, Range(0, 1))
        return self._define(scalar.name, *ranges)

    def _size(self, expr: Expr) -> Size:
        if isinstance(expr, int):
            return expr
        size = evaluate(expr, self._symbols, _ON_SYMBOLS) + 0
        if not isinstance(size, Sym):
            return int(size)
        # Without `multiples`, an expression gives no hint. One would change the op's cubins and void its tunings.
        return Sym(expr, size.divisor if self._signature.multiples else 1, size.range, factors=size.factors)


def _scalar_range(scalar: Scalar, names: Mapping[str, Range], undeclared: Range) -> Range:
    def values(bound: Any) -> Range:
        return undeclared if bound is None else Range(bound, bound) if type(bound) is float else range_of(bound, names)

    ends = [values(scalar.low).low, values(scalar.high).high]
    ends += [] if scalar.default is None else values(scalar.default)  # which may be outside the bounds
    return Range(min(ends), max(ends))


class _OpenBound(StandIn):
    """`gpu.bucket[axis]` in the last bucket of an open-ended axis: some number that is `least` or more."""

    def __init__(self, axis: str, least: int) -> None:
        self._axis, self._least = axis, least

    def __repr__(self) -> str:
        return f"gpu.bucket[{self._axis!r}]"

    def __lt__(self, other: int) -> bool:
        return False if other <= self._least else self._refuse(f"it may be less or more than {other}")

    def __le__(self, other: int) -> bool:
        return False if other < self._least else self._refuse(f"it may be more than {other}")

    def __gt__(self, other: int) -> bool:
        return not self <= other

    def __ge__(self, other: int) -> bool:
        return not self < other

    def _real_type(self) -> type:
        return int

    def _refuse(self, use: str) -> NoReturn:
        refuse(
            f"{self._axis} is open-ended, so {self!r} is only known to be {self._least} or more, and the launch plan "
            f"would depend on it ({use}); remove the axis from `open_ended`, or only compare it with smaller numbers"
        )
