"""The ops of `support.host_ops`: their results, and what a build refuses or reports."""

import dataclasses

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import nojit
from nojit.format.index import Index, Variant
from nojit.tensors import to_numpy, to_torch
from nojit_aot import Array, SchemaError, Signature
from nojit_aot.authoring.targets import CUDA_ARCHS
from nojit_aot.backends.cuda import zeros
from nojit_aot.backends.cuda.jit import TorchGpu, jit_as_built
from nojit_aot.backends.cuda.trace import trace
from nojit_aot.build import build
from nojit_aot.errors import BuildError, ManifestError
from nojit_aot.manifest import read_manifest
from nojit_aot.spec import OpSpec
from nojit_aot.verify import parity
from nojit_aot.workers.pool import cores
from support import host_ops, interpreter
from support.bundles import build_bundle, gpu_target, write_spec

pytestmark = pytest.mark.xdist_group("host-ops")


def spec_of(folder, name, rows=64, target="cuda:sm90", **keys):
    return write_spec(folder, target, f"support.host_ops:{name}", {"rows": rows}, **keys)


def example(spec, rows):
    return spec.op.arguments(spec.params, {"rows": rows}, np.random.default_rng(rows))


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    """Returns an op's spec, its variants and the loaded op."""
    root, target = tmp_path_factory.mktemp("host-ops"), gpu_target()
    has_clusters = CUDA_ARCHS[target.partition(":")[2]].capability >= 90
    names = [name for name in host_ops.TABLES if has_clusters or name != "clustered"]
    build(read_manifest(host_ops.write_manifest(root, target, names)), root / "bundle", jobs=min(cores(), 8))
    entries, bundle = Index(root / "bundle")[target].ops, nojit.load(root / "bundle")

    def find(name):
        if (entry := entries.get(f"m/{name}")) is None:
            pytest.skip("clusters need sm90")
        return OpSpec.from_entry(f"m/{name}", target, entry), entry.variants, bundle[f"m/{name}"]

    return find


