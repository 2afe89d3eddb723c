import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
import transformers
from click.testing import CliRunner

from nojit.transformers.trace import trace_model
from nojit_aot import AttentionLayer, ModelAttention
from nojit_aot.cli import main
from nojit_aot.manifest import read_manifest
from nojit_kernels.attention.models.families import FAMILIES, describe
from nojit_kernels.attention.models.template import write_manifest
from support.model_configs import PUBLISHED
from support.pages import ROOT, run_nojit
from tools.families.tiny import tiny_config

SHAPES = ROOT / "shapes"
LLAMA = PUBLISHED["llama3-70b"]


@pytest.fixture
def init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(config, *options, name="model.json", status=0):
        Path(name).write_text(config if isinstance(config, str) else json.dumps(config))
        result = CliRunner().invoke(main, ["init", name, *map(str, options)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


@pytest.fixture
def without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def shapes_of(text):
    keys = "q_heads", "kv_heads", "head_dim", "softmax_scale", "sliding_window", "logits_soft_cap", "attention_sink"
    return [tuple(map(op.get, keys)) for op in tomllib.loads(text)["ops"].values()]


@pytest.mark.parametrize(
    ("model", "ranks", "expected"),
    [
        ("llama3-70b", 8, [(8, 1, 128, 128**-0.5, None, None, None)]),
        ("llama3-70b", 16, [(4, 1, 128, 128**-0.5, None, None, None)]),
        ("qwen2.5-7b", 2, [(14, 2, 128, 128**-0.5, None, None, None)]),
        ("gemma2-27b", 1, [(32, 16, 128, 1 / 12, window, 50, None) for window in (None, 4096)]),
        ("gpt-oss-20b", 4, [(16, 2, 64, 1 / 8, window, None, True) for window in (None, 128)]),
    ],
)
def test_published_models(init, model, ranks, expected):
    assert shapes_of(init(PUBLISHED[model], "--tp", ranks, "--out", "-")) == expected


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llama3-70b", ["--tp", 8, "--kv-dtype", "float8_e4m3fn"]),
        ("qwen2.5-7b", []),
        ("gemma2-9b", []),
        ("gpt-oss-20b", []),
    ],
)
@pytest.mark.usefixtures("without_transformers")
def test_our_manifests_have_their_models_figures_and_fit_their_targets(init, model, options):
    init(PUBLISHED[model], *options, name=f"{model}.json")
    (written,) = Path("shapes").iterdir()
    assert shapes_of((SHAPES / written.name).read_text()) == shapes_of(written.read_text())
    for spec in read_manifest(written):
        spec.check_fits()


SMALL = {"num_hidden_layers": 7, "hidden_size": 1024, "num_attention_heads": 32, "pad_token_id": 0}
SPELT_OUT = {"num_key_value_heads": 2, "head_dim": 24, "sliding_window": 5, "max_window_layers": 2}
SPELT_OUT |= {"query_pre_attn_scalar": 9, "attention_multiplier": 0.3, "attn_logit_softcapping": 7.0}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("keys", [{}, SPELT_OUT, SPELT_OUT | {"use_sliding_window": True, "sliding_window_pattern": 3}])
def test_the_table_for_plain_installs_agrees_with_the_models_own_code(tmp_path, family, keys):
    (tmp_path / "config.json").write_text(json.dumps(document := {"model_type": family, **SMALL, **keys}))
    assert describe(document).layers == trace_model(str(tmp_path), document).layers


def default_config(family, **keys):
    return transformers.AutoConfig.for_model(family, **keys).to_json_string()


@pytest.mark.parametrize(
    ("family", "keys", "expected"),
    [
        ("gemma3", {}, [(8, 4, 256, 1 / 16, window, None, None) for window in (None, 4096)]),
        ("mistral3", {}, [(32, 8, 128, 128**-0.5, None, None, None)]),
        ("glm4_moe", {"head_dim": 128, "num_hidden_layers": 3}, [(96, 8, 128, 128**-0.5, None, None, None)]),
        ("qwen3_next", {"num_hidden_layers": 8}, [(16, 2, 256, 1 / 16, None, None, None)]),
        # This one scales its queries itself.
        ("opt", {}, [(12, 12, 64, 1, None, None, None)]),
        (
            "gpt2",
            {"n_layer": 2, "scale_attn_by_inverse_layer_idx": True},
            [(12, 12, 64, scale, None, None, None) for scale in (1 / 8, 1 / 16)],
        ),
    ],
)
def test_any_decoder_is_read_from_its_code_at_full_size(init, family, keys, expected):
    assert shapes_of(init(default_config(family, **keys), "--out", "-")) == expected


