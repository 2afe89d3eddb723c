"""The address, shape and strides of a traced array, and torch's rules for views of it."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nojit.binding import contiguous_strides
from nojit.format.dtypes import ITEMSIZES
from nojit_aot.authoring.stand_in import refuse
from nojit_aot.authoring.symbolic import Size, cdiv, divide, divisor_of, is_same, known, maximum, minimum

_NEEDS_COPY = "may need a copy, which a launch plan cannot make; pass the array's strides to the kernel instead"


@dataclass(frozen=True, eq=False)
class View:
    """A dimension may be negative, and then counts from the end."""

    # An array of the signature, or SCRATCH.
    base: str
    base_align: int
    # In bytes.
    offset: Size
    dtype: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    # (condition, problem): refuses each call in which the condition is false, as torch would.
    require: Callable[[Any, str], None]

    def __repr__(self) -> str:
        return f"{self.base.removeprefix('$')}{list(self.shape)}"

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def align(self) -> int:
        """The address is a multiple of this many bytes."""
        return math.gcd(self.base_align, divisor_of(self.offset))

    def dimension(self, dimension: int, extra: int = 0) -> int:
        """Return `dimension` counted from the start. `extra` allows that many past the last."""
        if not -(count := len(self.shape) + extra) <= dimension < count:
            raise IndexError(f"{self!r} has no dimension {dimension}")
        return range(count)[dimension]

    def runs(self) -> list[tuple[Size, Size]]:
        """Return a size and a stride for each group of neighbouring dimensions that can be merged into one."""
        runs: list[tuple[Size, Size]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if known(size) != 1:
                outer = runs.pop()[0] if runs and is_same(runs[-1][1], size * stride) else 1
                runs.append((outer * size, stride))
        return runs or [(1, 1)]

    def is_contiguous(self) -> bool:
        """Tell whether the view is contiguous at every call."""
        return [known(stride) for _, stride in self.runs()] == [1]

    def permute(self, order: Sequence[int]) -> "View":
        if sorted(order := [*map(self.dimension, order)]) != [*range(len(self.shape))]:
            raise ValueError(f"{order} is not an order of the dimensions of {self!r}")
        return self._with([self.shape[at] for at in order], [self.strides[at] for at in order])

    def unsqueeze(self, dimension: int) -> "View":
        at = self.dimension(dimension, extra=1)
        stride = self.shape[at] * self.strides[at] if at < len(self.shape) else 1
        return self._with([*self.shape[:at], 1, *self.shape[at:]], [*self.strides[:at], stride, *self.strides[at:]])

    def select(self, dimension: int, index: Size) -> "View":
        size = self.shape[at := self.dimension(dimension)]
        self.require((index >= -size) & (index < size), f"dimension {at} of {self!r} has no index {index!r}")
        return self._cut(at, _from_start(index, size), [], [])

    def narrow(self, dimension: int, start: Size, length: Size) -> "View":
        size = self.shape[at := self.dimension(dimension)]
        first = _from_start(start, size)
        inside = (first >= 0) & (length >= 0) & (first + length <= size)
        self.require(inside, f"dimension {at} of {self!r} does not have {length!r} elements from {start!r}")
        return self._cut(at, first, [length], [self.strides[at]])

    def slice(self, dimension: int, part: slice) -> "View":
        size, step = self.shape[at := self.dimension(dimension)], 1 if part.step is None else part.step
        self.require(step > 0, f"the step of a slice of {self!r} must be positive")
        start = 0 if part.start is None else _clamp(_from_start(part.start, size), 0, size)
        stop = size if part.stop is None else _clamp(_from_start(part.stop, size), start, size)
        return self._cut(at, start, [cdiv(_at_least(stop - start, 0), step)], [self.strides[at] * step])

    def expand(self, shape: Sequence[Size]) -> "View":
        if (added := len(shape) - len(self.shape)) < 0:
            raise ValueError(f"{self!r} cannot be expanded to fewer dimensions")
        sizes, strides = list(shape[:added]), [*[0] * added, *self.strides]
        for at, (old, new) in enumerate(zip(self.shape, shape[added:], strict=True), added):
            sizes.append(new := old if known(new) == -1 else new)
            self.require((old == 1) | (old == new), f"{self!r} cannot be expanded to {list(shape)}")
            strides[at] = 0 if known(old) == 1 and known(new) != 1 else strides[at] * (old == new)
        return self._with(sizes, strides)

    def reshape(self, shape: Sequence[Size]) -> "View":
        count, problem = math.prod(self.shape), f"{self!r} cannot be viewed as {list(shape)}"
        given = [size for size in shape if known(size) != -1]
        self.require(len(given) + 1 >= len(shape), problem)
        for size in given:
            self.require(size >= 0, problem)
        if len(given) == len(shape):
            self.require(math.prod(shape) == count, problem)
        else:
            inferred, left_over = divide(count, math.prod(given))
            self.require(left_over == 0, problem)
            shape = [inferred if known(size) == -1 else size for size in shape]
        sizes, strides = zip(*self.runs(), strict=True)
        cuts = [0, *(self._cut_point(shape, sizes, at) for at in range(1, len(sizes))), len(shape)]
        parts = (contiguous_strides(tuple(shape[first:end])) for first, end in itertools.pairwise(cuts))
        return self._with(shape, [each * stride for part, stride in zip(parts, strides, strict=True) for each in part])

    def as_dtype(self, dtype: str) -> "View":
        """Reinterpret the bytes as `dtype`. If its size differs, the last dimension changes."""
        if (old := self.itemsize) == (new := ITEMSIZES[dtype]):
            return replace(self, dtype=dtype)
        problem = f"{self!r} cannot be viewed as {dtype}"
        self.require(bool(self.shape) and self.strides[-1] == 1, f"{problem}, since its last stride is not 1")
        self.require(self.align % new == 0, f"{problem}, since it may not be aligned to {new} bytes")
        sizes = [divide(size * old, new) for size in (self.shape[-1], *self.strides[:-1])]
        for _, left_over in sizes:
            self.require(left_over == 0, f"{problem}, since its rows do not divide into {new} bytes")
        last, *strides = (size for size, _ in sizes)
        return replace(self._with([*self.shape[:-1], last], [*strides, 1]), dtype=dtype)

    def refuse_copy(self, use: str) -> Any:
        refuse(f"{use} of {self!r} {_NEEDS_COPY}")

    def _cut_point(self, shape: Sequence[Size], runs: Sequence[Size], run: int) -> Any:
        """Return how many dimensions of `shape` hold the elements of the first `run` runs."""
        outer, inner = math.prod(runs[:run]), math.prod(runs[run:])
        for at in range(len(shape) + 1):
            if is_same(math.prod(shape[:at]), outer) or is_same(math.prod(shape[at:]), inner):
                return at
        return self.refuse_copy(f"a view as {list(shape)}")

    def _cut(self, at: int, start: Size, sizes: list[Size], strides: list[Size]) -> "View":
        """Move `start` elements along dimension `at`, and replace that dimension."""
        shape = [*self.shape[:at], *sizes, *self.shape[at + 1 :]]
        view = self._with(shape, [*self.strides[:at], *strides, *self.strides[at + 1 :]])
        return replace(view, offset=self.offset + start * self.strides[at] * self.itemsize)

    def _with(self, shape: Sequence[Size], strides: Sequence[Size]) -> "View":
        return replace(self, shape=tuple(map(_plain, shape)), strides=tuple(map(_plain, strides)))


def _plain(size: Size) -> Size:
    return size if (value := known(size)) is None else value


def _from_start(index: Size, size: Size) -> Size:
    return index + _plain(size * _plain(index < 0))


def _at_least(size: Size, low: Size) -> Size:
    return size if is_same(size, low) or known(size >= low) else maximum(size, low)


def _clamp(size: Size, low: Size, high: Size) -> Size:
    size = _at_least(size, low)
    return size if is_same(size, high) or known(size <= high) else minimum(size, high)