@pytest.mark.gpu
@pytest.mark.parametrize("name", host_ops.TABLES)
def test_an_op_gives_the_jits_bits_and_the_reference(on_gpu, name):
    (spec, variants, op), rng = on_gpu(name), np.random.default_rng(0)
    for variant in variants:
        runners = parity.artifact_runner(spec, op), parity.jit_runner(spec, variant)
        for sizes in parity.edge_sizes(spec, variant, rng):
            assert parity.disagreements(spec, *runners, spec.op.arguments(spec.params, sizes, rng)) == [], sizes


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["viewed", "counted", "tiled", "tuned"])
def test_a_graph_of_two_calls_replays_on_new_data_and_dirty_memory(on_gpu, name):
    spec, _, op = on_gpu(name)
    calls = [{key: to_torch(value, "cuda") for key, value in example(spec, 37).items()} for _ in range(2)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [op(**call) for call in calls]
    for seed in range(2):
        fresh = [spec.op.arguments(spec.params, {"rows": 37}, np.random.default_rng([seed, at])) for at in range(2)]
        for call, arguments, result in zip(calls, fresh, results, strict=True):
            call["x"].copy_(to_torch(arguments["x"], "cuda"))
            result.fill_(7)
        graph.replay()
        for call, arguments, result in zip(calls, fresh, results, strict=True):
            expected = parity.run_reference(spec, call | {"x": arguments["x"]})
            assert parity.inaccuracies(spec, (to_numpy(result),), expected) == []


@pytest.mark.gpu
def test_clearing_a_strided_result_leaves_its_neighbours(on_gpu):
    spec, _, op = on_gpu("viewed")
    arguments, wide = example(spec, 5), torch.full((5, 60), 7.0, device="cuda")
    op(to_torch(arguments["x"], "cuda"), wide[:, 4:52])
    np.testing.assert_array_equal(to_numpy(wide[:, 4:52].contiguous()), *parity.run_reference(spec, arguments))
    assert (wide == 7).sum() == 5 * 12


# WIDE passes a bool, which the interpreter of Triton 3.6 cannot take.
@pytest.mark.parametrize("name", ["TUNED", "VIEWED", "COUNTED", "TILED"])
def test_an_op_gives_its_reference_under_the_interpreter(tmp_path, name):
    spec = spec_of(tmp_path, name, 256, "cuda:sm80")
    for arguments in (example(spec, rows) for rows in (1, 32, 101)):
        found = interpreter.call(host_ops.interpret, spec, {"rows": 256}, arguments)
        assert parity.inaccuracies(spec, found, parity.run_reference(spec, arguments)) == []


@pytest.mark.parametrize("index", [..., np.s_[:, 1:2100], np.s_[1:, ::200], np.s_[..., 5], (0, 0)], ids=str)
def test_clearing_a_view_clears_exactly_its_elements(run_traced, index):
    array = (Array("x", "int32", ("rows", 2200)),)
    _, traced = run_traced(lambda x: x[index].zero_(), Signature(array, array))
    expected = np.ones((3, 2200), np.int32)
    expected[index] = 0
    assert [launch.kernel.source.fn for launch in traced.launches] == [zeros.KERNEL]
    assert traced.launches[0].kernel.key
    np.testing.assert_array_equal(interpreter.call(host_ops.interpret_clearing, expected.shape, index), expected)


@pytest.mark.parametrize(("tuning", "block"), [({}, 16), ({"multiply.config": 3}, 8)])
@pytest.mark.parametrize("rows", [32, 33])
def test_verifys_jit_takes_the_builds_config_and_cubin(tmp_path, monkeypatch, tuning, block, rows):
    seen, spec = [], spec_of(tmp_path, "TUNED").tuned_as([Variant({"rows": 64}, tuning=tuning)])

    class Compiled:
        def __init__(self, source, target, options):
            self.constants = source.constants

        def __getitem__(self, grid):
            return lambda *args: seen.append((grid, self.constants))

    monkeypatch.setattr(triton, "compile", Compiled)
    gpu = TorchGpu(CUDA_ARCHS["sm90"], {"rows": 64}, 1, torch.device("cpu"), tuning)
    jit_as_built(spec, gpu)(x=torch.zeros(rows), scale=0.5)
    assert seen == [((triton.cdiv(rows, block), 1, 1), {(4,): block, (5,): rows == 32})]


def test_the_configs_that_pruning_keeps_are_knobs_for_each_key(run_traced):
    def host(x, out):
        for count in (x.shape[1], x.shape[1], 5):
            host_ops.TUNED_KERNELS[""][(1,)](out, out, count, 1.0)

    _, traced = run_traced(host, tuning={"multiply.config2": 1})
    assert traced.knobs == {"multiply.config": (0, 1, 3), "multiply.config2": (0, 1, 3)}
    # The width is a multiple of 32, so the heuristic is decided, and each launch needs one cubin.
    constants = [launch.kernel.source.constants for launch in traced.launches]
    assert constants == [{(4,): 16, (5,): True}] * 2 + [{(4,): 32, (5,): False}]
    with pytest.raises(BuildError, match=r"no knob 'multiply\.config' takes 2"):
        run_traced(host, tuning={"multiply.config": 2})


def test_a_subclass_of_the_autotuner_keeps_its_own_run(run_traced):
    class Doubling(triton.runtime.Autotuner):
        def run(self, x, out, count, factor, **kwargs):
            return super().run(x, out, count, 2 * factor, **kwargs)

    class Benchmarking(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            self._bench(*args, config=self.configs[0], **kwargs)

    kernel, configs = host_ops.multiply, [triton.Config({"block": block, "even": False}) for block in (8, 16)]
    doubling, benchmarking = (
        kind(kernel, kernel.arg_names, configs, [], None, None) for kind in (Doubling, Benchmarking)
    )
    _, traced = run_traced(lambda out: doubling[(1,)](out, out, 5, 1.5))
    assert traced.launches[0].arguments[-1].value == 3.0
    with pytest.raises(BuildError, match="Benchmarking benchmarks"):
        run_traced(lambda out: benchmarking[(1,)](out, out, 5, 1.5))


def test_a_build_fails_if_no_config_compiles(tmp_path):
    with pytest.raises(BuildError, match="static_assert"):
        build_bundle(tmp_path, spec_of(tmp_path, "TUNED", way="failing"))


def test_a_multiple_gives_the_hint_and_the_wide_loads_of_a_fixed_size(run_traced):
    def ptx(size, **more):
        arrays = Array("x", "float32", ("rows", size)), Array("out", "float32", ("rows", size))
        signature = Signature(arrays, arrays[1:], **more)
        _, traced = run_traced(lambda x, out: host_ops.multiply[(1,)](x, out, x.numel(), 1.0, 512, False), signature)
        (launch,) = traced.launches
        return "ld.global.v4" in launch.kernel.compile().asm["ptx"], launch.unhinted

    assert ptx(1024) == ptx("width", multiples={"width": 16}) == (True, ())
    assert ptx("width") == ptx("width", multiples={"width": 8}) == (False, ("rows", "width"))


def test_a_multiple_must_name_a_size_and_divide_its_buckets(tmp_path):
    signature = host_ops.VIEWED.signature(None)
    with pytest.raises(SchemaError, match="did you mean 'width'"):
        dataclasses.replace(signature, multiples={"widht": 16})
    with pytest.raises(SchemaError, match="a positive integer"):
        dataclasses.replace(signature, multiples={"width": 0})
    with pytest.raises(ManifestError, match=r"buckets\.rows in model\.toml: the op takes multiples of 8, found 100"):
        build_bundle(tmp_path, spec_of(tmp_path, "IN_EIGHTS", [64, 100]))
    spec = spec_of(tmp_path, "IN_EIGHTS", [64, 2**28])
    sizes = [it["rows"] for each in spec.variants() for it in parity.edge_sizes(spec, each, np.random.default_rng(1))]
    assert ({size % 8 for size in sizes}, sizes[:2], sizes[4]) == ({0}, [64, 8], 72)


def test_a_multiple_also_holds_on_xla_targets(tmp_path, command, caplog):
    folder = build_bundle(tmp_path, spec_of(tmp_path, "IN_EIGHTS", 64, "cpu"))
    assert not caplog.records  # the padding check ran
    command("verify", folder)
    op = nojit.load(folder)["model/op"]
    assert op.as_torch_op()(torch.ones(24)).tolist() == [2] * 24
    with pytest.raises(nojit.ArgumentError, match="rows: expected a multiple of 8, found 25"):
        op(np.ones(25, np.float32))


@pytest.mark.parametrize(
    ("rows", "way", "problem"),
    [([64], "", "may be more than 64"), ([64, 128], "sized by the bound", "rows is open-ended")],
)
def test_an_open_axis_is_refused_if_the_launch_plan_depends_on_its_bound(tmp_path, rows, way, problem):
    assert trace(spec_of(tmp_path, "WIDE", rows, way=way), {"rows": rows[-1]}).launches
    with pytest.raises(BuildError, match=f"(?s){problem}.*open_ended.*host_ops.py"):
        trace(spec_of(tmp_path, "WIDE", rows, way=way, open_ended=["rows"]), {"rows": rows[-1]})


def test_an_open_axis_is_refused_if_the_op_limits_it(tmp_path):
    def spec(axis):
        keys = {"heads": 4, "selected": 4, "block_size": 8, "open_ended": [axis]}
        return write_spec(tmp_path, "cuda:sm90", "nsa_block_mask", {"batch": 2, "tokens": 64}, **keys)

    spec("batch").check_fits()
    with pytest.raises(ManifestError, match="remove tokens from `open_ended`, since the op has a limit: expected at"):
        spec("tokens").check_fits()


def test_open_ended_names_axes_of_a_cuda_target(tmp_path):
    with pytest.raises(ManifestError, match=r"ops\.op\.open_ended: unknown axis 'row'; did you mean 'rows'"):
        spec_of(tmp_path, "WIDE", open_ended=["row"])
    with pytest.raises(ManifestError, match=r"ops\.op\.open_ended: shapes are static on cpu; .* `on\.cuda`"):
        write_spec(tmp_path, "cpu", "support.steps:STEP", {"rows": 8}, open_ended=["rows"])


def test_the_command_reports_spills(tmp_path, command):
    write_spec(tmp_path, "cuda:sm80", "support.cuda_ops:SCALE", {"rows": 64}, mistake="spill")
    output = command("build", tmp_path / "model.toml", "--target", "cuda:sm80", "--out", tmp_path / "out")
    (kernel,) = Index(tmp_path / "out")["cuda:sm80"].kernels()
    assert f"model/op: scale_rows spills registers, up to {kernel.spill_bytes} bytes" in output


@triton.jit
def pipelined_kernel(out, num_warps: tl.constexpr, num_stages: tl.constexpr):
    tl.store(out, num_warps + num_stages)


def test_a_parameter_that_is_named_like_an_option_sets_it_by_keyword_as_in_triton(run_traced):
    def host(out):
        pipelined_kernel[(1,)](out, num_warps=8, num_stages=2)
        pipelined_kernel[(1,)](out, 8, 2)

    options = [launch.kernel.options for launch in run_traced(host)[1].launches]
    assert [(each.num_warps, each.num_stages) for each in options] == [(8, 2), (4, 3)]
