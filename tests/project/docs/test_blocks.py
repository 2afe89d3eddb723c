"""Run the pages' own code blocks, on `cpu`. A test gives a page the names that it leaves to the reader."""

import contextlib
import functools
import json
import re
import runpy
import shutil
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import prometheus_client
import pytest
import torch

import nojit
from nojit.format.index import Index
from nojit.tensors import to_numpy, to_torch
from nojit_aot.authoring.targets import parse_target
from nojit_aot.errors import ManifestError
from nojit_aot.manifest import parse_manifest, read_manifest
from nojit_aot.verify import parity
from support.bundles import OP_NAME, build_bundle, write_spec
from support.fake_gpu import on_gpu
from support.fake_triton import FakeTriton
from support.pages import PAGES, ROOT, blocks, commands, run_nojit

pytestmark = pytest.mark.xdist_group("docs")

# Its block is a fragment, with an ellipsis for the rest of an op.
_accounted_for = {"docs/tuning.md"}

SIZES = {"tokens": 9, "seqs": 3, "pages_per_seq": 4, "num_pages": 16, "rows": 3, "width": 70, "batch": 2}
BATCH = ("kv_lens", "block_tables", "query_start_loc", "distribution")


def reads(*pages):
    _accounted_for.update(pages)
    return pytest.mark.parametrize("page", pages)


def run(page, names, which=slice(None)):
    """The page's Python blocks in turn. Returns the names that they leave."""
    names = {"nojit": nojit, "functools": functools, "jax": jax, "jnp": jnp, "torch": torch} | names
    for block in blocks(page, "python")[which]:
        exec(block, names)
    return types.SimpleNamespace(**names)


def assert_right(spec, arguments, *results):
    found = [to_numpy(each) if isinstance(each, torch.Tensor) else np.asarray(each) for each in results]
    assert parity.inaccuracies(spec, found, parity.run_reference(spec, arguments)) == []


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """After the first command of docs/building.md, on the README's manifest with less in it."""
    root = tmp_path_factory.mktemp("checkout")
    text = (ROOT / "shapes/llama3-8b.toml").read_text()
    for old, new in {'"cuda:sm90", "tpu:v6e", ': "", "[16, 64, 256, 2048]": "[64, 2048]", "= 4096": "= 16"}.items():
        text = text.replace(old, new)
    (root / "shapes").mkdir()
    (root / "shapes/llama3-8b.toml").write_text(text)
    run_nojit(root, *commands("docs/building.md", "nojit")[0])
    return root


@pytest.fixture
def checkout(built, monkeypatch):
    monkeypatch.chdir(built)
    return built


@pytest.fixture
def step(checkout):
    """A batch for the attention op, as the pages name its arrays, and a check of their results."""
    (spec,) = read_manifest(checkout / "shapes/llama3-8b.toml")
    arguments = spec.op.arguments(spec.params, SIZES, np.random.default_rng(0))

    def names(convert):
        given = {name: convert(array) for name, array in arguments.items()}
        q, k, v = (given[name] for name in ("queries", "keys", "values"))
        return given | {"q": q, "k": k, "v": v, "batch": [given[name] for name in BATCH]}

    return types.SimpleNamespace(names=names, assert_right=functools.partial(assert_right, spec, arguments))


def tensor(value):
    return to_torch(value, "cpu")


@reads("README.md", "docs/serving.md", "docs/steps.md")
def test_a_first_call(page, step):
    left = run(page, step.names(np.array))
    step.assert_right(left.out, left.kv_cache)
    for call, shown in re.findall(r"^(attention\..*)  # (\{.*\})$", blocks(page, "python")[0], re.MULTILINE):
        assert eval(call, vars(left)) == json.loads(shown)


@reads("docs/torch.md")
def test_torch(page, step):
    left = run(page, step.names(tensor) | {"project": tuple})
    step.assert_right(left.out, left.kv_cache)
    fresh = step.names(tensor)
    with torch.compiler.set_stance(force_backend="aot_eager"):  # Inductor would need a C++ compiler
        out = left.layer([left.q, left.k, left.v], fresh["kv_cache"], fresh["batch"])
    step.assert_right(out, fresh["kv_cache"])


@reads("docs/jax-gpu.md")
def test_a_jitted_step(page, step):
    left = run(page, step.names(jnp.array) | {"project": tuple})
    step.assert_right(*left.step([left.q, left.k, left.v], left.kv_cache, left.batch))


@reads("docs/tpu.md")
def test_a_jitted_layer_and_a_placed_cache(page, step):
    given = step.names(jnp.array)
    model = {"project": lambda weights, x: weights, "merge_heads": lambda weights, out: out}
    left = run(page, given | model | {"shape": given["kv_cache"].shape})
    assert left.kv_cache.sharding == left.attention.shardings["kv_cache"]
    step.assert_right(*left.layer([left.q, left.k, left.v], 0, given["kv_cache"], left.batch))


