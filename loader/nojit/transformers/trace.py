"""Learn a model's attention from its own code: build it without weights, and run it as `attach` would."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from nojit.attention_layers import AttentionLayer, ModelAttention
from nojit.errors import ArgumentError, Error
from nojit.transformers.batch import PaddedBatch
from nojit.transformers.cache import PagedLayer
from nojit.transformers.calls import AttentionCall
from nojit.transformers.decoder import check_config, find_decoder
from nojit.transformers.forward import route_attention
from nojit.transformers.weightless import Weightless

# More than one, so that a mask can show that it is not causal.
_TOKENS = 3
_RECURRENT_MIXERS = ("Mixer", "DeltaNet", "DeltaAttention", "LinearAttention", "MambaLayer", "ShortConv")


def trace_model(location: str, document: dict[str, Any], trust_remote_code: bool = False) -> ModelAttention:
    """Return the attention of the model at `location`: a file, a folder, or a name on the Hub.

    `document` is its `config.json`. Raise `ArgumentError` if `attach` could not serve the model.
    """
    kind = document.get("model_type")
    if not (trust_remote_code or (isinstance(kind, str) and kind in transformers.CONFIG_MAPPING)):
        own_code = "the model has code of its own; read it, and pass --trust-remote-code to run it"
        advice = own_code if document.get("auto_map") else "a newer one may"
        raise ArgumentError(f"model_type: transformers {transformers.__version__} does not know {kind!r}; {advice}")
    with _reporting("read its configuration"):
        config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=trust_remote_code)
        check_config(config)
    with _reporting("build it"), torch.device("meta"):
        model = _build(config, trust_remote_code).eval()
    decoder = find_decoder(model)
    _skip_recurrent_mixers(decoder)
    layers: list[AttentionLayer] = []

    def note(call: AttentionCall, layer: PagedLayer, batch: PaddedBatch) -> Tensor:
        layers.append(call.layer)
        return call.queries.transpose(1, 2).contiguous()

    with _reporting("run it without weights"):
        route_attention(model, note)
        with torch.no_grad(), Weightless():
            ones = torch.ones(1, _TOKENS, dtype=torch.long)
            decoder(input_ids=ones, attention_mask=ones, use_cache=True)
    text_config = config.get_text_config(decoder=True)
    dtype = config.dtype or text_config.dtype
    context = getattr(text_config, "max_position_embeddings", None)
    return ModelAttention(tuple(layers), context, dtype and str(dtype).removeprefix("torch."))


def _build(config: Any, trust_remote_code: bool) -> Any:
    """Build the language model alone if transformers can, since other parts may need more packages."""
    # A configuration may name implementations on the Hub, which would be downloaded and run.
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    config = copy.deepcopy(config)
    text_config = config.get_text_config(decoder=True)
    choices = [
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING, text_config),
        (transformers.AutoModel, transformers.MODEL_MAPPING, text_config),
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING, config),
        (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, config),
        (transformers.AutoModel, transformers.MODEL_MAPPING, config),
    ]
    for auto, known, each in choices:
        if type(each) in known or auto.__name__ in getattr(each, "auto_map", ()):
            return auto.from_config(each, trust_remote_code=trust_remote_code, **options)
    raise ArgumentError(f"model_type: transformers has no language model for {config.model_type!r}")


def _skip_recurrent_mixers(decoder: Any) -> None:
    """Make Mamba, delta-rule and convolution mixers return their input. They call GPU kernels, or take minutes."""
    for module in decoder.modules():
        if type(module).__name__.endswith(_RECURRENT_MIXERS):
            module.forward = lambda hidden_states, *args, **kwargs: hidden_states


@contextlib.contextmanager
def _reporting(action: str) -> Iterator[None]:
    """Silence the model's advice, and turn whatever its code raises into an `ArgumentError`."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Error:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise ArgumentError(
            f"transformers {transformers.__version__} could not {action}: {type(error).__name__}: {reason}"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
