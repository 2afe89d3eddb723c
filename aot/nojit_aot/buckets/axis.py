"""The plan of one axis, and what to compare it with."""

import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from nojit_aot.buckets.optimum import best_bounds
from nojit_aot.errors import LogError

LARGEST_BUCKET = 2**31 - 1


@dataclass(frozen=True)
class AxisPlan:
    axis: str
    # The calls of each size, those past the largest bucket included.
    counts: Mapping[int, int]
    multiple: int
    buckets: tuple[int, ...]

    @property
    def served(self) -> dict[int, int]:
        return {size: calls for size, calls in self.counts.items() if size <= self.buckets[-1]}

    @property
    def misses(self) -> int:
        return sum(self.counts.values()) - sum(self.served.values())

    @property
    def doubling(self) -> tuple[int, ...]:
        return powers_of_two(self.buckets[-1], len(self.buckets))

    def curve(self, most: int) -> Iterator[tuple[int, float, float]]:
        """For each number of buckets: it, the least padding, and that of powers of two."""
        served, top = self.served, self.buckets[-1]
        for count, buckets in enumerate(best_bounds(_candidates(served, self.multiple, top), most), 1):
            yield count, padding(served, buckets), padding(served, powers_of_two(top, count))


def plan_axis(axis: str, counts: Mapping[int, int], count: int, multiple: int, limit: int | None = None) -> AxisPlan:
    """At most `count` buckets. The largest is the first multiple that covers `limit`, or else every size."""
    top = _round_up(limit or max(counts), multiple)
    if top > LARGEST_BUCKET:
        raise LogError(f"{axis}: a bucket may be at most {LARGEST_BUCKET}, and {top} is needed; give a lower --limit")
    if min(counts) > top:
        raise LogError(f"{axis}: the smallest call, {min(counts)}, is past the limit of {top}; raise --limit")
    *_, buckets = best_bounds(_candidates(counts, multiple, top), count)
    return AxisPlan(axis, counts, multiple, buckets)


def padding(counts: Mapping[int, int], buckets: Sequence[int]) -> float:
    """What rounding each call up to its bucket adds, as a fraction of the calls' own sizes."""
    used = sum(size * calls for size, calls in counts.items())
    padded = sum(buckets[bisect.bisect_left(buckets, size)] * calls for size, calls in counts.items())
    return (padded - used) / max(used, 1)


def powers_of_two(top: int, count: int) -> tuple[int, ...]:
    """The usual choice: the first that covers `top`, and those below it."""
    return tuple(1 << bit for bit in range((top - 1).bit_length() + 1))[-count:]


def _round_up(size: int, multiple: int) -> int:
    return max(-(-size // multiple), 1) * multiple


def _candidates(counts: Mapping[int, int], multiple: int, top: int) -> Counter[int]:
    """A best bound is always some call's size, rounded up: any other could be lowered."""
    rounded = Counter({top: 0})
    for size, calls in counts.items():
        if size <= top:
            rounded[_round_up(size, multiple)] += calls
    return rounded