@reads("docs/bundles.md")
def test_a_pinned_digest(page, checkout):
    with pytest.raises(nojit.CorruptBundleError, match=f"found {Index(checkout / 'artifacts').digest}"):
        run(page, {})


@reads("docs/buckets.md")
def test_planning_from_a_log_and_from_stats(page, checkout, step):
    shutil.copy(ROOT / "examples/steps.jsonl", checkout)
    assert_alike(run_nojit(checkout, *commands(page, "nojit")[0]), blocks(page, "console")[0])
    run(page, {"bundle": run("README.md", step.names(np.array)).bundle, "Path": Path, "json": json})
    assert "tokens = [16]" in run_nojit(checkout, {}, ["plan", "stats.json", "--buckets", 1])


@reads("docs/metrics.md")
def test_metrics(page, step, monkeypatch):
    monkeypatch.setattr("prometheus_client.REGISTRY", registry := prometheus_client.CollectorRegistry())
    given = step.names(np.array)
    run(page, {}).bundle["llama3-8b/attention"](*(given[name] for name in ("q", "k", "v", "kv_cache", *BATCH)))
    assert registry.get_sample_value("nojit_op_size_total", {"op": "llama3-8b/attention", "axis": "tokens"}) == 9
    offered = {family.name for family in registry.collect()}
    assert set(re.findall(r"(nojit_\w+)_(?:total|info)", (ROOT / page).read_text())) == offered


@reads("docs/shipping.md")
def test_a_wheel(page, checkout, monkeypatch):
    printed = run_nojit(checkout, *commands(page, "nojit")[0])
    assert_alike(printed, blocks(page, "console")[0])
    shutil.unpack_archive(checkout / printed.split()[1], checkout / "site", "zip")
    monkeypatch.syspath_prepend(checkout / "site")
    assert list(run(page, {}).bundle) == ["llama3-8b/attention"]


def assert_alike(printed, block):
    """But for figures and hashes."""
    shown = "\n".join(line for line in block.splitlines() if not line.startswith("$ "))
    ours, theirs = (re.findall(r"[a-zA-Z_]+", re.sub(r"sha[\w:]+", "", text)) for text in (printed, shown))
    assert ours == theirs


def test_pruning_by_default_keeps_what_was_just_built(checkout):
    (prune,) = (command for command in commands("docs/building.md", "nojit") if "prune" in command[1])
    assert re.fullmatch(r"Kept [1-9]\d* entries.*\nRemoved 0 entries.*\n", run_nojit(checkout, *prune))


def test_the_manifest_and_the_error_of_a_slip_in_it():
    page, path = "docs/manifests.md", Path("shapes/llama3-8b.toml")
    (text,), (error,) = blocks(page, "toml"), blocks(page, "text")
    assert [spec.params.page_size for spec in parse_manifest(path, text)] == [16, 128, 16]
    with pytest.raises(ManifestError) as raised:
        parse_manifest(path, text.replace("q_heads", "qheads"))
    assert f"Error: {raised.value}\n" == error


@reads(*(page for page in PAGES if page.startswith("docs/ops/")))
def test_each_op(page, tmp_path, monkeypatch):
    """With the keys of the first manifest in shapes/ that has it."""
    specs = (spec for path in sorted(ROOT.glob("shapes/*.toml")) for spec in read_manifest(path, [parse_target("cpu")]))
    shipped = next(spec for spec in specs if spec.kernel == Path(page).stem and spec.keys.get("alibi") is not True)
    keys = {key: SIZES.get(key, value) for key, value in shipped.keys.items() if value is not None}
    spec = write_spec(tmp_path, "cpu", shipped.kernel, {axis: SIZES[axis] for axis in shipped.buckets}, **keys)
    op = nojit.load(build_bundle(tmp_path, spec))[OP_NAME]
    arguments = spec.op.arguments(spec.params, SIZES, np.random.default_rng(0)) | {"max_seqlen": None}
    left = run(page, {"op": op, "row_ks": None} | arguments, slice(1))
    results = blocks(page, "python")[0].partition(" = ")[0].split(", ")
    assert_right(spec, arguments, *(getattr(left, name) for name in results))
    if blocks(page, "python")[1:]:
        assert_right(spec, arguments, over_a_vllm_cache(page, op, arguments, monkeypatch))


