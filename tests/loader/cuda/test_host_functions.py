"""Launch plans of each kind of host function, over a driver that only records, against Triton's own launcher."""

import dataclasses
import struct
import types

import numpy as np
import pytest
import torch
import triton
from click.testing import CliRunner
from triton.backends.nvidia import driver as triton_driver

import nojit
from nojit.format.index import Index
from nojit.format.schema import SchemaError, decode, encode
from nojit_aot.authoring.targets import CUDA_ARCHS
from nojit_aot.backends.cuda import triton_private
from nojit_aot.backends.cuda.jit import TorchGpu, bind_jit
from nojit_aot.backends.cuda.trace import trace
from nojit_aot.build import build
from nojit_aot.bundles.inspect import scratch_bytes
from nojit_aot.cli import main
from nojit_aot.manifest import read_manifest
from nojit_aot.spec import OpSpec
from nojit_aot.verify import parity
from support import host_ops
from support.fake_gpu import FakeDriver, on_gpu

pytestmark = pytest.mark.xdist_group("host-functions")


def built_for(target, root, names=host_ops.TABLES):
    report = build(read_manifest(host_ops.write_manifest(root, target, names)), root / "bundle", jobs=2)
    return types.SimpleNamespace(folder=root / "bundle", ops=Index(root / "bundle")[target].ops, advice=report.advice)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return built_for("cuda:sm90", tmp_path_factory.mktemp("built"))


@pytest.fixture
def gpu(monkeypatch):
    return FakeDriver().install(monkeypatch)


@pytest.fixture
def ops(gpu, built):
    bundle = nojit.load(built.folder)
    return types.SimpleNamespace(**{name: bundle[f"m/{name}"] for name in host_ops.TABLES})


def zeros(*shape, dtype=torch.float32):
    return on_gpu(torch.zeros(shape, dtype=dtype))


def test_a_heuristic_on_a_size_picks_the_cubin_at_each_call(gpu, ops, built):
    spec = OpSpec.from_entry("m/tuned", "cuda:sm90", built.ops["m/tuned"])
    cubins = {
        launch.kernel.source.constants[5,]: launch.kernel.compile().asm["cubin"]
        for launch in trace(spec, {"rows": 256}).launches
    }
    assert cubins[True] != cubins[False]
    for rows in (32, 33):
        ops.tuned(zeros(rows), 1.0)
    assert [launch.grid for launch in gpu.launches] == [(2, 1, 1), (3, 1, 1)]
    assert gpu.images == [cubins[True], cubins[False]]


def test_each_call_computes_its_floats_as_python_does(gpu, ops):
    x = zeros(9)
    for scale in (0.3, 0.7, -1e-30, 3, np.float32(0.1)):
        ops.tuned(x, scale)
        assert gpu.launches[-1].parameters[20:24] == struct.pack("f", 1 / float(scale) * 10**-0.5)
    gpu.launches.clear()
    for scale, message in (0.0, r"cannot compute \(1 / scale\)"), (1e-40, "does not fit the kernel's fp32"):
        for rows in (x, zeros(10)):  # through a guard, and as a new kind of call
            with pytest.raises(nojit.ArgumentError, match=message):
                ops.tuned(rows, scale)
    assert not gpu.launches


def test_clusters_and_cooperative_grids_get_tritons_attributes(gpu, ops):
    ops.clustered(zeros(1500))
    ops.cooperative(zeros(1500))
    assert [(launch.grid, launch.attributes) for launch in gpu.launches] == [
        ((6, 1, 1), {4: [2, 1, 1], 5: [1, 0, 0]}),
        ((3, 1, 1), {2: [1, 0, 0]}),
    ]


