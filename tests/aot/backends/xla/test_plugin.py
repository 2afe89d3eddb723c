"""The route of a TPU build, on the CUDA plug-in: compile for devices that cannot run, then load elsewhere."""

from pathlib import Path

import jax
import pytest
from jax.experimental import topologies
from numpy.testing import assert_array_equal

import nojit
from nojit.format.blobs import read_blob
from nojit.format.index import Index
from nojit.xla.op import XlaOp
from nojit_aot.backends.xla.compile import build_executable
from nojit_aot.backends.xla.trace import argument_types, bucket_function
from support.executables import compile_variant
from support.xla_ops import TABLES, compiles, in_fresh_process, specs_of, store_example, store_reference, write_bundle

STORE = {"store": TABLES["store"].replace("[4, 8]", "[4]")}


def build_on_compile_only_devices(folder, platform):
    described = topologies.get_attached_topology(platform).serialize()
    devices = topologies.TopologyDescription.deserialize(described).devices[:1]
    assert devices[0] not in jax.devices(platform)

    def build(spec, variant, lower_only):
        function = jax.jit(bucket_function(spec, variant))
        export = bytes(jax.export.export(function, platforms=[platform])(*argument_types(spec, variant)).serialize())
        return export, build_executable(export, spec.signature, devices)

    write_bundle(Path(folder), specs_of(Path(folder), STORE), build)


def serve(folder, platform):
    entry = Index(Path(folder))["cpu"]
    blobs = {blob: read_blob(Path(folder), blob) for blob in entry.blobs()}
    device = jax.devices(platform)[-1]
    with compiles() as events:
        store = XlaOp("store", entry.ops["toy/store"], blobs, [device], check=True)
        _, cache = store(**store_example(1, 1))
        expected_cache = store_reference(**store_example(1, 1))[1]
        for rows in (3, 4, 4):
            example, before, address = store_example(rows, 3), cache, cache.unsafe_buffer_pointer()
            out, cache = store(**example | {"cache": cache})
            expected, expected_cache = store_reference(**example | {"cache": expected_cache})
            assert_array_equal(out, expected)
            assert out.devices() == {device}
            assert before.is_deleted()
            assert cache.unsafe_buffer_pointer() == address
        assert_array_equal(cache, expected_cache)
    assert not events


def serve_cpu_beside_a_gpu(folder):
    assert jax.default_backend() == "gpu"
    example = store_example(4, 3)
    on_gpu = jax.device_put(example["new"])
    with compiles() as events:
        out, _ = nojit.load(folder, target="cpu")["toy/store"](**example | {"new": on_gpu})
    assert not events
    assert out.devices() == {jax.devices("cpu")[0]}
    assert_array_equal(out, store_reference(**example)[0])


def build_beside_a_gpu(folder):
    write_bundle(Path(folder), specs_of(Path(folder), STORE), compile_variant)
    assert jax.default_backend() == "cpu"


@pytest.fixture
def with_cuda():
    pytest.importorskip("jax_plugins", reason="JAX has no CUDA plug-in")
    return {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@pytest.mark.skipif(not hasattr(topologies.TopologyDescription, "serialize"), reason="needs JAX 0.11")
@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_executable_from_compile_only_devices_runs_in_a_fresh_process(tmp_path, platform, request):
    environment = request.getfixturevalue("with_cuda") if platform == "cuda" else {"JAX_PLATFORMS": "cpu"}
    in_fresh_process(build_on_compile_only_devices, tmp_path, platform, **environment)
    in_fresh_process(serve, tmp_path, platform, **environment)


@pytest.mark.gpu
def test_cpu_is_built_and_served_where_jax_prefers_a_gpu(tmp_path, with_cuda):
    in_fresh_process(build_beside_a_gpu, tmp_path, **with_cuda)
    in_fresh_process(serve_cpu_beside_a_gpu, tmp_path, **with_cuda)