def test_each_kind_of_layer_gets_an_op_unless_a_rank_s_parts_are_the_same():
    layers = [AttentionLayer(4, 2, 16, 1.0, 9), AttentionLayer(4, 2, 32, 1.0), AttentionLayer(4, 1, 16, 1.0, 9)]

    def heads(ranks):
        text = write_manifest("model", ModelAttention(layers * 2, None, None), ["cpu"], ranks, None, None)
        return {name: (op["kv_heads"], op["head_dim"]) for name, op in tomllib.loads(text)["ops"].items()}

    assert heads(1) == {"attention": (2, 32), "sliding_attention": (2, 16), "sliding_attention_2": (1, 16)}
    assert heads(2) == {"attention": (1, 32), "sliding_attention": (1, 16)}


def test_overrides_of_single_layers_are_read(init):
    overrides = {layer: {"head_dim": 32, "num_key_value_heads": 1} for layer in (1, 3)}
    config = tiny_config("gemma4_text", per_layer_config=overrides).to_json_string()
    assert [shape[:3] for shape in shapes_of(init(config, "--out", "-"))] == [(4, 1, 32), (4, 2, 16)]


def test_a_hybrid_s_gpu_kernels_are_not_called(init, monkeypatch):
    """Where flash-linear-attention is installed, transformers calls it in place of this function."""
    monkeypatch.setattr("transformers.models.qwen3_next.modeling_qwen3_next.torch_chunk_gated_delta_rule", None)
    assert "For 2 of its 2 attention layers" in init(tiny_config("qwen3_next").to_json_string(), "--out", "-")


OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path("it ran").touch()

class Config(LlamaConfig):
    model_type = "of_its_own"