def test_views_reach_the_kernels_with_torchs_addresses_and_strides(gpu, ops):
    x, out = on_gpu(torch.zeros(5, 100)[:, 4:68]), on_gpu(torch.zeros(5, 40)[:, :32])
    ops.viewed(x, out)
    names = [launch.name for launch in gpu.launches]
    assert names == ["nojit_zero", *["add_strided"] * 3, "nojit_zero", "add_strided"]
    scratch, elements = struct.unpack_from("Pq", gpu.launches[0].parameters)
    assert elements == 5 * 32
    assert struct.unpack_from("Pqii", gpu.launches[4].parameters) == (out.data_ptr(), 32, 5, 40)
    # Strides of 1 are constants.
    assert struct.unpack_from("PP3i", gpu.launches[2].parameters) == (x[1:, 32:].data_ptr(), scratch, 32, 100, 5)
    assert struct.unpack_from("PP4i", gpu.launches[3].parameters) == (x[-1].data_ptr(), scratch, 32, 0, 2, 5)


def test_a_size_must_be_its_declared_multiple(gpu, ops):
    with pytest.raises(nojit.ArgumentError, match="m/viewed: width: expected a multiple of 32, found 48"):
        ops.viewed(zeros(5, 48))
    assert not gpu.launches


def test_a_configs_pre_hook_clears_its_array_at_each_call(gpu, ops):
    x = zeros(7, dtype=torch.int32)
    for _ in range(2):
        counts = ops.counted(x)
        clearing, counting = gpu.launches[-2:]
        assert (clearing.name, clearing.grid, counting.name) == ("nojit_zero", (3, 1, 1), "count_values")
        assert struct.unpack_from("Pq", clearing.parameters) == (counts.data_ptr(), 5001)


def tritons_parameters(descriptor, metadata):
    extra = [None] * (triton_driver.make_tensordesc_arg.__code__.co_argcount - 2)
    return triton_driver.make_tensordesc_arg(descriptor, metadata, *extra)


def jit_descriptors(spec, **tensors):
    found, gpu = [], TorchGpu(CUDA_ARCHS[spec.target.chip], {"rows": 1024}, 1, torch.device("cpu"))
    with triton_private.intercept_launches(lambda kernel, grid, args, kwargs: found.extend(args[1:])):
        bind_jit(spec, gpu, tensors)()
    return found


def test_tensor_maps_are_encoded_from_what_triton_would_encode(gpu, ops, built, monkeypatch):
    spec = OpSpec.from_entry("m/tiled", "cuda:sm90", built.ops["m/tiled"])
    metadata = trace(spec, {"rows": 1024}).launches[0].kernel.compile().metadata.tensordesc_meta

    def fill(address, swizzle, itemsize, data_type, block, shape, strides, padding):
        return address, padding, data_type, *shape[::-1], strides[0] * itemsize, *block[::-1], swizzle

    utils = types.SimpleNamespace(fill_tma_descriptor=fill, fill_tma_descriptor_tiled=fill)
    monkeypatch.setattr(triton.runtime.driver, "_active", types.SimpleNamespace(utils=utils))
    options, encode_map = {}, gpu.cuTensorMapEncodeTiled

    def noting(out, data_type, rank, address, *rest):
        assert gpu.contexts == [1]
        options[address.value] = rest[-3], rest[-1]
        return encode_map(out, data_type, rank, address, *rest)

    monkeypatch.setattr(gpu, "cuTensorMapEncodeTiled", noting)
    calls = [{"x": on_gpu(torch.zeros(37, 96)[:, :80]), "out": zeros(37, 64)} for _ in range(2)]
    for tensors in calls * 2:  # each address gets its own map, also when it comes back
        ops.tiled(**tensors)
        step, *found, _, _ = gpu.launches[-1].parameters
        assert step == struct.pack("i", 3)
        for at, descriptor in enumerate(jit_descriptors(spec, **tensors)):
            (address, padding, *fields, swizzle), *sizes = tritons_parameters(descriptor, metadata[at])
            assert struct.unpack_from("8Q", found[5 * at]) == (address, 0, *fields)
            assert options[address] == (swizzle, padding)
            assert found[5 * at + 1 : 5 * at + 5] == [*map(struct.pack, "iiqq", sizes)]
    ops.tiled(zeros(0, 80))
    assert len(gpu.launches) == 4


