"""Under a JAX trace, a call uses its bucket's exported module."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nojit
from support.xla_ops import run_script, store_example, store_reference


@pytest.fixture(scope="module")
def bundle(toy_folder):
    return nojit.load(toy_folder)


@pytest.mark.parametrize(("rows", "picks"), [(4, 3), (5, 2)])
def test_a_step_equals_the_plain_call(bundle, rows, picks):
    example = store_example(rows, picks)
    expected = store_reference(**example, scale=2.0)
    step = jax.jit(
        lambda new, cache, table: bundle["toy/store"](new, cache, table.ravel(), scale=2.0), donate_argnums=1
    )
    new, cache, table = map(jnp.array, example.values())
    for found, wanted in zip(step(new, cache, table), expected, strict=True):
        assert_array_equal(found, wanted, strict=True)
    assert cache.is_deleted()


def test_layers_under_scan_have_scales_of_their_own(bundle):
    example, scales = store_example(3, 2), np.array([2, 3], np.float32)

    def layer(cache, scale):
        return bundle["toy/store"](example["new"], cache, example["table"], scale=scale)[::-1]

    _, outs = jax.lax.scan(layer, example["cache"], scales)
    assert_array_equal(outs, [store_reference(**example, scale=scale)[0] for scale in scales])


def test_constant_arguments_leave_no_tracer_behind(bundle):
    starts = np.arange(3, dtype=np.int32)
    assert_array_equal(jax.jit(lambda: bundle["toy/pairs"](starts, 2))(), bundle["toy/pairs"](starts, 2))


def test_64_bit_arrays(bundle):
    values = np.arange(3) * 2**40
    with jax.enable_x64(True):
        assert_array_equal(jax.jit(bundle["toy/halve"])(values), values // 2)


def test_arguments_are_checked_while_tracing(bundle):
    with pytest.raises(nojit.NoBucketError, match="rows = 9"):
        jax.jit(bundle["toy/store"])(**store_example(9, 1))
    with pytest.raises(nojit.ArgumentError, match=r"scale: expected a scalar, found the shape \[2\]"):
        jax.jit(bundle["toy/store"])(**store_example(1, 1), scale=np.ones(2))
    with pytest.raises(nojit.ArgumentError, match="length: expected a Python int"):
        jax.jit(bundle["toy/pairs"])(np.arange(3, dtype=np.int32), 2)


def test_neither_pallas_nor_the_kernel_is_imported(toy_folder):
    script = """
import sys, jax, numpy, nojit
double = nojit.load(sys.argv[1])["toy/double"]
x = numpy.ones((3, 128), "float32")
print(double(x).sum(), jax.jit(lambda x: double(x + 1))(x).sum())
print([name for name in sys.modules if name.startswith(("nojit_", "xla", "jax.experimental.pallas", "triton"))])
"""
    assert run_script(script, toy_folder).split("\n")[:2] == ["768.0 1536.0", "[]"]
