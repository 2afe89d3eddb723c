"""Four CPU devices stand in for a host with four chips."""

from pathlib import Path

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import nojit
from nojit_aot.backends.xla.jit import Jit
from nojit_aot.errors import ManifestError
from support.executables import compile_variant
from support.xla_ops import (
    ATTENTION,
    TABLES,
    compiles,
    in_fresh_process,
    specs_of,
    store_example,
    store_reference,
    write_bundle,
)

SHARDED = {"store": TABLES["store"] + "\nshards = 4", "pair": TABLES["store"] + "\nshards = 2"}


def build_sharded(folder):
    write_bundle(Path(folder), specs_of(Path(folder), SHARDED))


@pytest.fixture(scope="module")
def sharded_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    in_fresh_process(build_sharded, folder)
    return folder


def serve_on_a_chosen_device(folder):
    devices = jax.devices()
    for device in (2, "cpu:2", devices[2]):
        store = nojit.load(folder, device=device)["toy/store"]
        for rows in (3, 4):
            example = store_example(rows, 3)
            # An array that was never placed is brought over.
            results = store(**example | {"new": jax.device_put(example["new"])})
            for found, expected in zip(results, store_reference(**example), strict=True):
                assert found.devices() == {devices[2]}
                assert_array_equal(found, expected)
    cache = results[1]
    with pytest.raises(nojit.ArgumentError, match=r"new: expected an array on .*2, found one on .*1; move it"):
        store(jax.device_put(example["new"], devices[1]), cache, example["table"])
    store(example["new"], cache, example["table"])
    assert cache.is_deleted()


def test_an_op_runs_on_the_device_that_was_asked_for(toy_folder):
    in_fresh_process(serve_on_a_chosen_device, toy_folder, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")


def serve_sharded(folder):
    devices = jax.devices()
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2, devices=devices[:4])
    by_head, by_row = NamedSharding(mesh, P(None, ("x", "y"))), NamedSharding(mesh, P(("x", "y")))
    store = nojit.load(folder)["toy/store"]
    cache = store_example(1, 1)["cache"]
    on_devices = jax.device_put(cache, by_head)
    addresses = [shard.data.unsafe_buffer_pointer() for shard in on_devices.addressable_shards]
    with compiles() as events:
        for rows, placement in [(3, None), (4, by_head), (8, by_row), (4, devices[1])]:
            example = store_example(rows, 3) | {"cache": cache}
            new = jax.device_put(example["new"], placement) if placement else example["new"]
            out, on_devices = store(new, on_devices, example["table"])
            expected, cache = store_reference(**example)
            assert_array_equal(out, expected)
            assert out.sharding == on_devices.sharding == store.shardings["cache"]
    assert not events
    assert [shard.data.shape for shard in on_devices.addressable_shards] == [(16, 1)] * 4
    assert [shard.data.unsafe_buffer_pointer() for shard in on_devices.addressable_shards] == addresses
    assert_array_equal(on_devices, cache)

    example = store_example(3, 2)
    expected = store_reference(**example)[0]
    spec = specs_of(Path(folder), SHARDED)[1]
    assert_array_equal(Jit(spec, next(spec.variants())).run(example)[0], expected)
    inside_jit = jax.jit(lambda new, cache: store(new + 0, cache, example["table"])[0])
    assert_array_equal(inside_jit(*jax.device_put((example["new"], example["cache"]), by_head)), expected)
    with jax.set_mesh(jax.make_mesh((4,), ("model",), (AxisType.Explicit,), devices=devices[:4])):
        assert_array_equal(inside_jit(*jax.device_put((example["new"], example["cache"]), P(None, "model"))), expected)
    out = nojit.load(folder, device=1)["toy/pair"](**example)[0]
    assert out.devices() == set(devices[1:3])
    assert_array_equal(out, expected)


def test_a_sharded_op(sharded_folder):
    in_fresh_process(serve_sharded, sharded_folder, JAX_NUM_CPU_DEVICES="5", JAX_PLATFORMS="cpu")


def test_too_few_devices_are_refused(sharded_folder):
    last = jax.local_device_count("cpu") - 1
    with pytest.raises(nojit.IncompatibleBundleError, match=f"for 4 devices, found 1 .*JAX_NUM_CPU_DEVICES={last + 4}"):
        nojit.load(sharded_folder, device=last)


@pytest.mark.parametrize(("device", "message"), [(99, "from 0 to"), (-1, "from 0 to"), (1.5, "expected an index")])
def test_a_device_that_is_not_there(toy_folder, device, message):
    with pytest.raises(nojit.ArgumentError, match=message):
        nojit.load(toy_folder, device=device)


def test_a_device_of_another_platform(toy_folder):
    with pytest.raises(nojit.IncompatibleBundleError, match="device=cuda:0 is not a cpu device"):
        nojit.load(toy_folder, device="cuda:0")


def test_a_sharded_op_lowers_for_a_slice(tmp_path):
    (spec,) = specs_of(tmp_path, {"store": SHARDED["store"]}, "tpu:v6e:2x2")
    module = jax.export.deserialize(bytearray(compile_variant(spec, next(spec.variants()), True)[0]))
    assert (module.platforms, module.nr_devices) == (("tpu",), 4)


@pytest.mark.parametrize(
    ("table", "target", "message"),
    [
        (ATTENTION + "shards = 3", "cpu", "expected a divisor of kv_heads = 4, found 3"),
        (ATTENTION + "shards = 0", "cpu", "expected an integer from 1"),
        (ATTENTION + "shards = 2", "cuda:sm90", "cuda:sm90 runs an op on one device"),
        (ATTENTION + "shards = 2", "tpu:v6e", "tpu:v6e is one device; name a slice"),
        (ATTENTION + "shards = 8", "tpu:v6e:2x2", "expected at most the 4 devices"),
        # One fp8 head fills half of a word of the cache.
        (ATTENTION + 'kv_dtype = "float8_e5m2"\nshards = 4', "cpu", r"kv_cache \[.*\] is not 4 shards of"),
        (TABLES["halve"] + "\nshards = 2", "cpu", "support.xla_ops:HALVE cannot be split"),
    ],
)
def test_impossible_shards_are_refused_in_the_manifest(tmp_path, table, target, message):
    with pytest.raises(ManifestError, match=f"toy.toml: ops.op.shards: {message}"):
        specs_of(tmp_path, {"op": table}, target)
