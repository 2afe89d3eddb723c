"""Each benchmark's set-up, at a tiny size and on `cpu`. No time is judged."""

import ast
import importlib
import itertools
import json
import os
import pickle
import pkgutil
import sys
import types

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from nojit import binding
from nojit_aot.authoring.targets import parse_target
from nojit_aot.build import build
from nojit_aot.manifest import read_manifest, read_manifests
from support.pages import ROOT

pytestmark = pytest.mark.xdist_group("benchmarks")

FOLDER, ATTENTION, PAGES = ROOT / "benchmarks", "llama3-8b/attention", 64
MANIFESTS = {
    "llama3-8b": f"""
[ops.attention]
kernel = "ragged_paged_attention"
dtype = "bfloat16"
q_heads = 4
kv_heads = 2
head_dim = 16
page_size = 4
num_pages = {PAGES}
softmax_scale = 0.25
buckets = {{ tokens = 16, seqs = 4, pages_per_seq = 16 }}
""",
    "nsa": """
[ops.block_mask]
kernel = "nsa_block_mask"
heads = 2
selected = 4
block_size = 8
buckets = { batch = 2, tokens = 64 }
""",
}


@pytest.fixture
def load(monkeypatch):
    """Imports a benchmark as Python runs it, with a vLLM whose functions return their arguments."""
    vllm = types.ModuleType("vllm.vllm_flash_attn.flash_attn_interface")
    vllm.flash_attn_varlen_func = vllm.get_scheduler_metadata = lambda *arguments, **options: (arguments, options)
    monkeypatch.setitem(sys.modules, vllm.__name__, vllm)
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or interfaces.py would set it for good
    yield importlib.import_module
    for path in FOLDER.glob("*.py"):  # names such as `build` must not shadow anything later
        sys.modules.pop(path.stem, None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    for name, text in MANIFESTS.items():
        (root / f"{name}.toml").write_text(f'targets = ["cpu"]{text}')
    build(read_manifests([root]), root / "bundle")
    return root / "bundle"


def run(command, *arguments):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def specs_to_build(benchmark, folder):
    """Checks the manifest that a benchmark writes, without compiling it."""
    found = {}
    benchmark.build = lambda specs, out, jobs: found.update({spec.name: spec for spec in specs})
    benchmark.build_bundle(folder)
    return found


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_every_name_that_is_imported_from_nojit_exists(path):
    """Also within the functions that need a GPU."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nojit"):
            for alias in node.names:
                pkgutil.resolve_name(f"{node.module}.{alias.name}")


def test_attention(load, folder, monkeypatch):
    workloads = load("workloads")
    page_bytes = 4 * 2 * 2 * 128 * 2
    monkeypatch.setattr(f"{workloads.PagedCache.__module__}.CACHE_BYTES", PAGES * page_bytes)
    comparison = load("attention").Comparison(folder, ATTENTION, with_jit=False, ceilings=(1, 1e9))
    server, workload = comparison.server, workloads.Workload([1, 3], [9, 5])
    assert server.serves(workload)
    assert not any(map(server.serves, [*workloads.STANDARD.values(), *workloads.sample_chunks(4, 0)]))
    assert len(workloads.sample_traffic(ROOT / "examples/steps.jsonl", 3, 0)) == 3
    batch = server.batches(workload)[0]
    flash = load("flash_attention").FlashAttention(server)
    (queries, keys, _), options = flash.with_write(
        flash.attention(workload, batch, 0), workload, batch, stand_in=True
    )()
    comparison.op(*batch.values())
    assert torch.equal(keys, server.keys_and_values()[0])
    assert (len(queries), options["cu_seqlens_q"].tolist()) == (4, [0, 1, 4])
    assert comparison.floor_us(workloads.Case(workload)) == (14 + 4) * 128 + 2 * 4 * 128
    assert torch.equal(server.staged(batch)[1]()[0], comparison.op(*batch.values())[0])

    case = workloads.groups(2, 2, 8, 4)
    batch = server.batches(*case)[0]
    assert [len(set(column.tolist())) for column in batch["block_tables"].T[:3]] == [2, 2, 4]
    calls = []
    flash.attention = lambda workload, batch, splits, **changes: calls.append((workload, changes["block_table"]))
    flash.cascade(case, batch, 0)
    assert calls[0][0] == ([2, 2], [8, 8])
    assert torch.equal(calls[1][1][:, 0], batch["block_tables"][:, 2])


def test_build(load, folder, tmp_path):
    benchmark = load("build")
    models = benchmark.write_models(folder.parent / "llama3-8b.toml", tmp_path / "models", 2)
    assert len({spec.params.softmax_scale for spec in read_manifests([models])}) == 2
    cores = sorted(os.sched_getaffinity(0))
    assert benchmark.measure(folder.parent / "nsa.toml", tmp_path / "out", tmp_path / "cache", cores).artifacts == 2


def test_chart(load, tmp_path):
    row = {"nojit": 4, "FlashAttention-3": 5}
    figures = {"device": "GPU", "ops": {ATTENTION: {"workloads": {"decode": row}, "samples": {"chat": [row]}}}}
    (tmp_path / "figures.json").write_text(json.dumps(figures))
    with load("matplotlib").rc_context():
        load("chart").main(tmp_path / "figures.json", tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").read_text().count("1.25x") == 2


def test_commands(load, tmp_path):
    benchmark = load("commands")
    benchmark.write_inputs(tmp_path, size := benchmark.SIZES["small"])
    assert list(dict(itertools.islice(benchmark.timings(tmp_path, size), 3))) == ["--help", "init", "plan"]
    assert read_manifests([tmp_path / "shapes"])


@pytest.mark.parametrize("name", ["liger", "fla", "vllm"])
def test_declared_ops(load, tmp_path, name):
    """The host functions need their packages, so this stops at the examples and the references."""
    benchmark = load("declared_ops")
    for spec in read_manifest(benchmark.write_manifest(tmp_path, name, "cuda:sm90")):
        sizes = dict.fromkeys(benchmark.PROGRAMS[name].sizes[0], 32) | {"tokens": 70}
        arguments = spec.op.arguments(spec.params, sizes, np.random.default_rng(0))
        values = binding.bind(spec.signature, arguments)
        assert values.items() >= sizes.items()
        for array, result in zip(spec.signature.results, spec.op.run_reference(spec.params, arguments), strict=True):
            assert result.shape == binding.shape_of(array, values)
            assert (np.abs(result).reshape(70, -1).max(1) > 0).all()


def test_executables(load, folder, tmp_path, capsys):
    benchmark = load("executables")
    case = benchmark.make_case(folder, ATTENTION, "cpu", 0)
    (tmp_path / "case").write_bytes(pickle.dumps(case))
    benchmark.first_result(tmp_path / "case", "artifact", "")
    assert json.loads(capsys.readouterr().out).keys() == {"wall", "cpu"}
    assert benchmark.steady_calls(case, 1)[0].keys() == {"artifact", "jit"}
    routes = benchmark.from_artifact(case), benchmark.from_jit(case)
    np.testing.assert_array_equal(*(np.float32(route(*benchmark.on_device(case))[0]) for route in routes))


def test_steps(load, folder, tmp_path, capsys):
    benchmark = load("steps")
    (tmp_path / "case").write_bytes(pickle.dumps(folder))
    benchmark.time_until_ready(tmp_path / "case", "artifact", "")
    assert json.loads(capsys.readouterr().out).keys() == {"wall", "cpu"}
    buckets = benchmark.jitted_buckets(folder)
    del buckets[ATTENTION, 16, 4, 16]  # it is slow to compile
    assert [key[0] for key in benchmark.compile_all(buckets)] == ["nsa/block_mask"]


def test_dispatch(load):
    output = run(load("dispatch").main, "--layers", 1, "--calls", 1)
    assert output.count("jax.jit") == 3
    assert "padded and cut by executables" in output


def test_generate(load, folder):
    benchmark = load("generate")
    benchmark.LLAMA3_8B |= {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 8, "vocab_size": 32}
    benchmark.LLAMA3_8B |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    output = run(benchmark.main, folder, "--case", 2, 6, "--steps", 1, "--rounds", 1)
    assert output.splitlines()[-1].split()[:2] == ["2", "6"]


def test_interfaces(load, folder, tmp_path):
    cases, benchmark = load("interface_cases"), load("interfaces")
    assert cases.OPS.keys() <= {spec.name for spec in read_manifests([ROOT / "shapes"], [parse_target("cpu")])}
    cases.STEPS |= dict.fromkeys(cases.STEPS, ([1, 2], [3, 7]))
    cases.LISTS |= {size: {"batch": 1, "tokens": 61} for size in cases.LISTS}
    cases.TABLE_PAGES, benchmark.NEW_SHAPES = 15, 1
    with torch.compiler.set_stance(force_backend="aot_eager"):  # Inductor would need a C++ compiler
        run(benchmark.main, folder, "--op", ATTENTION, "--op", "nsa/block_mask", "--json", tmp_path / "calls")
        run(benchmark.main, folder, "--op", ATTENTION, "--schedule", "--json", tmp_path / "steps")
    for name, interfaces in ("calls", [5] * 6), ("steps", [4] * 3):
        assert [len(row["interfaces"]) for row in json.loads((tmp_path / name).read_text())["rows"]] == interfaces


def test_layouts(load, tmp_path):
    benchmark = load("layouts")
    names = {f"layouts/{name}-{size}" for name in benchmark.KERNELS for size in benchmark.HEAD_DIMS}
    assert specs_to_build(benchmark, tmp_path).keys() == names


def test_plan(load):
    output = run(load("plan").main, ROOT / "examples/steps.jsonl", "--steps", 20)
    assert [line.split()[0] for line in output.splitlines()[-5:]] == ["2", "4", "6", "8", "12"]


def test_sparse(load, tmp_path):
    benchmark, cases = load("sparse"), load("sparse_cases")
    specs = specs_to_build(benchmark, tmp_path)
    logits, lists = cases.Logits(8, 64, bounds="packed"), cases.Lists(2, 100, per_token_counts=True)
    for kernel, case in ("select_candidate_blocks", logits), ("nsa_block_mask", lists):
        signature = specs[f"sparse/{benchmark.op_name(kernel, case)}"].signature
        arguments = dict(zip(binding.parameter_names(signature, ()), case.inputs("cpu"), strict=False))
        assert binding.bind(signature, arguments).items() & {("width", 64), ("tokens", 100)}


def test_no_recorded_kernel_is_served_before_the_clock_starts(load):
    from nojit.triton.serving import TritonServing

    programs = load("recorded_programs")
    with TritonServing(pytest.fail, strict=True, exact=False, misses=None), load("recorded").skipping_launches():
        for kernel in (programs.PLAIN, programs.TUNED, programs.TUNED.fn):
            assert kernel[(1,)]() is None


def test_startup(load):
    benchmark = load("startup")
    (spec,) = read_manifest(ROOT / "shapes/llama3-8b.toml", [parse_target("cuda:sm90")])
    sizes = binding.bind(spec.signature, benchmark.make_batch("meta"))
    assert spec.name == benchmark.OP
    assert all(sizes[axis] <= bound for axis, bound in next(spec.variants()).bucket.items())


def test_tpu_counts(load):
    benchmark = load("tpu_counts")
    benchmark.BATCHES = {"tiny": [(1, 130)]}
    _, _, ours, *_ = (next(iter(column.cells)) for column in benchmark.bytes_table().columns)
    assert 1 <= float(ours) < 2
    # The layout passes need the second interpreter of `make check-tpu`, so this stops at the exported kernels.
    benchmark.lay_out = lambda kernels, chip: kernels
    for export in benchmark.our_layout, benchmark.their_layout:
        assert export(benchmark.LLAMA, "v6e", benchmark.Tile(1, benchmark.TILE_KEYS, 1, 256))