def test_without_tma_a_descriptor_is_passed_as_its_fields(monkeypatch, tmp_path):
    built, gpu = built_for("cuda:sm80", tmp_path, ["tiled"]), FakeDriver([(8, 0)]).install(monkeypatch)
    tensors = {"x": on_gpu(torch.zeros(37, 96)[:, :80]), "out": zeros(37, 64)}
    nojit.load(built.folder)["m/tiled"](**tensors)
    codes, expected = "i", [3]
    for descriptor in jit_descriptors(OpSpec.from_entry("m/tiled", "cuda:sm80", built.ops["m/tiled"]), **tensors):
        base, *fields = tritons_parameters(descriptor, None)
        codes, expected = f"{codes}P4q{len(fields) - 8}?2i2q", [*expected, base.data_ptr(), *fields]
    assert gpu.launches[0].parameters == struct.pack(f"{codes}PP", *expected, 0, 0)


@pytest.mark.parametrize("damage", [{"descriptors": []}, {"tensor_maps": []}, {"arguments": []}])
def test_a_launch_whose_descriptors_do_not_add_up_is_refused(built, damage):
    (launch,) = built.ops["m/tiled"].plans[0].launches
    assert decode(type(launch), encode(launch)) == launch
    with pytest.raises(SchemaError):
        decode(type(launch), encode(launch) | damage)


@pytest.mark.parametrize(("rows", "code"), [(64, "i"), (8192, "i"), (16384, "q"), (10**6, "q")])
def test_large_integers_are_never_narrowed_and_an_open_axis_has_no_end(gpu, ops, rows, code):
    ops.wide(zeros(rows))
    assert struct.unpack_from(f"Pi{code}?", gpu.launches[0].parameters)[1:] == (rows, rows * 151936, rows > 100)
    assert gpu.launches[0].threads == (32 if rows <= 64 else 64)
    assert ops.wide.bucket(rows=rows) == {"rows": rows}


def test_a_call_past_an_open_end_counts_as_a_full_bucket(gpu, ops):
    ops.wide(zeros(10**5))
    assert ops.wide.stats()["buckets"] == [{"bucket": {"rows": 16384}, "hits": 1, "padding": {"rows": 0}}]
    assert ops.wide.stats()["sizes"] == {"rows": [[10**5, 1]]}


def test_inspect_marks_an_open_end_and_does_not_bound_its_scratch(built):
    assert "16384+" in CliRunner().invoke(main, ["inspect", str(built.folder)]).output
    closed = built.ops["m/chained"]
    opened = dataclasses.replace(closed, open_ended=("rows",))
    assert [scratch_bytes(op, op.variants[0]) for op in (closed, opened)] == [100 * 4096, None]


def test_an_axis_is_open_only_if_the_manifest_says_so(ops):
    with pytest.raises(nojit.NoBucketError):
        ops.clustered(zeros(4097))


def test_a_hundred_scratch_arrays_do_not_overlap(gpu, ops):
    ops.chained(zeros(65))
    targets = [struct.unpack_from("PP", launch.parameters)[1] for launch in gpu.launches[:-1]]
    assert [target - targets[0] for target in targets] == [*range(0, 100 * 512, 512)]


def test_the_build_names_sizes_with_no_hint_and_untuned_kernels(built):
    lines = [line for line in built.advice if line.startswith(("m/viewed", "m/counted"))]
    assert [line.partition(", ")[0] for line in lines] == [
        "m/counted: count_values is not told that rows is a multiple of 16",
        "m/counted: count_values has autotune configs",
        "m/viewed: add_strided is not told that rows or x.stride(0) is a multiple of 16",
        "m/viewed: add_strided is not told that out.stride(0) or rows is a multiple of 16",
    ]


def test_verify_tries_valid_sizes_and_goes_past_an_open_end(built):
    spec = OpSpec.from_entry("m/wide", "cuda:sm90", built.ops["m/wide"])
    *_, middle, last = ([*parity.edge_sizes(spec, each, np.random.default_rng(0))] for each in spec.variants())
    assert (max(it["rows"] for it in middle), max(it["rows"] for it in last)) == (8192, 32769)
    spec = OpSpec.from_entry("m/viewed", "cuda:sm90", built.ops["m/viewed"])
    assert spec.op.arguments(spec.params, {"rows": 1}, np.random.default_rng(0))["x"].shape == (1, 96)
