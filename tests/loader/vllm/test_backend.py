"""The back end inside the real vLLM package, on the `cpu` target. `make check-vllm` installs vLLM and runs this."""

# ruff: noqa: E402

import importlib
import os
import subprocess
import sys
import tomllib

import pytest
import torch
from click.testing import CliRunner

import nojit
from nojit.attention_layers import AttentionLayer
from nojit.vllm.bundle import served_bundle
from nojit.vllm.coverage import Limits, ServedLayer
from nojit_aot.cli import main
from nojit_aot.manifest import parse_manifest
from support.bundles import build_bundle
from support.fake_gpu import FakeDriver

vllm = pytest.importorskip("vllm")
# Before the rest of vLLM, whose modules ask for the platform as they load.
vllm_worker = importlib.import_module("support.vllm_worker")

from vllm import distributed
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.chunked_local_attention import (
    create_chunked_local_attention_backend,
)
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.v1.attention import selector
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import KVCacheLayout

from nojit.vllm.batch import Batch

Q_HEADS, KV_HEADS, HEAD, SCALE, WINDOW, CAP = 4, 2, 32, 0.25, 20, 2.0
PAGES, TOKENS, LIMITS = 48, 64, Limits(context=96, tokens=64, seqs=4)
MODEL = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 128, "intermediate_size": 128}
MODEL |= {"num_hidden_layers": 2, "num_attention_heads": Q_HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD}
MODEL |= {"vocab_size": 256, "max_position_embeddings": LIMITS.context, "dtype": "bfloat16"}

FULL = {"num_heads": Q_HEADS, "num_kv_heads": KV_HEADS, "head_size": HEAD, "scale": SCALE}
SINKS = torch.nn.Parameter(torch.tensor([-1, 0, 2, 4], dtype=torch.bfloat16))
SLIDING = FULL | {"per_layer_sliding_window": WINDOW, "logits_soft_cap": CAP, "sinks": SINKS}
SHARING = FULL | {"kv_sharing_target_layer_name": "layers.0.attn"}


def build_for_cpu(folder, tables):
    """Build a manifest's `tables`, with only the last of their token buckets."""
    lines = [f"{line}\nnum_pages = {PAGES}" if line.startswith("[ops") else line for line in tables.splitlines()]
    text = "\n".join(['targets = ["cpu"]', *lines]).replace("tokens = [16, ", "tokens = [")
    return build_bundle(folder, *parse_manifest(folder / "model.toml", text))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    full = AttentionLayer(Q_HEADS, KV_HEADS, HEAD, SCALE)
    layers = {
        "full": ServedLayer(full, "bfloat16", None, False),
        "fp8": ServedLayer(full, "bfloat16", "float8_e4m3fn", False),
        "sliding": ServedLayer(AttentionLayer(*full[:4], WINDOW, CAP, True), "bfloat16", None, False),
    }
    tables = "".join(layer.manifest_table(name, LIMITS) for name, layer in layers.items())
    return build_for_cpu(tmp_path_factory.mktemp("vllm"), tables)


