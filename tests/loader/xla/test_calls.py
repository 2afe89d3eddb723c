"""Calling `cpu` executables: padding, donation and the checks."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nojit
from nojit_aot.backends.xla.jit import Jit
from support.xla_ops import TABLES, specs_of, store_example, store_reference, write_bundle


@pytest.fixture(scope="module")
def bundle(toy_folder):
    return nojit.load(toy_folder)


@pytest.fixture
def store(bundle):
    return bundle["toy/store"]


def assert_results(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize("convert", [np.array, jax.device_put])
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(("rows", "picks"), [(0, 1), (1, 1), (4, 3), (4, 2), (5, 3), (8, 3)])
def test_any_size_that_fits_comes_back_at_its_size(store, rows, picks, flat, convert):
    example = store_example(rows, picks)
    expected = store_reference(**example)
    if flat:
        example["table"] = example["table"].ravel()
    results = store(*map(convert, example.values()))
    assert type(results) is tuple
    assert all(isinstance(result, jax.Array) for result in results)
    assert_results(results, expected)


def test_scalars_and_names_are_not_confused_between_calls(store):
    example = store_example(4, 3)
    for scale in (2.0, 0.0, -0.0, 3, None):
        out, _ = store(**dict(reversed(example.items())), scale=scale)
        assert (
            np.asarray(out).tobytes()
            == jnp.asarray(store_reference(**example)[0] * np.float32(1 if scale is None else scale)).tobytes()
        )
    store(*example.values(), None, 1)
    with pytest.raises(nojit.ArgumentError, match="toy/store: scale: expected a Python float, found bool"):
        store(*example.values(), None, True)


def test_calls_that_take_turns_are_each_checked_once(store, monkeypatch):
    example = store_example(4, 3)
    calls = [lambda: store(**example), lambda: store(*example.values()), lambda: store(**example, scale=2.0)]
    expected = [call() for call in calls]
    monkeypatch.setattr("nojit.xla.routes.bind", lambda *_: pytest.fail("a call was checked again"))
    for call, results in zip(calls, expected, strict=True):
        assert_results(call(), results)


def test_an_optional_array(tmp_path):
    store = nojit.load(write_bundle(tmp_path, specs_of(tmp_path, {"store": TABLES["store"] + "\nbiased = true"})))
    example = store_example(3, 2) | {"bias": np.arange(4, dtype=np.float32)}
    assert_results(store["toy/store"](*example.values()), store_reference(**example))


@pytest.mark.parametrize(("length", "columns"), [(None, 3), (5, 3), (2, 1), (0, 0)])
def test_a_scalar_in_a_result_shape(bundle, length, columns):
    starts = np.arange(5, dtype=np.int32) * 100
    expected = starts[:, None] + (5 if length is None else length) + np.arange(columns)
    assert_array_equal(bundle["toy/pairs"](starts, length), expected)


@pytest.mark.parametrize("rows", [3, 4])
def test_64_bit_arrays_keep_their_bits(bundle, rows):
    values = np.arange(rows) * 2**40
    assert_array_equal(bundle["toy/halve"](values), values // 2, strict=True)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("rows", [3, 8])
def test_an_in_place_array_is_consumed_whether_or_not_it_is_padded(bundle, rows):
    x = jax.device_put(np.ones((rows, 128), np.float32))
    assert_array_equal(bundle["toy/double"](x), np.full((rows, 128), 2))
    assert x.is_deleted()


@pytest.mark.parametrize("rows", [3, 4])
def test_the_cache_is_consumed_and_aliased(store, rows):
    example = store_example(rows, 3)
    cache = store(**example)[1].block_until_ready()
    address = cache.unsafe_buffer_pointer()
    assert store(**example | {"cache": cache})[1].unsafe_buffer_pointer() == address
    with pytest.raises(nojit.ArgumentError, match=r"float32 \[16, 4\] array has been deleted.*that the call returned"):
        store(**example | {"cache": cache})


def test_numpy_arrays_are_neither_written_nor_read_after_the_call(store):
    # XLA uses a NumPy array in place only if it is aligned like this.
    def aligned(array):
        memory = np.empty(array.nbytes + 64, np.uint8)
        view = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
        view[...] = array
        return view

    original = store_example(4, 3)
    example = {name: aligned(array) for name, array in original.items()}
    jax.block_until_ready(store(**example))
    assert_results(example.values(), original.values())
    results = store(**example)
    for array in example.values():
        array.fill(0)
    assert_results(results, store_reference(**original))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"new": np.zeros((4, 4))}, nojit.ArgumentError, "toy/store: new: expected the dtype float32, found float64"),
        ({"new": np.zeros((4, 5), np.float32)}, nojit.ArgumentError, r"found the shape \[4, 5\]"),
        ({"new": [[0.0] * 4] * 4}, nojit.ArgumentError, "new: expected a NumPy or JAX array, found list"),
        ({"new": None}, nojit.ArgumentError, "new is missing"),
        ({"bias": np.zeros(4, np.float32)}, nojit.ArgumentError, "biased = true"),
        ({"scale": 9.0}, nojit.ArgumentError, "scale: expected -8 to 8"),
        ({"scale": jnp.float32}, nojit.ArgumentError, "scale: expected a Python float"),
        ({"table": np.zeros((4, 4), np.int32)}, nojit.NoBucketError, "ops.store.buckets.picks in toy.toml"),
        ({"table": np.full((4, 3), 16, np.int32)}, nojit.ArgumentError, r"toy/store: table\[0, 0\] is 16"),
    ],
)
def test_a_refused_call_keeps_the_cache(toy_folder, change, error, message):
    store = nojit.load(toy_folder, check=True)["toy/store"]
    example = store_example(4, 3)
    example["cache"] = store(**example)[1]
    with pytest.raises(error, match=message):
        store(**example | change)
    assert not example["cache"].is_deleted()


def test_the_cache_is_never_padded(store):
    with pytest.raises(nojit.NoBucketError, match=r"slots = 15 is not among the sizes that were built, \[16\]"):
        store(**store_example(4, 3, slots=15))


def test_the_cache_cannot_be_another_argument_too(tmp_path):
    table = 'kernel = "support.xla_ops:STORE"\nslots = 4\nbuckets = { rows = [4], picks = [1] }'
    store = nojit.load(write_bundle(tmp_path, specs_of(tmp_path, {"store": table})))["toy/store"]
    cache = jnp.ones((4, 4))
    with pytest.raises(nojit.ArgumentError, match="cache is updated in place"):
        store(cache, cache, np.zeros((4, 1), np.int32))
    assert not cache.is_deleted()


def test_a_loaded_bundle_serves_threads_without_its_folder(toy_folder, tmp_path):
    store = nojit.load(shutil.copytree(toy_folder, tmp_path / "copy"))["toy/store"]
    shutil.rmtree(tmp_path / "copy")
    examples = [store_example(rows, 2) for rows in range(1, 9)] * 4
    with ThreadPoolExecutor(4) as pool:
        for example, results in zip(examples, pool.map(lambda given: store(**given), examples), strict=True):
            assert_results(results, store_reference(**example))


def test_the_artifact_equals_the_jit_run(store, tmp_path):
    (spec,) = specs_of(tmp_path, {"store": TABLES["store"]})
    example = store_example(3, 2) | {"new": np.random.default_rng(0).standard_normal((3, 4), np.float32)}
    assert_results(Jit(spec, next(spec.variants())).run(example | {"scale": 0.3}), store(**example, scale=0.3))
