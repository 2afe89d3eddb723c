"""The keys that bear on attention, from these models' published `config.json`."""


def _config(model_type, layers, hidden_size, q_heads, kv_heads, context, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden_size,
        "num_attention_heads": q_heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        **more,
    }


_BF16 = {"torch_dtype": "bfloat16"}
_GEMMA2 = {"sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, **_BF16}
_ALTERNATING = ["sliding_attention", "full_attention"]

PUBLISHED = {
    "llama3-70b": _config("llama", 80, 8192, 64, 8, 8192, **_BF16),
    "qwen2.5-7b": _config("qwen2", 28, 3584, 28, 4, 131072, use_sliding_window=False, max_window_layers=28, **_BF16),
    "gemma2-9b": _config("gemma2", 42, 3584, 16, 8, 8192, head_dim=256, query_pre_attn_scalar=256, **_GEMMA2),
    "gemma2-27b": _config("gemma2", 46, 4608, 32, 16, 8192, head_dim=128, query_pre_attn_scalar=144, **_GEMMA2),
    "gpt-oss-20b": _config(
        "gpt_oss", 24, 2880, 64, 8, 131072, head_dim=64, sliding_window=128, layer_types=_ALTERNATING * 12
    ),
}
