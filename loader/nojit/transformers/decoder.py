"""Find a model's text decoder, and refuse those whose configuration shows that they cannot be served."""

from typing import Any

from transformers import PreTrainedModel

from nojit.errors import ArgumentError

# Keys that, when set, mean attention that `ragged_paged_attention` does not compute.
_UNSUPPORTED_KEYS = {
    "is_encoder_decoder": "an encoder and cross-attention",
    "kv_lora_rank": "latent attention",
    "patching_mode": "attention over patches of bytes",
    "recurrent_kv_cache_mode": "looped layers that copy their cache",
    "backbone_hidden_size": "attention over another model's keys and values",
    "alibi": "ALiBi",
    "attention_chunk_size": "chunked attention",
}


def find_decoder(model: PreTrainedModel) -> Any:
    """Return the module that runs the layers of the language model, without its head or an image encoder."""
    decoder = model.get_decoder()
    if not isinstance(decoder, PreTrainedModel):
        return model.base_model  # some models call their head `decoder`
    return decoder.base_model if decoder is model else find_decoder(decoder)


def check_config(config: Any) -> None:
    """Raise if `config`, or the text configuration in it, names attention that the op does not compute."""
    for keys in (config.to_dict(), config.get_text_config(decoder=True).to_dict()):
        for key, feature in _UNSUPPORTED_KEYS.items():
            if keys.get(key):
                raise ArgumentError(f"{key}: the model has {feature}, which nojit does not serve")
        has_window = keys.get("sliding_window", True) is not None or keys.get("per_layer_config")
        if "sliding_attention" in (keys.get("layer_types") or ()) and not has_window:
            raise ArgumentError("sliding_window: expected an integer, because some layers slide; found null")
        if keys.get("model_type") == "recurrent_gemma":
            raise ArgumentError("model_type: the model has a state outside its cache, which nojit does not serve")
        if keys.get("is_causal") is False:
            raise ArgumentError("is_causal: the model has attention that is not causal, which nojit does not serve")
