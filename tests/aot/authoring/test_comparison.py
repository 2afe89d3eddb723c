"""The default comparison must see a wrong row of any size, and pass honest rounding."""

import ml_dtypes  # noqa: F401 (gives NumPy the names of bfloat16 and fp8)
import numpy as np
import pytest

from nojit_aot.authoring.comparison import compare

DTYPES = ["float64", "float32", "float16", "bfloat16"]
MISTAKES = {"zeroed": np.zeros_like, "reversed": np.flip, "scaled": lambda row: row * 1.2}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float64", 1e-20), ("float32", 1e-5), ("float32", 1e-20), ("float16", 1e-3), ("bfloat16", 1e-3)],
)
@pytest.mark.parametrize(("shape", "at"), [((99, 64), (5,)), ((9, 4, 8), (5, 2)), ((99, 64, 1), (5,))])
def test_a_small_wrong_row_is_seen(dtype, scale, mistake, shape, at):
    expected = normal(*shape)
    expected[at] *= scale
    found = expected.astype(dtype)
    assert compare(None, "out", found, expected) is None
    found[at] = MISTAKES[mistake](expected[at])
    assert f"row {list(at)}" in compare(None, "out", found, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_that_should_be_zero_must_be(dtype):
    expected = normal(99, 64)
    expected[5] = 0
    found = expected.astype(dtype)
    found[5] = 1e-3 if found.itemsize == 2 else 1e-13
    assert "row [5]" in compare(None, "out", found, expected)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_a_zeroed_row_of_fp8_is_seen(dtype):
    expected = 64 * normal(999, 64)
    expected[5] /= 256
    found = expected.astype(dtype)
    assert compare(None, "out", found, expected) is None
    found[5] = 0
    assert "row [5]" in compare(None, "out", found, expected)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("width", [1, 2, 4, 8, 64])
@pytest.mark.parametrize("last", [lambda x: x, lambda x: np.maximum(x, 0)], ids=["linear", "relu"])
def test_rows_that_are_small_by_chance_pass(dtype, width, last):
    x, weights = normal(20000, 64), normal(64, width, seed=1)
    found = last(x.astype(dtype).astype(np.float32) @ weights.astype(np.float32)).astype(dtype)
    assert compare(None, "out", found, last(x @ weights)) is None


def test_a_row_that_is_scaled_by_a_cancelled_sum_passes():
    x, rows = normal(4096, 64), normal(4096, 16, seed=1)
    found = x.astype(np.float32).sum(1, keepdims=True) * rows.astype(np.float32)
    assert compare(None, "out", found, x.sum(1, keepdims=True) * rows) is None


@pytest.mark.parametrize(("dtype", "tiny"), [("float32", 1e-39), ("bfloat16", 1e-39), ("float16", 1e-8)])
def test_a_row_that_underflows_passes(dtype, tiny):
    assert compare(None, "out", np.array([[1] * 8, [0] * 8], dtype), np.array([[1] * 8, [tiny] * 8])) is None
