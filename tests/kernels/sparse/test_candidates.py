"""`select_candidate_blocks` and `apply_candidate_mask`. Each `run` is also held to the reference, bit for bit."""

import numpy as np
import pytest

import nojit

pytestmark = pytest.mark.xdist_group("sparse")

INF, NAN = np.inf, np.nan
SIZES = [
    *(("two", rows, width) for rows, width in [(0, 9), (3, 0), (1, 1), (6, 100), (5, 37)]),
    # Scored by its own program; by the whole GPU; and long enough to choose among groups first.
    *(("deepseek", rows, width) for rows, width in [(6, 5003), (5, 40001), (3, 399999)]),
    *(("wide", rows, width) for rows, width in [(5, 3001), (6, 40000)]),
    *(("odd", rows, width) for rows, width in [(6, 1000), (4, 59999)]),
]


def ints(*values):
    return np.array(values, np.int32)


def blocks_of(*scores):
    """One row in which each block of 8 has its score in one column, and -inf in the others."""
    row = np.full((len(scores), 8), -INF, np.float32)
    row[np.arange(len(scores)), np.arange(len(scores)) % 8] = scores
    return row.reshape(1, -1)


@pytest.mark.parametrize("op", ["select", "mask"])
@pytest.mark.parametrize(("name", "rows", "width"), SIZES)
def test_random_rows(run, op, name, rows, width):
    run(f"{op}-{name}", **run.example(f"{op}-{name}", rows=rows, width=width))


@pytest.mark.parametrize("op", ["select", "mask"])
@pytest.mark.parametrize(("name", "width"), [("deepseek", 399999), ("wide", 3001)])
def test_the_artifact_equals_the_jit(built, op, name, width):
    assert built.disagreements(f"{op}-{name}", built.example(f"{op}-{name}", rows=4, width=width)) == []


@pytest.mark.parametrize("op", ["select", "mask"])
def test_column_major_arrays(run, op):
    example = run.example(f"{op}-deepseek", rows=3, width=20001)
    run(f"{op}-deepseek", **{name: np.asfortranarray(array) for name, array in example.items()})


def test_nan_blocks_are_kept(run):
    ids = run("select-eight", logits=np.full((1, 64), NAN, np.float32), row_ks=ints(0), row_ke=ints(17))
    assert ids.tolist() == [[0, 1, 2, -1, -1, -1, -1, -1]]


def test_zeros_of_either_sign_tie(run):
    logits = np.repeat(np.float32([-0.0, 0.0, 0.0, -0.0]), 8)[None]
    logits[0, 17] = -0.0
    assert run("select-two", logits=logits, row_ke=ints(32)).tolist() == [[0, 3]]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([INF, NAN, NAN, -INF], [1, 3]),
        ([1, INF, -NAN, 5], [2, 3]),
        ([3e38, INF, INF, NAN], [1, 3]),
        ([0, 1e-45, 2e-44, 0], [2, 3]),
        ([-INF, -3e38, -1e-45, 0], [2, 3]),
        ([-INF, -INF, -INF, -INF], [3, -1]),
    ],
)
def test_the_newest_block_then_nan_then_scores(run, scores, expected):
    assert run("select-two", logits=blocks_of(*scores), row_ke=ints(32)).tolist() == [expected]


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        (0, 0, []),
        (9, 3, []),
        (12, 20, [0]),
        (12, 36, [0, 2]),  # the newest block has no column, but it exists
        (12, 37, [0]),  # the width has three blocks, however many the bucket has
        (50, 55, [0]),
        (0, 2**31 - 1, [0, 1, 2]),
        (2**31 - 1, -(2**31), []),
        (-5, 9, [0, 1]),
    ],
)
def test_bounds_at_and_past_the_width(run, start, end, expected):
    ids = run("select-eight", logits=np.ones((1, 20), np.float32), row_ks=ints(start), row_ke=ints(end))
    assert ids[ids >= 0].tolist() == expected


@pytest.mark.parametrize("op", ["select", "mask"])
def test_bounds_past_32_bits(run, op):
    bounds = {"row_ks": np.array([3, 2**32, 2**62]), "row_ke": np.array([2**32 + 50, 2**32 + 50, 2**63 - 1])}
    run(f"{op}-wide", **run.example(f"{op}-wide", rows=6, width=900) | bounds)


def test_long_rows_of_ties_and_slopes(run):
    """The best blocks share groups, or differ only in their last bits, or do not differ at all."""
    width, ramp = 320000, np.arange(320000, dtype=np.int32) // 8
    rows = [np.zeros(width), ramp, -ramp, (ramp % 3001 + 0x3F800000).view(np.float32), np.where(ramp % 50, -INF, 1)]
    ids = run("select-deepseek", logits=np.float32(rows), row_ks=ints(*[0] * 5), row_ke=ints(*[width] * 5))
    assert ids[0].tolist() == [*range(2047), 39999]
    assert ids[1].tolist() == [*range(40000 - 2048, 40000)]
    assert np.count_nonzero(ids[4] >= 0) == 801


@pytest.mark.parametrize(
    ("candidates", "end", "expected"),
    [
        ([1, -1], 20, range(8, 16)),
        ([2, 0], 18, [*range(8), 16, 17]),
        ([1, 1], 10, [8, 9]),
        ([3, -(2**31)], 20, [19]),  # the caller's last column, not the bucket's
        ([2**31 - 1, 2**29], 99, [19]),
        ([3, -1], 19, []),
    ],
)
def test_the_columns_that_a_mask_keeps(run, candidates, end, expected):
    logits = np.arange(20, dtype=np.float32)[None]
    masked = run("mask-two", logits=logits, row_ke=ints(end), candidate_blocks=ints(candidates))
    assert masked[masked != -INF].tolist() == list(expected)


def test_inside_jit_the_width_is_still_the_callers(cpu):
    import jax

    masked = jax.jit(lambda logits: cpu["mask-two"](logits, None, ints(20), ints([3, -1])))(np.ones((1, 20), "f4"))
    assert np.flatnonzero(masked == 1).tolist() == [19]


def test_the_checked_mode_names_a_negative_start(cpu):
    select = nojit.load(cpu.folder, check=True)["sparse/select-eight"]
    with pytest.raises(nojit.ArgumentError, match=r"row_ks\[1\] is -5"):
        select(np.ones((2, 20), np.float32), ints(0, -5), ints(9, 9))
