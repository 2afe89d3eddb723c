"""The base of every loaded op: its parameters, its choice of bucket and its counts of calls."""

import abc
import bisect
import numbers
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from nojit.errors import ArgumentError, NoBucketError
from nojit.format.index import OpEntry, Variant
from nojit.format.schema import suggest


class LoadedOp(abc.ABC):
    """An op of a bundle, ready to call."""

    def __init__(self, name: str, entry: OpEntry) -> None:
        from nojit.stats import CallStats  # imported late: by now a framework has loaded the modules it needs

        self.name = name
        self.params: Mapping[str, Any] = MappingProxyType(entry.params)
        self.buckets: Mapping[str, tuple[int, ...]] = MappingProxyType(entry.buckets)
        self.signature = entry.signature
        self._entry = entry
        self._stats = CallStats(name, tuple(entry.buckets))
        self._axes = (*entry.buckets, *entry.static)
        self._variants = {
            tuple((variant.bucket | variant.static)[axis] for axis in self._axes): variant for variant in entry.variants
        }

    @abc.abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the smallest bucket that fits the arguments. Several results are returned as a tuple."""

    @abc.abstractmethod
    def preload(self) -> None:
        """Put every bucket's artifact on the device now, instead of at its first call."""

    @property
    def flat(self) -> Callable[..., Any]:
        """The op, taking and returning the arrays of its signature one by one, even where they make up pytrees."""
        return self

    def as_torch_op(self) -> Callable[..., Any]:
        """Return the op as a custom op for `torch.compile`. That returns only the results that it allocates."""
        from nojit.torch_library import custom_op

        return custom_op(self)

    def bucket(self, **sizes: int) -> dict[str, int]:
        """Return the bounds of the smallest bucket that fits `sizes`. An axis that is left out counts as 0.

        Past the last bound of an open-ended axis, the size itself is returned.
        """
        self.require(**sizes)
        return {axis: max(self._fit(axis, size := sizes.get(axis, 0)), size) for axis in self.buckets}

    def require(self, **sizes: int) -> None:
        """Raise now the `NoBucketError` that a call of these `sizes` would raise later."""
        known = {size for array in self.signature.inputs for size in array.shape if isinstance(size, str)}
        for axis, size in sizes.items():
            if axis not in known and axis not in self._axes:
                raise ArgumentError(f"{self.name} has no axis {axis!r}; {suggest(axis, self._axes)}")
            if not isinstance(size, numbers.Integral) or size < 0:
                raise ArgumentError(f"{self.name}: {axis} must be an integer of 0 or more, found {size!r}")
            if axis in self._axes:
                self._fit(axis, size)

    def stats(self) -> dict[str, Any]:
        """Return this op's part of `Bundle.stats`."""
        return self._stats.summary() | {"params": dict(self.params)}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def _choose(self, sizes: Mapping[str, int]) -> Variant:
        try:
            return self._variants[tuple([self._fit(axis, sizes[axis]) for axis in self._axes])]
        except NoBucketError as error:
            self._stats.miss(sizes, error)
            raise

    def _fit(self, axis: str, size: int) -> int:
        if exact := self._entry.static.get(axis):
            if size in exact:
                return size
            problem = f"{axis} = {size} is not among the sizes that were built, {list(exact)}; add {size}"
        else:
            bounds = self.buckets[axis]
            if size <= bounds[-1]:
                return bounds[bisect.bisect_left(bounds, size)]
            if axis in self._entry.open_ended:
                return bounds[-1]
            problem = f"{axis} = {size} is past the largest bucket, {bounds[-1]}; add {size} or more"
        raise NoBucketError(f"{self.name}: {problem} to {self._entry.origins[axis]} and build again")
