"""A few families for each way in which decoders differ. `python -m tools.families` checks them all."""

import copy

import pytest
import torch
import transformers

import nojit
from nojit.transformers import attach
from tools.families import compare, sweep
from tools.families.tiny import tiny_model

pytestmark = pytest.mark.xdist_group("transformers")

IMAGE = 96


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The families here have few distinct manifests, whose bundles are built once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NOJIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield tmp_path_factory.mktemp("families")


@pytest.fixture
def pair(folder):
    """Makes an attached model and the stock one."""

    def make(family, **keys):
        stock = tiny_model(family, **keys)
        attach(ours := copy.deepcopy(stock), sweep.bundle_for(stock.config, folder))
        return ours, stock

    return make


def assert_close(found, expected):
    assert compare.error(found, expected) <= compare.TOLERANCE


@pytest.mark.parametrize(
    "family",
    [
        *("mistral3", "qwen3_vl", "glm4_moe", "smollm3", "olmo3"),
        *("qwen3_next", "qwen3_5"),  # linear attention in other layers
        "falcon_h1",  # a recurrent state in the same layer
        "gemma4_text",  # shared keys and values, and heads that differ by layer
        "mimo_v2_flash",  # values that are narrower than their keys
        "jetmoe",  # repeats its keys after it has cached them
    ],
)
def test_a_family_gives_the_stock_logits(folder, family):
    outcome = sweep.check_tiny(family, folder)
    assert outcome.status == "matches", outcome


def test_the_sweep_notices_wrong_attention(folder, monkeypatch):
    monkeypatch.setattr(sweep, "attach", compare.attach_wrongly)
    assert sweep.check_tiny("llama", folder).status == "WRONG"


def with_an_image(model, tokens, **pixels):
    model.config.image_token_id = IMAGE
    ids = torch.tensor([[5, 6, *[IMAGE] * tokens, 7, 8]])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **pixels}


@torch.no_grad()
def test_gemma_3_is_served_until_image_tokens_attend_both_ways(pair):
    ours, stock = pair("gemma3", query_pre_attn_scalar=16)
    assert_close(compare.generate(ours), compare.generate(stock))
    # Its processor gives token types for text alone too, which makes transformers overlay the causal mask.
    ids = torch.arange(3, 23)[None]
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    logits = (model.generate(ids, token_type_ids=0 * ids, **options).logits for model in (ours, stock))
    assert_close(*map(torch.stack, logits))

    types = (ids % 8 < 3).long()
    with pytest.raises(nojit.ArgumentError, match="attend both ways, as those of an image"):
        ours(ids, token_type_ids=types)
    ours.set_attn_implementation("eager")
    assert torch.equal(ours(ids, token_type_ids=types).logits, stock(ids, token_type_ids=types).logits)


@torch.no_grad()
def test_image_tokens_that_are_causal_are_served_and_the_encoder_is_left_alone(pair):
    models = pair("mistral3")
    side = 4 * models[0].config.vision_config.patch_size  # each 2 by 2 patches become a token
    pixels = {"pixel_values": torch.randn(1, 3, side, side), "image_sizes": torch.tensor([[side, side]])}
    assert_close(*(model(**with_an_image(model, 4, **pixels)).logits for model in models))


@torch.no_grad()
def test_a_hybrid_s_cache_continues_and_is_refused_after_a_pass_that_stopped(pair):
    ours, stock = pair("qwen3_next")
    ids = torch.arange(3, 15)[None]
    cache = transformers.DynamicCache()
    ours(ids[:, :11], past_key_values=cache)
    assert_close(ours(ids[:, 11:], past_key_values=cache).logits, stock(ids).logits[:, 11:])
    # The first layer, which is recurrent, takes the token before the second refuses the mask.
    with pytest.raises(nojit.ArgumentError, match="attention_mask"):
        ours(ids[:, :1], torch.ones(1, 2), past_key_values=cache)
    with pytest.raises(nojit.ArgumentError, match="recurrent states may be ahead"):
        ours(ids[:, :1], past_key_values=cache)
    cache.reset()
    assert_close(ours(ids, past_key_values=cache).logits, stock(ids).logits)


def test_a_window_that_only_the_cache_has_is_refused_once_it_would_drop_a_token(pair):
    ours, stock = pair("llama", sliding_window=9)
    assert_close(compare.generate(ours, (5,)), compare.generate(stock, (5,)))
    with pytest.raises(nojit.ArgumentError, match="cache keeps 9 tokens"):
        compare.generate(ours, (6,))


@torch.no_grad()
def test_an_option_that_a_layer_adds_is_refused_and_one_from_the_caller_is_not(pair):
    ours, stock = pair("llama")
    ids = torch.arange(3, 9)[None]
    assert_close(ours(ids, num_items_in_batch=6).logits, stock(ids).logits)
    ours.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"decay": 0.5}), with_kwargs=True
    )
    with pytest.raises(nojit.ArgumentError, match=r"LlamaAttention has an unknown option \(`decay`\)"):
        ours(ids)


@torch.no_grad()
@pytest.mark.parametrize("layer", [0, -1])
def test_a_layer_that_keeps_its_own_attention_cannot_read_pages(pair, layer):
    ours, stock = pair("llama")
    attention = ours.model.layers[layer].self_attn
    attention.config = stock.config
    attention.register_forward_pre_hook(lambda _, args, kw: (args, kw | {"attention_mask": None}), with_kwargs=True)
    with pytest.raises(nojit.ArgumentError, match="holds nojit's pages"):
        ours(torch.arange(3, 9)[None])


@pytest.mark.parametrize(
    ("family", "message"),
    [("deepseek_v3", "latent attention"), ("bloom", "attention interface"), ("recurrent_gemma", "outside its cache")],
)
def test_attach_refuses_by_name_and_leaves_the_model_as_it_was(folder, family, message):
    model = tiny_model(family)
    with pytest.raises(nojit.ArgumentError, match=message):
        attach(model, sweep.bundle_for(tiny_model("llama").config, folder))
    assert model.config._attn_implementation == "eager"
