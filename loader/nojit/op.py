"""The base of every loaded op: its parameters, its choice of bucket and its counts of calls."""

import abc
import bisect
import numbers
import weakref
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from nojit.errors import ArgumentError, IncompatibleBundleError, NoBucketError
from nojit.format.index import OpEntry, Variant
from nojit.format.schema import suggest

if TYPE_CHECKING:
    from nojit.step import Stages, Step

# `torch.compile` can pass only constants to a function that it runs while tracing, so that finds an op by its key.
_OPS_BY_KEY: "weakref.WeakValueDictionary[str, LoadedOp]" = weakref.WeakValueDictionary()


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
        self._key = f"{name} at {id(self):#x}"
        _OPS_BY_KEY[self._key] = self
        self._stages: Stages | None = None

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
        import torch

        custom_op: Callable[..., Any] = getattr(torch.ops.nojit, _register_with_torch(self._key)).default
        return custom_op

    @property
    def can_schedule(self) -> bool:
        """Whether the op was built with `schedule`."""
        return self._stages is not None

    def schedule(self, *args: Any, out: "Step | None" = None, **kwargs: Any) -> "Step":
        """Do the work that all layers of a step share, and return a step to call in each layer.

        It takes the arrays that the op's page names, and by keyword the sizes that they do not give, such as `tokens`.
        `out` is an earlier step to refill. That keeps its bucket and its addresses, so captured layers stay valid.
        """
        if self._stages is None:
            raise IncompatibleBundleError(f"{self.name} was built with no `schedule`; call it with all its arguments")
        return self._stages.schedule(args, kwargs, out)

    def choose_bucket(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Return what `bucket` does for a call's `sizes`, and count a miss if there is none."""
        try:
            return self.bucket(**sizes)
        except NoBucketError as error:
            self._stats.miss(sizes, error)
            raise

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


def _register_with_torch(key: str) -> str:
    from nojit.torch_library import register

    return register(_OPS_BY_KEY[key])


# What `torch.compiler.assume_constant_result` does, without importing torch.
_register_with_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]