def over_a_vllm_cache(page, op, arguments, monkeypatch):
    """The graph is a stand-in, so this is the captured call alone."""
    monkeypatch.setattr(nojit, "load", lambda folder: {"llama3-8b-vllm/attention": op})
    monkeypatch.setattr(torch.cuda, "graph", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: types.SimpleNamespace(replay=lambda: None))
    given = {name: tensor(value) for name, value in arguments.items()}
    names = {"seq_lens": "kv_lens", "block_table": "page_indices", "query_start_loc": "cu_q_lens"}
    given |= {theirs: given[ours] for theirs, ours in names.items()}
    cache = torch.cat([given.pop("k_pages"), given.pop("v_pages")], -1).transpose(1, 2).contiguous()
    return run(page, given | {"kv_cache": cache, "live": 0}, slice(1, None)).out


@reads("docs/writing-ops.md")
def test_ops_of_ones_own(page, tmp_path, monkeypatch):
    """tests/examples runs this page's commands."""
    gate, step, _ = blocks(page, "python")
    (tmp_path / "my_ops.py").write_text(f"from triton_op import gate_kernel\n{gate}\n{step}")
    for name, kernel, target in ("gate", "GATE", "cuda:sm80"), ("model", "STEP", "cpu"):
        table = f'[ops.{kernel.lower()}]\nkernel = "my_ops:{kernel}"\nbuckets.tokens = 8'
        (tmp_path / f"{name}.toml").write_text(f'targets = ["{target}"]\n{table}')
    assert "compiled 2 artifacts" in run_nojit(tmp_path, {"PYTHONPATH": str(ROOT / "examples")}, ["build", "."])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(nojit, "load", functools.partial(nojit.load, target="cpu"))
    up, down, x = (np.ones(shape, np.float32) for shape in ((256, 1024), (1024, 256), (5, 256)))
    left = run(page, {"weights": {"up": up, "down": down}, "x": x, "total": x[0]}, slice(2, None))
    np.testing.assert_array_equal(left.out, x @ up @ down)
    np.testing.assert_array_equal(left.total, 1 + (x @ up @ down).sum(0))


@reads("docs/jax-steps.md")
def test_a_step_on_a_mesh(page, tmp_path, monkeypatch):
    """tests/project/examples runs this page's commands."""
    (tmp_path / "my_model.py").write_text(blocks(page, "python")[0])
    (tmp_path / "model.toml").write_text(blocks(page, "toml")[0])
    run_nojit(tmp_path, {"PYTHONPATH": str(tmp_path)}, ["build", "model.toml", "--lower-only"])
    monkeypatch.chdir(tmp_path)
    weights = {"codes": np.eye(64, 256).astype("int4"), "scales": np.full(256, 99, np.float32)}
    left = run(page, {"weights": weights, "x": np.eye(64, dtype=np.float32)[[6, 2, 40]]}, slice(1, None))
    assert left.ids.tolist() == [6, 2, 40]
    assert left.key == jax.random.split(jax.random.key(0))[0]


@pytest.mark.network
@reads("docs/transformers.md")
def test_a_model_from_the_hub(page, tmp_path, monkeypatch, capsys):
    from huggingface_hub import snapshot_download

    init, build = commands(page, "nojit")
    try:
        snapshot_download(init[1][1], allow_patterns=["*.json", "*.safetensors", "*.txt"])
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    run_nojit(tmp_path, *init)
    manifest = tmp_path / build[1][1]
    manifest.write_text(manifest.read_text().replace("[16, 64, 256, 2048]", "[16]").replace("[8, 256]", "[8]"))
    run_nojit(tmp_path, *build)
    monkeypatch.chdir(tmp_path)
    run(page, {})
    assert "The capital of France is Paris" in capsys.readouterr().out


@reads("docs/recording.md")
def test_an_edited_recording_is_served(page, tmp_path, monkeypatch):
    """Over the fake driver. tests/aot/recording runs the page's commands."""
    (text,) = blocks("docs/recording-format.md", "toml")
    (edit,) = re.findall(r"`(WIDTH = .*?)`", (ROOT / "docs/recording-format.md").read_text())
    (tmp_path / "program.toml").write_text(text.replace("WIDTH = 512", edit))
    run_nojit(tmp_path, {}, ["build", "program.toml"])
    monkeypatch.chdir(tmp_path)
    gpu, empty_like = FakeTriton().install(monkeypatch), torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda tensor: on_gpu(empty_like(tensor)))
    program = runpy.run_path(ROOT / "examples/triton_program.py")
    left = run(page, {"rms_norm": program["rms_norm"], "x": on_gpu(torch.zeros(640, 1024))})
    assert (left.counts["hits"], len(gpu.launches), gpu.jit_launches) == (1, 1, [])


def test_every_page_with_python_is_run():
    assert {page for page in PAGES if blocks(page, "python")} <= _accounted_for
