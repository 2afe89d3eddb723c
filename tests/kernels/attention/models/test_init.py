import json
import tomllib
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner

from nojit_aot.cli import main
from nojit_aot.manifest import read_manifest
from nojit_kernels.attention.models.families import FAMILIES, describe
from support.model_configs import PUBLISHED
from support.pages import ROOT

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
def test_each_family_attends_as_it_does_in_transformers(family, keys):
    """Each layer of the stock model is called, with no weights, to see what it asks of its attention."""
    asked = []

    def spy(module, query, key, value, mask, *, scaling, sliding_window=None, softcap=None, s_aux=None, **_):
        asked.append((query.shape[1], key.shape[1], key.shape[3], scaling, softcap, s_aux is not None, sliding_window))
        raise StopIteration

    transformers.AttentionInterface.register("spy", spy)
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **SMALL, **keys)
        model = transformers.AutoModel.from_config(config, attn_implementation="spy")
        for layer in model.layers:
            rotation = torch.empty(1, 1, 1)
            with pytest.raises(StopIteration):
                layer.self_attn(torch.empty(1, 1, 1024), position_embeddings=(rotation, rotation), attention_mask=None)
    ours = describe({"model_type": family, **SMALL, **keys})
    shared = ours.q_heads, ours.kv_heads, ours.head_dim, ours.scale, ours.soft_cap, ours.sinks
    assert Counter(asked) == {(*shared, window): layers for window, layers in ours.layers.items()}


REFUSED = [
    (LLAMA | {"model_type": "deepseek_v3", "kv_lora_rank": 512}, [], "latent attention"),
    (LLAMA | {"model_type": "falcon", "alibi": True}, [], "ALiBi"),
    (LLAMA | {"attention_chunk_size": 8192}, [], "chunked attention"),
    (LLAMA | {"model_type": "gemma2", "use_bidirectional_attention": True}, [], "not causal"),
    (LLAMA | {"is_causal": False}, [], "not causal"),
    (LLAMA | {"model_type": "bert"}, [], "model_type: expected one of"),
    (LLAMA | {"layer_types": ["linear_attention"] * 80}, [], "layer_types.0: unknown value"),
    (LLAMA | {"layer_types": ["full_attention"]}, [], "each of 80 layers"),
    (LLAMA | {"model_type": "gemma2", "sliding_window": None}, [], "some layers slide"),
    (LLAMA | {"head_dim": 512}, [], "head_dim: expected a multiple of 8 up to 256"),
    (LLAMA | {"num_attention_heads": "64"}, [], "num_attention_heads: expected an integer"),
    ({"model_type": "llama"}, [], "num_hidden_layers: this key is required"),
    (PUBLISHED["qwen2.5-7b"], ["--tp", 7], "split 1, 2, 4, 28 ways, not 7"),
    ("{", [], "not valid JSON"),
    ("[]", [], "expected a JSON object"),
]


@pytest.mark.parametrize(("config", "options", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_be_expressed_is_refused(init, config, options, message):
    assert message in init(config, *options, status=1)
    assert not Path("shapes").exists()


def test_a_folder_names_its_manifest_which_is_never_overwritten(init):
    Path('My "Model"\n2').mkdir()
    config = 'My "Model"\n2/config.json'
    assert "my-model-2/attention" in init(LLAMA, name=config)
    before = Path("shapes/my-model-2.toml").read_text()
    assert "exists already" in init(PUBLISHED["gemma2-9b"], name=config, status=1)
    assert Path("shapes/my-model-2.toml").read_text() == before