@pytest.fixture
def start(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("NOJIT_BUNDLE", str(bundle))
    monkeypatch.setattr("vllm._custom_ops.reshape_and_cache_flash", vllm_worker.write_cache)

    def start(*layers, **options):
        served_bundle.cache_clear()
        selector._cached_get_attn_backend.cache_clear()
        limits = {"max_num_batched_tokens": LIMITS.tokens, "max_num_seqs": LIMITS.seqs}
        options = limits | {"num_gpu_blocks_override": PAGES * 16 // options.get("block_size", 16)} | options
        return vllm_worker.Worker(vllm_worker.configure(tmp_path / "model", MODEL, **options), layers)

    return start


def attend(layer, q, k, v):
    """Attention for the last `len(q)` positions of one sequence."""
    q = q.double().view(-1, Q_HEADS, HEAD)
    k, v = (each.double().view(-1, KV_HEADS, HEAD).repeat_interleave(Q_HEADS // KV_HEADS, 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * SCALE
    if "logits_soft_cap" in layer:
        scores = CAP * torch.tanh(scores / CAP)
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    weights = scores.exp() * ((behind >= 0) & (behind < layer.get("per_layer_sliding_window", len(k))))
    sinks = layer["sinks"].detach().double().exp()[:, None, None] if "sinks" in layer else 0
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sinks), v).flatten(1)


def assert_close(found, expected):
    # The weights and the result are each rounded to bfloat16, and values are below 2.
    torch.testing.assert_close(found.double(), expected, atol=2**-7, rtol=2**-7)


class Traffic:
    """Three sequences, on blocks in random order. The third begins with the first's 48 tokens, and on its blocks."""

    def __init__(self, worker, layers):
        torch.manual_seed(0)
        self.worker, self.layers, self.done = worker, layers, [0, 0, 48]
        # Eighths, which fp8 holds exactly. Queries, keys and values are columns of one array, as in a model.
        shape = len(layers), 3, LIMITS.context, (Q_HEADS + 2 * KV_HEADS) * HEAD
        self.rows = (torch.randint(-15, 16, shape) / 8).bfloat16()
        self.rows[:, 2, :48] = self.rows[:, 0, :48]
        free, self.tables = (torch.randperm(worker.cache.num_blocks - 1) + 1).tolist(), []
        for group in worker.cache.kv_cache_groups:
            table = torch.zeros(LIMITS.seqs, group.block_table_width(worker.config, LIMITS.context), dtype=torch.int32)
            for row in table[:3]:
                used = LIMITS.context // group.block_size
                row[:used] = torch.tensor([free.pop() for _ in range(used)])
            table[2, : 48 // group.block_size] = table[0, : 48 // group.block_size]
            self.tables.append(table)

    def split(self, rows):
        return rows.split([Q_HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD], -1)

    def expected(self, at, seq, start, end):
        source = 0 if "kv_sharing_target_layer_name" in self.layers[at] else at
        keys_and_values = self.split(self.rows[source, seq, :end])[1:]
        return attend(self.layers[at], self.split(self.rows[at, seq, start:end])[0], *keys_and_values)

    def check_step(self, *q_lens, **options):
        """Advance each sequence by its `q_lens`, in a batch with a padded request and padded tokens."""
        spans = [(seq, self.done[seq], self.done[seq] + count) for seq, count in enumerate(q_lens) if count]
        rows = torch.full((len(self.layers), TOKENS, self.rows.shape[-1]), torch.nan, dtype=torch.bfloat16)
        rows[:, : sum(q_lens)] = torch.cat([self.rows[:, seq, start:end] for seq, start, end in spans], 1)
        tables = [table[[seq for seq, _, _ in spans] + [3]] for table in self.tables]
        lengths = [end for _, _, end in spans] + [0], [*filter(None, q_lens), 0]
        self.batch = *self.worker.prepare(*lengths, tables, TOKENS), [self.split(each) for each in rows]
        for at, found in enumerate(self.worker.forward(*self.batch, **options)):
            assert_close(found[: sum(q_lens)], torch.cat([self.expected(at, *span) for span in spans]))
            assert not found[sum(q_lens) :].any()
        for seq, _, end in spans:
            self.done[seq] = end

    def check(self, **options):
        """Chunked prefills, a cached prefix, decodes, drafts to verify, and the end of the context."""
        for q_lens in (37, 5, 0), (30, 1, 0), (1, 1, 21), (1, 1, 1), (4, 4, 4), (23, 0, 1):
            self.check_step(*q_lens, **options)


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_each_layout_of_the_cache(start, monkeypatch, layout):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    worker = start(FULL, FULL)
    assert worker.config.cache_config.kv_cache_layout == layout
    assert worker.graphs.min_cg_support == AttentionCGSupport.ALWAYS
    Traffic(worker, [FULL, FULL]).check()


@pytest.mark.parametrize("one_group", [False, True])
def test_windows_caps_sinks_and_a_shared_cache(start, one_group):
    layers = [FULL, SLIDING, SHARING]
    worker = start(*layers, disable_hybrid_kv_cache_manager=one_group)
    assert len(worker.groups) == (1 if one_group else 2)
    Traffic(worker, layers).check()


def test_large_blocks_are_split_into_pages(start):
    worker = start(FULL, block_size=48)
    assert (worker.cache.kv_cache_groups[0].block_size, worker.layers[0].kv_cache.shape[2]) == (48, 16)
    Traffic(worker, [FULL]).check()


def load_scales(layer, *scales):
    """Do as vLLM's loader does for a checkpoint with these scales of keys and values."""
    layer._k_scale_float, layer._v_scale_float = scales
    layer._k_scale, layer._v_scale = map(torch.tensor, scales)
    layer.impl.process_weights_after_loading(layer.dtype)


def test_an_fp8_cache_is_read_with_the_scales_of_the_layer_that_wrote_it(start):
    layers = [FULL, FULL, SHARING]
    worker = start(*layers, kv_cache_dtype="fp8")
    for layer, scales in zip(worker.layers, [(0.25, 2.0), (4.0, 0.5), (1.0, 1.0)], strict=True):
        load_scales(layer, *scales)
    Traffic(worker, layers).check()


def test_scales_that_full_graphs_hold_cannot_be_reloaded_with_other_values(start):
    worker = start(FULL, kv_cache_dtype="fp8")
    worker.config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    vllm_worker.attn_utils.init_attn_backend(worker.cache, worker.config, vllm_worker.CPU)
    load_scales(worker.layers[0], 1.0, 1.0)
    with pytest.raises(nojit.ArgumentError, match=r"'v_scale': 2\.0}, and its CUDA graphs hold"):
        load_scales(worker.layers[0], 1.0, 2.0)


def test_torch_compile_has_no_graph_break(start):
    Traffic(start(FULL), [FULL]).check(wrap=lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"))


def test_only_the_mapped_slots_are_written_whatever_the_lengths_say(start):
    worker = start(FULL)
    traffic, cache = Traffic(worker, [FULL]), worker.layers[0].kv_cache
    traffic.check_step(10, 3, 0)
    metadata, slots, inputs = traffic.batch
    cache.zero_()
    (mapping,) = slots.values()
    mapping[1:] = -1
    worker.forward(metadata, slots, inputs)
    assert cache.any(3).any(1).flatten().nonzero().tolist() == [[mapping[0]]]


def test_a_pass_schedules_once_for_each_op_and_from_the_lengths_that_it_finds(start, monkeypatch):
    layers = [FULL, SLIDING, FULL, SLIDING]
    worker, scheduled, schedule = start(*layers, disable_hybrid_kv_cache_manager=True), [], nojit.LoadedOp.schedule
    monkeypatch.setattr(nojit.LoadedOp, "schedule", lambda op, *a, **k: scheduled.append(op) or schedule(op, *a, **k))
    traffic = Traffic(worker, layers)
    traffic.check_step(30, 0, 0)
    assert [op.name for op in scheduled] == ["model/full", "model/sliding"]

    # As a drafter does: one more token, with the metadata of the last.
    traffic.check_step(1, 0, 0)
    metadata, slots, _ = traffic.batch
    worker.kv_lens[0] += 1
    slots["layers.0.attn"][0] += 1
    worker.groups[0][0].update_draft_decode_metadata(metadata)
    for at, found in enumerate(worker.forward(metadata, slots, [traffic.split(r[0, 31:32]) for r in traffic.rows])):
        assert_close(found, traffic.expected(at, 0, 31, 32))


class OnGpu(torch.Tensor):
    """A tensor that claims to be on the fake GPU, as do its views and copies."""

    device, is_cuda = torch.device("cuda", 0), True


def test_on_cuda_the_memory_profile_allocates_what_the_largest_batch_does(start, tmp_path, monkeypatch):
    layer = ServedLayer(AttentionLayer(Q_HEADS, KV_HEADS, HEAD, SCALE), "bfloat16", None, False)
    text = 'targets = ["cuda:sm90"]\n' + layer.manifest_table("full", LIMITS)
    monkeypatch.setenv("NOJIT_BUNDLE", str(build_bundle(tmp_path, *parse_manifest(tmp_path / "model.toml", text))))
    driver, shapes = FakeDriver(), []
    driver._allocate = lambda shape, *more: shapes.append(tuple(shape)) or FakeDriver._allocate(driver, shape, *more)
    driver.install(monkeypatch)
    worker = start(FULL)
    (module,) = worker.layers

    def allocations(query, cache, batch):
        shapes.clear()
        output = torch.ones(TOKENS, Q_HEADS, HEAD, dtype=query.dtype).as_subclass(OnGpu)
        with vllm_worker.set_forward_context(None, worker.config):
            module.impl.forward(module, query.as_subclass(OnGpu), None, None, cache.as_subclass(OnGpu), batch, output)
        assert batch or not output.any()
        return shapes.copy()

    # Each head's query lies beside its gate, which the kernels cannot read in place.
    query = torch.ones(TOKENS, Q_HEADS, 2 * HEAD, dtype=torch.bfloat16)[..., :HEAD]
    index_arrays = (torch.zeros(shape, dtype=torch.int32).as_subclass(OnGpu) for shape in (4, (4, 8), 5, 1))
    serving = allocations(query, module.kv_cache, Batch(*index_arrays))
    assert serving
    assert allocations(query, torch.tensor([]), None) == serving


def test_the_rows_that_a_drafter_adds_to_a_batch_must_be_covered(start):
    options = {"hf_overrides": {"single_forward": {"block_size": 8}}}
    with pytest.raises(nojit.IncompatibleBundleError, match="tokens = 64, and the server needs 96"):
        start(FULL, **options, speculative_config={"method": "single_forward", "num_speculative_tokens": 7})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_num_seqs": 5}, "its buckets end at seqs = 4, and the server needs 5"),
        ({"max_num_batched_tokens": 65}, "its buckets end at tokens = 64, and the server needs 65"),
        ({"hf_overrides": {"max_position_embeddings": 97}}, "pages_per_seq = 6, and the server needs 7"),
        ({"dtype": "float16"}, "built with dtype = bfloat16, and the layer has float16"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "built with kv_dtype = float8_e4m3fn, and the layer has float8_e5m2"),
    ],
)
def test_a_server_past_the_bundle_does_not_start(start, options, reason):
    with pytest.raises(nojit.IncompatibleBundleError, match=reason):
        start(FULL, **options)


def test_the_lines_of_a_refusal_build_a_bundle_that_serves(start, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layers = [FULL, SLIDING, FULL]
    with pytest.raises(nojit.IncompatibleBundleError, match="batch_invariant = False, and the layer has True") as error:
        start(*layers, disable_hybrid_kv_cache_manager=True)
    assert "No op fits layers.0.attn and 1 more like it" in str(error.value)
    monkeypatch.setenv("NOJIT_BUNDLE", str(build_for_cpu(tmp_path, str(error.value).partition("build again:")[2])))
    worker = start(*layers, disable_hybrid_kv_cache_manager=True)
    assert all(layer.impl.op.params["batch_invariant"] for layer in worker.layers)
    Traffic(worker, layers).check()


@pytest.mark.parametrize(
    ("layer", "options", "reason"),
    [
        ({"alibi_slopes": [1.0] * Q_HEADS}, {}, "a layer with alibi_slopes"),
        ({"dual_chunk_attention_config": {}}, {}, "a layer with dual_chunk_attention_config"),
        ({"attn_type": "encoder_only"}, {}, "attention type encoder_only"),
        ({"head_size": 512}, {}, "head_size"),
        ({"head_size_v": 16}, {}, "differ in head size"),
        ({}, {"dtype": "float32"}, "dtype"),
        ({}, {"block_size": 8}, "block_size"),
        ({}, {"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype"),
        ({}, {"attention_config": {"use_non_causal": True}}, "non-causal"),
    ],
)
def test_what_is_not_served_is_refused_at_start_up(start, layer, options, reason):
    with pytest.raises((ValueError, nojit.ArgumentError), match=reason):
        start(FULL | layer, **options)


def test_a_builder_that_rewrites_the_batch_is_refused(start):
    chunked = create_chunked_local_attention_backend(start(FULL).layers[0].attn_backend, 32)
    with pytest.raises(nojit.ArgumentError, match="ChunkedLocalAttentionBuilder"):
        start(FULL | {"attn_backend": chunked})


def test_a_batch_that_is_not_causal_is_refused(start):
    with pytest.raises(nojit.ArgumentError, match="only causal"):
        start(FULL).prepare([1], [1], [torch.ones(1, 8, dtype=torch.int32)], 1, causal=False)


def test_another_release_and_a_missing_bundle_are_named(start, monkeypatch):
    monkeypatch.delenv("NOJIT_BUNDLE")
    with pytest.raises(nojit.ArgumentError, match="set NOJIT_BUNDLE"):
        start(FULL)
    monkeypatch.setattr(vllm, "__version__", "0.360.1")
    with pytest.raises(ValueError, match=r"supports vLLM 0\.36, found 0\.360\.1"):
        start(FULL)


def test_unselected_it_imports_no_back_end_and_leaves_another_plug_in_alone():
    program = """
import os, sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
import nojit.vllm
register_backend(AttentionBackendEnum.CUSTOM, "another.Backend")
load_general_plugins()
print(AttentionBackendEnum.CUSTOM.get_path())
os.environ["NOJIT_BUNDLE"] = "missing"
nojit.vllm.register()
print(AttentionBackendEnum.CUSTOM.get_path(), [name for name in sys.modules if name.startswith("nojit.vllm.")])
"""
    environment = {name: value for name, value in os.environ.items() if name != "NOJIT_BUNDLE"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.splitlines()[-2:] == ["another.Backend", "nojit.vllm.backend.NojitBackend []"]


FAMILIES = {
    "LlamaForCausalLM": {"model_type": "llama", "dtype": "float32"},
    "Gemma2ForCausalLM": {"model_type": "gemma2", "sliding_window": WINDOW, "query_pre_attn_scalar": 24},
    "GptOssForCausalLM": {"model_type": "gpt_oss", "sliding_window": WINDOW, "num_local_experts": 4},
    "Qwen3NextForCausalLM": {"model_type": "qwen3_next", "num_hidden_layers": 4, "num_experts": 16},
}


@pytest.mark.parametrize("architecture", FAMILIES)
def test_init_describes_the_layers_that_vllm_makes(start, tmp_path, request, architecture):
    model = MODEL | FAMILIES[architecture] | {"architectures": [architecture]}
    config = vllm_worker.configure(tmp_path / "model", model)
    # First, because vLLM alters transformers' classes as it makes a model.
    result = CliRunner().invoke(main, ["init", str(tmp_path / "model"), "--engine", "vllm", "--out", "-"])
    assert result.exit_code == 0, result.output
    with vllm_worker.loading(config):
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
        request.addfinalizer(distributed.destroy_distributed_environment)
        distributed.initialize_model_parallel()
        request.addfinalizer(distributed.destroy_model_parallel)
        with torch.device("meta"):
            modules = [module for module in initialize_model(config).modules() if isinstance(module, Attention)]
        vllm_worker.HostPlatform.update_block_size_for_backend(config)
    # A hybrid's blocks are as large as its recurrent state.
    assert config.cache_config.block_size % 16 == 0
    assert (config.cache_config.block_size > 16) == config.model_config.is_hybrid
    assert {module.backend for module in modules} == {AttentionBackendEnum.CUSTOM}
    written = tomllib.loads(result.stdout)["ops"].values()
    assert {str(module.dtype) for module in modules} == {f"torch.{op['dtype']}" for op in written}
    layers = {AttentionLayer(**{key: op[key] for key in AttentionLayer._fields if key in op}) for op in written}
    assert {module.impl.attention for module in modules} == layers
