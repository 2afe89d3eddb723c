"""Make a tiny model of any family, with random weights, from the defaults of its configuration class."""

import copy
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
VOCABULARY = 97
MAX_PARAMETERS = 100_000_000

# Each value replaces these keys, in every configuration that has one of them.
SIZES = {
    0: "pad_token_id",
    1: "n_group topk_group mamba_n_groups n_groups n_shared_experts first_k_dense_replace num_dense_layers depth",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads num_heads
        decoder_attention_heads encoder_attention_heads attention_heads num_experts num_local_experts n_routed_experts
        moe_num_experts linear_num_value_heads""",
    8: "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size mamba_chunk_size chunk_size rotary_dim",
    9: "sliding_window attention_window_size",
    16: """head_dim global_head_dim kv_channels linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim
        hidden_size_per_layer_input""",
    32: """intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_dim
        decoder_ffn_dim n_inner dff ffn_hidden_size""",
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim lru_width out_hidden_size base_channels",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    # Weights this large make attention sharp, so that a wrong key, cap or sink shows in the logits.
    0.2: "initializer_range init_std",
}
SMALL = {key: value for value, keys in SIZES.items() for key in keys.split()} | {"is_decoder": True}


def _rope(*sections: int, **keys: Any) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **keys}


_MROPE = {"rope_parameters": _rope(2, 3, 3)}
_ALTERNATING = {"layer_types": ["linear_attention", "full_attention"] * 2}
_SHARED_BLOCKS = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "num_key_value_heads": 4}
# The last two layers read the keys and values of the first two.
_SHARED_KV = {"num_kv_shared_layers": 2}
_WIDER_GLOBAL_HEADS = {"per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}}}
# What a configuration needs besides, by its model type.
ADJUSTMENTS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blenderbot": {"encoder_no_repeat_ngram_size": 0, "encoder_layers": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _rope(3, 3, 2)}, "logit_scale": 1.0},
    "cosmos3_edge_text": _MROPE,
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [32, 32],
        "rope_parameters": _rope(3, 3, 2),
    },
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": _SHARED_KV,
    "gemma3n_vision": {"architecture": "test_convnext"},
    "gemma4_text": _SHARED_KV | _WIDER_GLOBAL_HEADS,
    "gemma4_unified_text": _WIDER_GLOBAL_HEADS,
    "glm4v_moe_text": {"rope_parameters": _rope(2, 1, 1, partial_rotary_factor=0.5)},
    "glm4v_text": _MROPE,
    "glm_ocr_text": _MROPE,
    "granitemoehybrid": _ALTERNATING,
    # By default it runs its layers eight times, which amplifies float32's rounding in any attention.
    "hrm_text": {"H_cycles": 1, "L_cycles": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"head_dim": 48, "v_head_dim": 32},
    "paddleocr_vl_text": _MROPE,
    "qwen2_5_omni_text": _MROPE,
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "step3p5": {"sliding_window": 9, "num_sliding_attention_heads": 4, "share_expert_dim": 32},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCKS | {"attention_head_dim": 32},
    "zamba2": _SHARED_BLOCKS,
    "zaya": {"num_experts_per_tok": 1},
}
_MUSIC = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}}
# Keys of the outer configuration that have no default.
REQUIRED: dict[str, dict[str, Any]] = {
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "musicgen": _MUSIC,
    "musicgen_melody": _MUSIC,
}


def default_config(family: str) -> Any:
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(REQUIRED.get(family, {})))


def tiny_config(family: str, **keys: Any) -> Any:
    """Return a tiny configuration of `family`. `keys` go to its text configuration."""
    default = default_config(family)
    if family in CAUSAL and default.is_encoder_decoder:  # the causal model of such a family is its decoder alone
        keys = {"is_encoder_decoder": False} | keys
    small = _shrink(default, default.get_text_config(decoder=True) if default.sub_configs else default, keys)
    return transformers.AutoConfig.for_model(family, **REQUIRED.get(family, {}) | small)


def _shrink(config: Any, text_config: Any, text_keys: dict[str, Any]) -> dict[str, Any]:
    defaults = config.to_dict()
    keys = {key: value for key, value in SMALL.items() if key in defaults and not isinstance(defaults[key], list)}
    if not defaults.get("sliding_window"):
        keys.pop("sliding_window", None)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            keys[name] = {"model_type": part.model_type} | _shrink(part, text_config, text_keys)
    if config is not text_config:
        return keys | ADJUSTMENTS.get(config.model_type, {})
    if kinds := list(dict.fromkeys(defaults.get("layer_types") or ())):
        keys["layer_types"] = (kinds * 4)[:4]
    return keys | ADJUSTMENTS.get(config.model_type, {}) | text_keys


def tiny_model(family: str, **keys: Any) -> Any:
    """Return a tiny model of `family` with transformers' eager attention. A multimodal one has all its parts."""
    config = tiny_config(family, **keys)
    auto = transformers.AutoModelForImageTextToText if family in MULTIMODAL else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        count = auto.from_config(config).num_parameters()
    if count > MAX_PARAMETERS:
        raise ValueError(f"the tiny model has {count:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32)
    # Some gates and sinks start at zero, where they would hide the attention behind them.
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.2)
    return model.eval()
