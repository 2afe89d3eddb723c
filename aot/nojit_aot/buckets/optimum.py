"""Find the bucket bounds with the least padding, by dynamic programming.

With the candidate bounds in order, let `cost[j]` be the least padded total of the calls up to candidate `j`, when `j`
is a bound. One more bucket gives `cost'[j] = min(cost[i] + bound[j] * (calls[j] - calls[i]) for i < j)`. The best `i`
never falls as `j` rises, so bisection finds all of them in O(M log M) for M candidates.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from nojit_aot.errors import LogError

# Candidates times buckets: about ten seconds and 32 MB.
MAX_CELLS = 1 << 23

Integers = NDArray[np.int64]


def best_bounds(counts: Mapping[int, int], most: int) -> Iterator[tuple[int, ...]]:
    """Yield the best 1, 2, ... `most` bounds among the sizes in `counts`. Each set ends with the largest size."""
    sizes = sorted(counts)
    most = min(most, len(sizes))
    if len(sizes) * most > MAX_CELLS:
        raise LogError(
            f"{most} buckets among {len(sizes)} sizes is past the limit of {MAX_CELLS} pairs; raise --multiple"
        )
    if sizes[-1] * sum(counts.values()) >= 2**62:
        raise LogError("the calls times the largest size are past the limit of 2^62; give fewer logs")
    # Position 0 stands for no bucket at all.
    bounds = np.array([0, *sizes], np.int64)
    calls = np.cumsum([0, *(counts[size] for size in sizes)], dtype=np.int64)
    cost = bounds * calls
    choices: list[NDArray[np.int32]] = []
    for count in range(most):
        if count:
            cost, below = _add_bucket(bounds, calls, cost)
            choices.append(below.astype(np.int32))
        path = [len(sizes)]
        for choice in reversed(choices):
            path.append(choice[path[-1]])
        yield tuple(int(bounds[at]) for at in reversed(path) if at)


def _add_bucket(bounds: Integers, calls: Integers, cost: Integers) -> tuple[Integers, Integers]:
    """Return, for each candidate as the last bound, the new cost and the position of the bound below it."""
    last = len(bounds) - 1
    new_cost = np.zeros_like(cost)
    below = np.zeros(last + 2, np.int64)
    below[-1] = last
    for level in reversed(range(last.bit_length())):
        # Each of `ends` searches between the answers of its neighbours, which earlier levels have found.
        step = 1 << level
        ends = np.arange(step, last + 1, 2 * step)
        low = below[ends - step]
        widths = np.minimum(below[np.minimum(ends + step, last + 1)], ends - 1) - low + 1
        starts = np.cumsum(widths) - widths
        tried = np.arange(widths.sum()) + np.repeat(low - starts, widths)
        totals = cost[tried] + np.repeat(bounds[ends], widths) * (np.repeat(calls[ends], widths) - calls[tried])
        new_cost[ends] = np.minimum.reduceat(totals, starts)
        below[ends] = np.minimum.reduceat(np.where(totals == np.repeat(new_cost[ends], widths), tried, last), starts)
    return new_cost, below
