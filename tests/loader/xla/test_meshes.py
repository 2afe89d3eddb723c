"""Meshes of several axes, on four CPU devices: in one process, and in two that stand in for two hosts."""

import functools
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import nojit
from nojit.xla import convention
from nojit_aot.build import build
from nojit_aot.errors import ManifestError
from nojit_aot.verify import verify
from support import mesh_ops
from support.executables import compile_variant
from support.xla_ops import TABLES, compiles, in_fresh_process, specs_of

pytestmark = pytest.mark.xdist_group("meshes")


def table(devices, op="STEP", rows=8):
    return f'kernel = "support.mesh_ops:{op}"\nbuckets.rows = {rows}\n{devices}'


def example(rows):
    given = mesh_ops.example(None, {"rows": rows}, np.random.default_rng(rows))
    return given, mesh_ops.reference(None, **given)


def assert_local_parts(found, expected):
    for array, wanted in zip(found, expected, strict=True):
        assert array.shape == wanted.shape
        for shard in array.addressable_shards:
            assert_array_equal(shard.data, wanted[shard.index])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, mesh = tmp_path_factory.mktemp("mesh"), "mesh = { data = 2, model = 2 }"
    tables = {"step": table(mesh), "rows": table(mesh, "WHOLE_ROWS"), "alone": table("")}
    build(specs_of(root, tables), root / "bundle")
    return root / "bundle"


def test_verify_passes(folder, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    assert [finding[::2] for finding in verify(folder, ["cpu"])][1:] == [("ok", "")] * 3


def serve_in_one_process(folder):
    step = nojit.load(folder)["toy/step"]
    mesh, (given, expected) = jax.make_mesh((2, 2), ("x", "y")), example(8)
    own = jax.device_put(given["weights"]["up"], NamedSharding(mesh, P("x", "y")))
    with compiles() as events:
        weights = step.place("weights", given["weights"])
        shapes = {name: weight.addressable_shards[0].data.shape for name, weight in weights.items()}
        assert shapes == {"up": (8, 2), "down": (2, 16), "bias": (4,)}
        assert step.place("weights", {"up": own})["up"] is own
        # An array on the server's own mesh goes straight in. One on a single device must not make JAX compile.
        for up in weights["up"], own, jax.device_put(given["weights"]["up"]):
            assert_local_parts(step(**given | {"weights": weights | {"up": up}}), expected)
        for rows, parts in (8, 4), (6, 3), (5, 5):
            given, expected = example(rows)
            assert_local_parts(found := step(**given), expected)
            assert [array.addressable_shards[0].data.shape for array in found] == [(parts, 16), (rows, 4), (32, 2)]
    assert not events
    for shape in (16,), (15, 4):
        with pytest.raises(nojit.ArgumentError, match=r"weights\.up: "):
            step.place("weights", {"up": np.zeros(shape, np.float32)})
    given, expected = example(6)
    assert_local_parts(jax.jit(step)(**{name: step.place(name, tree) for name, tree in given.items()}), expected)


def test_each_leaf_has_its_partition(folder):
    in_fresh_process(serve_in_one_process, folder, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")


def serve_as_one_of_two(folder, port, process):
    from jaxlib import _jax

    # Gloo would listen on the address of the host's name.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(process), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    with compiles() as events:
        bundle = nojit.load(folder)
        step, (given, expected) = bundle["toy/step"], example(8)
        placed = {name: step.place(name, tree) for name, tree in given.items()}
        assert [len(placed["x"].addressable_shards), len(placed["x"].sharding.device_set)] == [2, 4]
        for arguments in placed, given:
            assert_local_parts(step(**arguments), expected)
        assert placed["cache"].is_deleted()
        given, expected = example(5)
        assert_local_parts(bundle["toy/rows"](**given), expected)
        assert_local_parts(bundle["toy/alone"](**given), expected)
        with pytest.raises(nojit.ArgumentError, match=r"by_row is divided among several processes.*op\.bucket"):
            step(**given)
        with pytest.raises(nojit.ArgumentError, match=r"weights\.up spans several processes"):
            step.place("weights", {"up": placed["weights"]["down"]})
    print(events)


def test_two_processes_load_one_bundle(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def serve(process):
        return in_fresh_process(
            serve_as_one_of_two, folder, port, process, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu"
        )

    with ThreadPoolExecutor(2) as threads:
        assert [printed.splitlines()[-1] for printed in threads.map(serve, range(2))] == ["[]", "[]"]


@pytest.mark.parametrize(
    ("target", "data"), [("tpu:v6e:2x2", 1), ("tpu:v6e:4x4", 4), ("tpu:v5p:2x2x2", 2), ("tpu:v5p:2x2x4", 4)]
)
def test_it_lowers_for_slices(tmp_path, target, data):
    (spec,) = specs_of(tmp_path, {"step": table(f"mesh = {{ data = {data}, model = 4 }}")}, target)
    module = jax.export.deserialize(bytearray(compile_variant(spec, next(spec.variants()), True)[0]))
    assert (module.platforms, module.nr_devices) == (("tpu",), 4 * data)
    assert f'["data"={data}, "model"=4]' in module.mlir_module()


def test_the_devices_of_a_tpu_mesh_follow_its_links(tmp_path):
    (spec,) = specs_of(tmp_path, {"step": table("mesh = { data = 2, model = 4 }")}, "tpu:v5p:2x2x2")
    chips = [
        SimpleNamespace(
            platform="tpu", device_kind="TPU v5", id=at, coords=(at % 2, at // 2 % 2, at // 4), core_on_chip=0
        )
        for at in range(8)
    ]
    arranged = convention.arrange(spec.signature, chips)
    assert arranged == convention.arrange(spec.signature, chips[::-1]) != chips
    assert arranged == list(jax.experimental.mesh_utils.create_device_mesh((2, 4), chips).flat)


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        (table("mesh = { data = 2, modle = 2 }"), "cpu", r"mesh: weights\.bias is .* 'model', .* did you mean 'modle'"),
        (table("mesh = { data = 4, model = 1 }", rows=[4, 6]), "cpu", r"mesh: x \[rows, 16\] .* does not divide 6"),
        (table("mesh = { data = 1, model = 8 }"), "cpu", r"mesh: cache \[32, 4\] is not 8 shards"),
        (table("mesh = { data = 2, model = 2 }", "TWICE"), "cpu", "mesh: by_row is divided along 'data' twice"),
        (table("mesh = { data = 0 }"), "cpu", r"mesh\.data: expected an integer from 1"),
        (table("mesh = {}"), "cpu", "mesh: expected an axis"),
        (table("mesh = [2, 2]"), "cpu", "mesh: expected a table"),
        (table("mesh = { data = 2 }\nshards = 2"), "cpu", "mesh: .*remove `shards`"),
        (table("mesh = { data = 2, model = 2 }"), "tpu:v6e:2x4", "mesh: a mesh must span all 8 devices"),
        (TABLES["halve"], "tpu:v6e:4x4", "shards: an op on a slice of several hosts must span all 16"),
    ],
)
def test_an_impossible_mesh_is_refused_in_the_manifest(tmp_path, text, target, message):
    with pytest.raises(ManifestError, match=f"toy.toml: ops.op.{message}"):
        specs_of(tmp_path, {"op": text}, target)
