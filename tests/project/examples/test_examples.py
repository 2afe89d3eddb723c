"""The examples, built and used as their readers would. `make check-newest` also runs this, where there is no torch."""

import importlib.util
import json
import re
import subprocess

import numpy as np
import pytest

import nojit
from nojit_aot.backends.cuda.trace import trace
from nojit_aot.manifest import read_manifest
from nojit_aot.verify import parity
from support.bundles import gpu_target
from support.pages import ROOT, commands, run_nojit
from support.xla_ops import compiles, in_fresh_process

pytestmark = pytest.mark.xdist_group("examples")

EXAMPLES = ROOT / "examples"
BUILD, VERIFY = commands("docs/writing-ops.md", "nojit")


def inspect(folder):
    return json.loads(run_nojit(folder.parent, {}, ["inspect", folder, "--json"]))["artifacts"]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("examples")
    (root / "examples").symlink_to(EXAMPLES)
    run_nojit(root, *BUILD)
    return root / "artifacts"


def test_every_target_is_built_and_the_layer_verifies(folder):
    artifacts = inspect(folder)
    assert {(each["target"], each["kind"]) for each in artifacts} == {
        *(("cuda:sm80", "cubin"), ("cuda:sm90", "cubin")),
        *(("cpu", "executable"), ("cpu", "export"), ("tpu:v6e:2x2", "export")),
    }
    assert re.findall(r"^ok +layer/(\w+) for cpu", run_nojit(folder.parent, *VERIFY), re.MULTILINE) == [
        "decoder",
        "pool",
    ]


def test_inspect_shows_the_resources_that_ptxas_reports(folder, tmp_path):
    from triton.backends.nvidia.compiler import get_ptxas

    spec = read_manifest(EXAMPLES / "gate.toml")[0]
    (launch,) = trace(spec, {"tokens": 64}).launches
    compiled = launch.kernel.compile()
    (tmp_path / "in.ptx").write_text(compiled.asm["ptx"])
    line = [get_ptxas(80).path, "--verbose", "--gpu-name=sm_80", "in.ptx"]
    log = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    shown = next(each for each in inspect(folder) if "registers" in each)
    assert f"Used {shown['registers']} registers" in log
    assert f"{shown['spill_bytes']} bytes stack frame" in log
    assert (shown["kernel"], shown["shared_bytes"]) == ("gate_kernel", compiled.metadata.shared)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="Triton's interpreter needs torch")
def test_the_gate_gives_its_reference_under_the_interpreter():
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    from support import interpreter

    spec = read_manifest(EXAMPLES / "gate.toml")[0]
    arguments = spec.op.arguments(spec.params, {"tokens": 3, "width": 304}, np.random.default_rng(0))
    # A process of its own, since one that is already running could not import the example.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), interpreter._start) as process:
        found = process.submit(interpreter._run, spec, {"tokens": 64}, arguments).result()
    assert parity.inaccuracies(spec, found, parity.run_reference(spec, arguments)) == []


@pytest.mark.gpu
def test_the_gate_verifies_on_the_gpu(tmp_path):
    variables, target = {"PYTHONPATH": str(EXAMPLES)}, ["--target", gpu_target()]
    run_nojit(tmp_path, variables, ["build", EXAMPLES / "gate.toml", *target])
    report = run_nojit(tmp_path, variables, ["verify", "artifacts", *target])
    assert len(re.findall(r"^ok +gate/swiglu", report, re.MULTILINE)) == 2


def numpy_layer(params, weights, x, kv_cache, batch):
    from nojit_kernels.attention.reference import ragged_paged_attention

    def normalize(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    x, attention, mlp = x.astype(np.float64), weights["attention"], weights["mlp"]
    q, k, v = (np.tensordot(normalize(x), attention[name], 1).astype(np.float32) for name in "qkv")
    fixed = {"attention_sink": None, "k_scale": 1.0, "v_scale": 1.0, "q_scale": 0.0}
    heads, kv_cache = ragged_paged_attention(params, queries=q, keys=k, values=v, kv_cache=kv_cache, **batch, **fixed)
    x = x + np.tensordot(heads, attention["out"], 2)
    gate, up = normalize(x) @ mlp["gate"], normalize(x) @ mlp["up"]
    return x + (gate / (1 + np.exp(-gate)) * up) @ mlp["down"], kv_cache


def serve_the_layer(folder):
    import decoder_layer
    import jax

    from nojit_aot.authoring.defaults import compare

    layer, rng = nojit.load(folder, target="cpu")["layer/decoder"], np.random.default_rng(0)
    params = read_manifest(EXAMPLES / "layer.toml")[1].params
    declared = decoder_layer.arguments(params)["weights"]
    weights = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32) / 16, declared)
    with compiles() as events:
        placed = layer.place("weights", weights)
        assert placed["mlp"]["down"].addressable_shards[1].data.shape == (256, 256)
        for tokens in (32, 11):
            given = decoder_layer.example(
                params, {"tokens": tokens, "seqs": 3, "pages_per_seq": 5, "num_pages": 32}, rng
            )
            x, cache = rng.standard_normal((tokens, 256), np.float32), layer.place("kv_cache", given["kv_cache"].copy())
            results = layer(placed, x, cache, given["batch"])
            assert cache.is_deleted()
            assert results[1].sharding == layer.shardings["kv_cache"]
            for found, expected in zip(results, numpy_layer(params, weights, x, **given), strict=True):
                assert compare(params, "", np.asarray(found), expected) is None
    print(events)
    x = np.float32([[3] * 256, [-5] * 256, [7] * 256])
    np.testing.assert_allclose(nojit.load(folder, target="cpu")["layer/pool"](x), np.full(256, 1 / 3), 1e-5)


def test_the_layer_serves_from_two_devices_and_compiles_nothing(folder):
    assert in_fresh_process(serve_the_layer, folder, JAX_NUM_CPU_DEVICES="2") == "[]\n"
