from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from nojit_kernels.attention import reference
from nojit_kernels.attention.pallas.floats import quantize, unsigned, widen
from nojit_kernels.attention.pallas.machine import load_words, store_words

NARROW = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def every_number(dtype):
    bits = np.arange(256 ** jnp.dtype(dtype).itemsize, dtype=np.uint32)
    with np.errstate(invalid="ignore"):
        return bits, bits.astype(unsigned(dtype)).view(dtype).astype(np.float32)


@pytest.mark.parametrize("dtype", NARROW)
def test_widen_is_exact_whatever_lies_above(dtype):
    bits, numbers = every_number(dtype)
    found = np.asarray(jax.jit(widen, static_argnums=1)(bits | np.uint32(0xA5C3 * len(bits)), dtype))
    finite = np.isfinite(numbers)
    np.testing.assert_array_equal(found[finite], numbers[finite])
    assert not np.isfinite(found[~finite]).any()


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("scale", [1.0, 0.3, 0.0123, 0.999])
@pytest.mark.parametrize("ulps", [0, 198, -198])
def test_quantize_rounds_as_the_reference_does(dtype, scale, ulps, monkeypatch):
    """Even if division is as inexact as a v5e's."""
    monkeypatch.setattr(jax.lax, "div", lambda x, y, div=jax.lax.div: div(x, y) * (1 + ulps * 2.0**-23))
    numbers = np.unique(every_number(dtype)[1])
    # XLA flushes float32's own subnormal numbers to zero.
    numbers = numbers[np.isfinite(numbers) & ((abs(numbers) > (1e-24 if ulps else 1e-35)) | (numbers == 0))]
    ties = numbers[:-1] / 2 + numbers[1:] / 2
    beside = np.nextafter(ties, np.float32([[-np.inf], [np.inf]])).ravel()
    inputs = np.concatenate([numbers, ties, beside, np.float32([np.inf, -np.inf, np.nan, -0.0])]) * np.float32(scale)
    found = np.asarray(jax.jit(lambda *arrays: quantize(*arrays, dtype))(inputs, np.float32(scale)))
    expected = reference.quantize(inputs, scale, dtype).astype(np.float32)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(expected))


@pytest.mark.parametrize(("dtype", "lanes"), [("float32", 256), ("bfloat16", 128), ("float8_e5m2", 256)])
def test_load_words_gives_the_rows_that_plain_indexing_does(dtype, lanes):
    """The simulator cannot follow this function or the next, since they bit-cast and reshape a ref."""
    pack = 4 // jnp.dtype(dtype).itemsize
    words = 12 // pack
    bits = np.random.default_rng(0).integers(0x7B, size=(2, 8, words, pack, lanes)).astype(unsigned(dtype))

    def kernel(source, target):
        @pl.loop(0, 6)
        def _(head):
            target[2 * head], target[2 * head + 1] = load_words(source, 1, 2 * head, 2)

    found = pl.pallas_call(kernel, jax.ShapeDtypeStruct((12, 8, lanes), jnp.uint32), interpret=True)(bits)
    np.testing.assert_array_equal(np.asarray(found).astype(bits.dtype), bits[1].reshape(8, 12, lanes).swapaxes(0, 1))


@pytest.mark.parametrize(("dtype", "lanes"), [("float32", 256), ("bfloat16", 128), ("float8_e5m2", 256)])
def test_store_words_puts_the_rows_where_plain_indexing_does(dtype, lanes):
    pack = 4 // jnp.dtype(dtype).itemsize
    shape, together = (16, 12 // pack, pack, lanes), max(pack, 2)
    rows = np.random.default_rng(0).integers(2**32, size=(12, 8, lanes), dtype=np.uint32)

    def kernel(source, flat):
        def reshape(*sizes):
            assert sizes == flat.shape
            return flat

        # No interpreter writes through such a view, so the words stand in for it, and NumPy takes them apart.
        ref = SimpleNamespace(shape=shape, bitcast=lambda _: SimpleNamespace(reshape=reshape))
        flat[...] = jnp.zeros_like(flat)
        pl.loop(0, 12, step=together)(lambda at: store_words(ref, 8, at, [source[at + n] for n in range(together)]))

    words = jax.ShapeDtypeStruct((16 * 12 // pack * lanes // 128, 128), jnp.uint32)
    found = np.asarray(pl.pallas_call(kernel, words, interpret=True)(rows))
    found = found.view(unsigned(dtype)).reshape(16, -1, lanes, pack).swapaxes(2, 3).reshape(16, 12, lanes)
    assert not found[:8].any()
    np.testing.assert_array_equal(found[8:], rows.astype(found.dtype).swapaxes(0, 1))
