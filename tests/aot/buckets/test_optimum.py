import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nojit_aot.buckets.axis import choose_buckets, padding, powers_of_two
from nojit_aot.buckets.optimum import best_bounds
from nojit_aot.errors import LogError


def padded_total(counts, buckets):
    return sum(min(bound for bound in buckets if bound >= size) * calls for size, calls in counts.items())


@settings(deadline=None, derandomize=True, database=None)
@given(
    counts=st.dictionaries(st.integers(0, 40), st.integers(1, 50), min_size=1),
    count=st.integers(1, 4),
    multiple=st.sampled_from([3, 4, 8]),
    headroom=st.integers(0, 9),
)
def test_no_other_buckets_pad_less(counts, count, multiple, headroom):
    limit = max(counts) + headroom
    *lower, top = buckets = choose_buckets("rows", counts, count, multiple, limit).buckets
    assert top - multiple < max(limit, 1) <= top
    assert len(lower) < count
    assert list(buckets) == sorted({bound for bound in buckets if bound % multiple == 0})
    others = (c for n in range(count) for c in itertools.combinations(range(multiple, top, multiple), n))
    assert padded_total(counts, buckets) == min(padded_total(counts, (*other, top)) for other in others)


@pytest.mark.parametrize("distinct", [255, 256, 700])
def test_bisection_agrees_with_the_plain_recurrence(distinct):
    rng = np.random.default_rng(distinct)
    sizes, calls = np.sort(rng.choice(10_000, distinct, replace=False)) + 1, rng.zipf(1.7, distinct)
    counts, seen = dict(zip(sizes.tolist(), calls.tolist(), strict=True)), np.cumsum(calls)
    cost = sizes * seen
    for buckets in best_bounds(counts, 12):
        assert padded_total(counts, buckets) == cost[-1]
        cost = np.array([(cost[: j + 1] + sizes[j] * (seen[j] - seen[: j + 1])).min() for j in range(distinct)])


def test_calls_past_a_limit_are_misses_and_do_not_shape_the_buckets():
    choice = choose_buckets("rows", {8: 1, 16: 5, 24: 1, 900: 50}, 2, 8, limit=30)
    assert (choice.buckets, choice.misses, choice.baseline) == ((16, 32), 50, (16, 32))
    assert padding(choice.served, choice.buckets) == 16 / 112


def test_powers_of_two_end_at_the_first_that_covers():
    assert powers_of_two(2048, 3) == (512, 1024, 2048)
    assert powers_of_two(5, 9) == (1, 2, 4, 8)


@pytest.mark.parametrize(
    ("counts", "count", "limit", "message"),
    [
        ({2**31: 1}, 1, None, "at most 2147483647"),
        ({100: 1}, 1, 50, "smallest call, 100"),
        ({2**30: 2**40}, 1, None, "2\\^62"),
        (dict.fromkeys(range(1, 4000), 1), 4000, None, "raise --multiple"),
    ],
)
def test_limits_are_refused(counts, count, limit, message):
    with pytest.raises(LogError, match=message):
        choose_buckets("rows", counts, count, 1, limit)
