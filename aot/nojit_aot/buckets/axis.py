"""Choose the buckets of one axis, and compare them with powers of two."""

import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from nojit_aot.buckets.optimum import best_bounds
from nojit_aot.errors import LogError

LARGEST_BUCKET = 2**31 - 1


@dataclass(frozen=True)
class AxisBuckets:
    """The buckets chosen for one axis, with the traffic that they were chosen for."""

    axis: str
    # The number of calls of each size, including sizes past the largest bucket.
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
    def baseline(self) -> tuple[int, ...]:
        return powers_of_two(self.buckets[-1], len(self.buckets))

    def padding_curve(self, most: int) -> Iterator[tuple[int, float, float]]:
        """Yield (number of buckets, least padding, padding with powers of two) for up to `most` buckets."""
        served, top = self.served, self.buckets[-1]
        for count, buckets in enumerate(best_bounds(_candidates(served, self.multiple, top), most), 1):
            yield count, padding(served, buckets), padding(served, powers_of_two(top, count))


def choose_buckets(
    axis: str, counts: Mapping[int, int], count: int, multiple: int, limit: int | None = None
) -> AxisBuckets:
    """Choose at most `count` multiples of `multiple` as buckets, given the `counts` of calls of each size on `axis`.

    The largest bucket covers `limit`, or every size if that is None.
    """
    top = _round_up(limit or max(counts), multiple)
    if top > LARGEST_BUCKET:
        raise LogError(f"{axis}: a bucket may be at most {LARGEST_BUCKET}, and {top} is needed; give a lower --limit")
    if min(counts) > top:
        raise LogError(f"{axis}: the smallest call, {min(counts)}, is past the limit of {top}; raise --limit")
    *_, buckets = best_bounds(_candidates(counts, multiple, top), count)
    return AxisBuckets(axis, counts, multiple, buckets)


def padding(counts: Mapping[int, int], buckets: Sequence[int]) -> float:
    """Return the padding that `buckets` add to the calls in `counts`, as a fraction of the calls' own sizes."""
    used = sum(size * calls for size, calls in counts.items())
    padded = sum(buckets[bisect.bisect_left(buckets, size)] * calls for size, calls in counts.items())
    return (padded - used) / max(used, 1)


def powers_of_two(top: int, count: int) -> tuple[int, ...]:
    """Return at most `count` powers of two, ending with the first that covers `top`."""
    return tuple(1 << bit for bit in range((top - 1).bit_length() + 1))[-count:]


def _round_up(size: int, multiple: int) -> int:
    return max(-(-size // multiple), 1) * multiple


def _candidates(counts: Mapping[int, int], multiple: int, top: int) -> Counter[int]:
    """Count the calls by rounded-up size. An optimal bound is one of these sizes, as any other could be lowered."""
    rounded = Counter({top: 0})
    for size, calls in counts.items():
        if size <= top:
            rounded[_round_up(size, multiple)] += calls
    return rounded
