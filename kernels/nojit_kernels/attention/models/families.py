"""Read the attention of some common families from a `config.json`, for an install that has no transformers.

The rules and defaults are those of transformers 5. The file alone is not enough: Qwen2.5 names a window that it does
not use, and gpt-oss names no sinks. So a family that is not listed here is refused.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from nojit_aot import AttentionLayer, Count, ModelAttention, ModelError, SchemaError, decode

_INSTALL = 'install transformers: pip install "nojit[transformers]"'


def _positive(value: float) -> float:
    if not value > 0:
        raise ValueError(f"expected a positive number, found {value}")
    return value


@dataclass(frozen=True)
class Config:
    """The keys of a `config.json` that affect attention."""

    num_hidden_layers: Count
    hidden_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count | None = None
    sliding_window: int | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    sliding_window_pattern: Count | None = 6
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    query_pre_attn_scalar: Annotated[float, _positive] = 256.0
    attention_multiplier: float = 1.0
    attn_logit_softcapping: float | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or max(self.hidden_size // self.num_attention_heads, 1)


@dataclass(frozen=True)
class Family:
    # For keys that the file leaves out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    has_window: Callable[[Config, int], bool] = lambda config, layer: False
    scale: Callable[[Config], float] = lambda config: config.head_size**-0.5
    soft_cap: bool = False
    sinks: bool = False


def _by_layer_types(otherwise: Callable[[Config, int], bool]) -> Callable[[Config, int], bool]:
    return lambda c, layer: c.layer_types[layer] == "sliding_attention" if c.layer_types else otherwise(c, layer)


def _every_layer(config: Config, layer: int) -> bool:
    return config.sliding_window is not None


def _if_enabled(config: Config, layer: int) -> bool:
    return config.use_sliding_window and config.sliding_window is not None


def _gemma_scale(config: Config) -> float:
    return float(config.query_pre_attn_scalar**-0.5)


_even_layers = _by_layer_types(lambda config, layer: layer % 2 == 0)
_upper_layers = _by_layer_types(lambda config, layer: _if_enabled(config, layer) and layer >= config.max_window_layers)
_except_every_nth = _by_layer_types(lambda config, layer: (layer + 1) % (config.sliding_window_pattern or 6) > 0)

_GEMMA = {"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
# The larger Gemma 3 models omit keys that have the default value.
_GEMMA3 = _GEMMA | {"num_attention_heads": 8, "max_position_embeddings": 131_072}
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096}

FAMILIES = {
    "gemma": Family({"num_key_value_heads": 16, "head_dim": 256}),
    "gemma2": Family(_GEMMA | {"attn_logit_softcapping": 50.0}, _even_layers, _gemma_scale, soft_cap=True),
    "gemma3_text": Family(_GEMMA3, _except_every_nth, _gemma_scale),
    "gpt_oss": Family({"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}, _even_layers, sinks=True),
    "granite": Family(scale=lambda config: config.attention_multiplier),
    "llama": Family(),
    "mistral": Family({"num_key_value_heads": 8, "sliding_window": 4096}, _by_layer_types(_every_layer)),
    "mixtral": Family({"num_key_value_heads": 8}, _every_layer),
    "olmo2": Family(),
    "phi3": Family(has_window=_every_layer),
    "qwen2": Family(_QWEN, _upper_layers),
    "qwen3": Family(_QWEN | {"head_dim": 128}, _upper_layers),
    "qwen3_moe": Family(_QWEN | {"num_key_value_heads": 4}, _if_enabled),
    "starcoder2": Family({"num_key_value_heads": 2}, _every_layer),
}

# Keys that, when set, mean attention that `ragged_paged_attention` does not compute.
_UNSUPPORTED = {
    "kv_lora_rank": "latent attention",
    "alibi": "ALiBi, which only `paged_attention` has",
    "attention_chunk_size": "chunked attention",
    "is_encoder_decoder": "an encoder and cross-attention",
    "use_bidirectional_attention": "attention that is not causal",
}


def describe(document: dict[str, Any]) -> ModelAttention:
    """Return the attention of the model whose `config.json` is `document`, or raise `ModelError`."""
    family = _family(document)
    keys = {key.name for key in dataclasses.fields(Config)}
    try:
        config = decode(Config, {key: value for key, value in {**family.defaults, **document}.items() if key in keys})
        dtype = decode(str, document.get("dtype") or document.get("torch_dtype") or "")
    except SchemaError as error:
        raise ModelError(str(error)) from None
    heads = config.num_attention_heads, config.num_key_value_heads or config.num_attention_heads, config.head_size
    soft_cap = config.attn_logit_softcapping if family.soft_cap else None
    layers = tuple(
        AttentionLayer(*heads, family.scale(config), window, soft_cap, family.sinks)
        for window in _windows(family, config)
    )
    return ModelAttention(layers, config.max_position_embeddings, dtype or None)


def _family(document: dict[str, Any]) -> Family:
    kind = document.get("model_type")
    family = FAMILIES.get(kind) if isinstance(kind, str) else None
    for key, meaning in _UNSUPPORTED.items():
        if document.get(key):
            raise ModelError(f"{key}: no manifest can be written for a model with {meaning}")
    if document.get("is_causal") is False:
        raise ModelError("is_causal: no manifest can be written for a model with attention that is not causal")
    if family is None:
        raise ModelError(f"model_type: expected one of {', '.join(FAMILIES)}; found {kind!r}. For others, {_INSTALL}")
    for key in ("per_layer_config", "text_config"):
        if document.get(key):
            raise ModelError(f"{key}: to read it, {_INSTALL}")
    return family


def _windows(family: Family, config: Config) -> list[int | None]:
    count = config.num_hidden_layers
    if config.layer_types and len(config.layer_types) != count:
        raise ModelError(f"layer_types: expected one for each of {count} layers, found {len(config.layer_types)}")
    sliding = [family.has_window(config, layer) for layer in range(count)]
    if any(sliding) and config.sliding_window is None:
        raise ModelError("sliding_window: expected an integer, because some layers slide; found null")
    return [config.sliding_window if has_window else None for has_window in sliding]
