"""Count the sizes that an op is called with. `bundle.stats()` returns the counts, and `nojit plan` reads them."""

import copy
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Any

from nojit.log import logger

FORMAT = 1

# Sizes are rounded up to this many significant bits, so an axis has at most 2,048 entries for each doubling.
SIZE_BITS = 12

Sizes = Mapping[str, int]


class CallCounter:
    """Counts the calls of one set of sizes. The op keeps it with its cached checks, and adds to `calls`."""

    def __init__(self) -> None:
        self.calls = 0


class _Totals:
    def __init__(self) -> None:
        self.misses = 0
        self.sizes: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self.hits: Counter[tuple[int, ...]] = Counter()
        # For each bucket and axis, the sum of the calls' exact sizes.
        self.used: Counter[tuple[tuple[int, ...], str]] = Counter()
        # For each bucket and axis, the sum of what the bound adds. A size past an open-ended bound is not padded.
        self.padding: Counter[tuple[tuple[int, ...], str]] = Counter()

    def add(self, sizes: Sizes, bucket: tuple[int, ...] | None, calls: int) -> None:
        if not calls:
            return
        for axis, size in sizes.items():
            self.sizes[axis][_round_size(size)] += calls
        if bucket is None:
            self.misses += calls
            return
        self.hits[bucket] += calls
        for (axis, size), bound in zip(sizes.items(), bucket, strict=True):
            self.used[bucket, axis] += size * calls
            self.padding[bucket, axis] += max(bound - size, 0) * calls

    def of_axis(self, axis: str) -> dict[str, int]:
        """Return the sums of the hits' sizes and of their padding, over all buckets."""
        sums = {"size": self.used, "padding": self.padding}
        return {name: sum(counts[bucket, axis] for bucket in self.hits) for name, counts in sums.items()}


class CallStats:
    """Totals by axis and by bucket. A counter is added to them once its op drops it, which bounds the memory."""

    def __init__(self, name: str, axes: tuple[str, ...]) -> None:
        self._name, self._axes = name, axes
        self._totals = _Totals()
        self._lock = threading.Lock()
        # A counter's attributes are held apart from it, so that its count outlives it.
        self._live: dict[weakref.ref[CallCounter], tuple[Sizes, tuple[int, ...], dict[str, int]]] = {}
        self._dropped: deque[weakref.ref[CallCounter]] = deque()

    def counter(self, values: Sizes, bucket: Sizes) -> CallCounter:
        """Return a new counter for calls that have the sizes `values` and run in `bucket`."""
        sizes, counter = self._sizes(values), CallCounter()
        logger.debug("%s: %s runs in the bucket %s", self._name, sizes, bucket)
        with self._lock:
            # Merge two dropped counters for each new one, so that they cannot pile up and no call is slow.
            for _ in range(min(2, len(self._dropped))):
                old_sizes, old_bucket, state = self._live.pop(self._dropped.popleft())
                self._totals.add(old_sizes, old_bucket, state["calls"])
            bounds = tuple([bucket[axis] for axis in self._axes])
            self._live[weakref.ref(counter, self._dropped.append)] = sizes, bounds, vars(counter)
        return counter

    def miss(self, values: Sizes, problem: Exception) -> None:
        """Count a call whose sizes `values` fit no bucket, and log `problem` ever more rarely."""
        with self._lock:
            self._totals.add(self._sizes(values), None, 1)
            misses = self._totals.misses
        if misses & (misses - 1) == 0:  # the 1st, 2nd, 4th, 8th...
            logger.warning("%s (miss %d)", problem, misses)

    def summary(self) -> dict[str, Any]:
        """Return the counts so far, as plain data."""
        with self._lock:
            totals, counters = copy.deepcopy(self._totals), list(self._live.values())
        for sizes, bucket, state in counters:
            totals.add(sizes, bucket, state["calls"])
        return {
            "hits": totals.hits.total(),
            "misses": totals.misses,
            "buckets": [self._bucket_summary(totals, bucket) for bucket in sorted(totals.hits)],
            "totals": {axis: totals.of_axis(axis) for axis in self._axes},
            "sizes": {axis: [list(pair) for pair in sorted(totals.sizes[axis].items())] for axis in self._axes},
        }

    def _sizes(self, values: Sizes) -> Sizes:
        return {axis: int(values[axis]) for axis in self._axes}

    def _bucket_summary(self, totals: _Totals, bucket: tuple[int, ...]) -> dict[str, Any]:
        bounds, hits = dict(zip(self._axes, bucket, strict=True)), totals.hits[bucket]
        used = {axis: totals.used[bucket, axis] for axis in bounds}
        padding = {axis: totals.padding[bucket, axis] / used[axis] if used[axis] else None for axis in bounds}
        return {"bucket": bounds, "hits": hits, "padding": padding}


def _round_size(size: int) -> int:
    spare_bits = max(size.bit_length() - SIZE_BITS, 0)
    return -(-size >> spare_bits) << spare_bits