class Model(LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.self_attn.scaling = 0.75
"""


def test_a_repository_s_own_code_runs_only_when_it_is_trusted(init, tmp_path):
    Path("model").mkdir()
    Path("model/own.py").write_text(OWN_CODE)
    config = SMALL | {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    known, unknown, name = config | {"model_type": "llama"}, config | {"model_type": "of_its_own"}, "model/config.json"
    assert shapes_of(init(known, "--out", "-", name=name))[0][3] == 32**-0.5
    assert "pass --trust-remote-code" in init(unknown, name=name, status=1)
    assert not Path("it ran").exists()
    # In another process, since transformers copies the code to a cache and registers its classes for good.
    variables = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    assert shapes_of(run_nojit(tmp_path, variables, ["init", name, "--trust-remote-code", "--out", "-"]))[0][3] == 0.75
    assert Path("it ran").exists()


def test_an_implementation_that_a_configuration_names_is_not_fetched(init):
    named = dict.fromkeys(["attn_implementation", "_attn_implementation", "experts_implementation"], "/no/such/kernel")
    assert shapes_of(init(SMALL | named | {"model_type": "mixtral"}, "--out", "-"))


REFUSED = [
    (LLAMA | {"model_type": "deepseek_v3", "kv_lora_rank": 512}, [], "latent attention"),
    (LLAMA | {"model_type": "falcon", "alibi": True}, [], "ALiBi"),
    (LLAMA | {"attention_chunk_size": 8192}, [], "chunked attention"),
    (LLAMA | {"model_type": "gemma2", "use_bidirectional_attention": True}, [], "not causal"),
    (LLAMA | {"is_causal": False}, [], "not causal"),
    (LLAMA | {"layer_types": ["full_attention"]}, [], "layer_types"),
    (LLAMA | {"model_type": "gemma2", "sliding_window": None}, [], "sliding_window"),
    (LLAMA | {"model_type": "mistral", "sliding_window": [None, 9]}, [], "sliding_window"),
    (LLAMA | {"head_dim": 128, "per_layer_config": {"3": {"head_dim": 32}}}, [], "per_layer_config"),
    (SMALL | {"model_type": "llama", "head_dim": 512}, [], "head_dim: expected a multiple of 8 up to 256"),
    (LLAMA | {"num_attention_heads": "64"}, [], "num_attention_heads"),
    (LLAMA | {"num_hidden_layers": 10**9}, [], "num_hidden_layers: expected at most"),
    (LLAMA | {"model_type": "no_such_family"}, [], "model_type: "),
    ({"peft_type": "LORA"}, [], "model_type: this key is required"),
    (LLAMA | {"model_type": ["llama"]}, [], "model_type: "),
    (PUBLISHED["qwen2.5-7b"], ["--tp", 7], "split 1, 2, 4, 28 ways, not 7"),
    ("{", [], "not valid JSON"),
    ("[]", [], "expected a JSON object"),
]
REFUSED_BY_THEIR_CODE = {
    "bert": "not causal",
    "bloom": "does not use the attention interface",
    "mamba": "no KV cache|no layer with attention",
    "bamba": "no layer with attention",
    "diffllama": "differential attention",
    "doge": "computes with its mask",
    "deepseek_v4": "sparse or compressed attention",
    "inkling_text": "position bias",
    "minimax": "cache of its own",
    "t5": "an encoder",
}
REFUSED_BY_THE_TABLE = [
    (LLAMA | {"model_type": "olmo3"}, r"model_type: expected one of .* install transformers"),
    (LLAMA | {"layer_types": ["linear_attention"] * 80}, "layer_types.0: unknown value"),
    ({"model_type": "llama"}, "num_hidden_layers: this key is required"),
]


@pytest.mark.parametrize("has_transformers", [True, False])
@pytest.mark.parametrize(("config", "options", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_be_expressed_is_refused(init, request, has_transformers, config, options, message):
    if not has_transformers:
        request.getfixturevalue("without_transformers")
    assert message in init(config, *options, status=1)
    assert not Path("shapes").exists()


@pytest.mark.parametrize(("family", "message"), REFUSED_BY_THEIR_CODE.items())
def test_other_attention_is_refused_by_name(init, family, message):
    assert re.search(message, init(default_config(family), status=1))


@pytest.mark.usefixtures("without_transformers")
@pytest.mark.parametrize(("config", "message"), REFUSED_BY_THE_TABLE)
def test_a_plain_install_does_not_guess(init, config, message):
    assert re.search(message, init(config, status=1))


@pytest.mark.usefixtures("without_transformers")
def test_a_folder_names_its_manifest_which_is_never_overwritten(init):
    Path('My "Model"\n2').mkdir()
    config = 'My "Model"\n2/config.json'
    assert "my-model-2/attention" in init(LLAMA, name=config)
    before = Path("shapes/my-model-2.toml").read_text()
    assert "exists already" in init(PUBLISHED["gemma2-9b"], name=config, status=1)
    assert Path("shapes/my-model-2.toml").read_text() == before


@pytest.mark.usefixtures("without_transformers")
def test_for_vllm_each_layer_of_a_rank_gets_an_op_that_reads_its_cache(init):
    options = "--tp", 4, "--kv-dtype", "float8_e4m3fn", "--batch-invariant"
    init(PUBLISHED["gpt-oss-20b"], "--engine", "vllm", *options)
    path = Path("shapes/model-vllm-tp4.toml")
    assert shapes_of(path.read_text()) == shapes_of(own := init(PUBLISHED["gpt-oss-20b"], *options, "--out", "-"))
    assert own.count("batch_invariant = true") == 2
    assert {str(spec.target) for spec in read_manifest(path)} == {"cuda:sm90"}
    for op in tomllib.loads(path.read_text())["ops"].values():
        assert op["kernel"] == "ragged_paged_attention_readonly"
        assert (op["kv_dtype"], op["batch_invariant"]) == ("float8_e4m3fn", True)
        assert [bounds[-1] for bounds in op["buckets"].values()] == [16_384, 1024, 131_072 // 16]


@pytest.mark.parametrize("option", [("--target", "tpu:v6e"), ("--dtype", "float32")])
def test_for_vllm_what_its_back_end_cannot_serve_is_refused(init, option):
    assert f"found {option[1]}" in init(LLAMA, "--engine", "vllm", *option, status=2)
