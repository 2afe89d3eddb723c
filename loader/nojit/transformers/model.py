"""Register nojit with transformers' attention and mask interfaces, and hook the start of each forward pass."""

import inspect
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from nojit.bundle import Bundle
from nojit.errors import ArgumentError
from nojit.runtime import platform_of
from nojit.transformers.batch import PaddedBatch
from nojit.transformers.cache import PagedLayer, paged_layers
from nojit.transformers.ops import AttentionOps, LayerConfig

NAME = "nojit"
# transformers renamed the cache argument of `forward`, and still accepts the old name. The new one comes first.
_CACHE_KEYWORDS = ("cache", "past_key_values")


class _Mask(NamedTuple):
    """A placeholder for the causal mask. Some models give a layer's window only to the mask function."""

    window: int | None


class _ForwardPass(NamedTuple):
    ops: AttentionOps
    layers: list[PagedLayer]
    batch: PaddedBatch


def attach(model: PreTrainedModel, bundle: Bundle, ops: Collection[str] | None = None) -> None:
    """Run `model`'s attention with the ops of `bundle`, over a paged cache. `model.set_attn_implementation` undoes it.

    Each layer uses the op that was built for its heads, scale, window, soft cap and sinks. If several match, `ops`
    names those to choose from.
    """
    decoder = model.get_decoder()
    _check_model(model, decoder.config, bundle)
    choices = AttentionOps({name: bundle[name] for name in (bundle if ops is None else ops)})
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)
    decoder.set_attn_implementation(NAME)
    if not _is_attached(decoder):
        raise ArgumentError(f"{type(model).__name__} does not use the attention interface of transformers")
    if not hasattr(decoder, "_nojit_hook"):
        decoder._nojit_hook = _ForwardHook(list(inspect.signature(decoder.forward).parameters))
        decoder.register_forward_pre_hook(decoder._nojit_hook, with_kwargs=True)
    decoder._nojit_hook.ops = choices


class _ForwardHook:
    """Prepares the cache before each forward pass. It stays on a detached model, so it must be picklable."""

    def __init__(self, parameters: list[str]) -> None:
        self.parameters = parameters
        self.ops: AttentionOps | None = None

    def __call__(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _is_attached(decoder):
            return None
        if self.ops is None:
            raise ArgumentError("a pickled model does not keep its bundle; call `attach` again")
        arguments = dict(zip(self.parameters, args, strict=False), **kwargs)
        known = _CACHE_KEYWORDS if _CACHE_KEYWORDS[0] in self.parameters else _CACHE_KEYWORDS[1:]
        keyword = next((name for name in known if name in arguments), known[0])
        return (), _begin_pass(decoder.config, self.ops, arguments, keyword)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ForwardHook, (self.parameters,)

    def __deepcopy__(self, memo: Any) -> "_ForwardHook":
        copy = _ForwardHook(self.parameters)
        copy.ops = self.ops
        return copy


def _is_attached(decoder: Any) -> bool:
    return bool(decoder.config._attn_implementation == NAME)


def _check_model(model: PreTrainedModel, config: Any, bundle: Bundle) -> None:
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    kinds |= {key for key in ("is_encoder_decoder", "attention_chunk_size") if getattr(config, key, None)}
    if kinds:
        raise ArgumentError(f"expected a decoder with full or sliding attention, found {', '.join(sorted(kinds))}")
    device = "cuda" if platform_of(bundle.target) == "cuda" else "cpu"
    if model.device.type != device:
        raise ArgumentError(
            f"a bundle that was loaded for {bundle.target} expects a model on {device}, found one on {model.device}; "
            "move the model, or pass target= to nojit.load"
        )


def _begin_pass(config: Any, ops: AttentionOps, arguments: dict[str, Any], cache_keyword: str) -> dict[str, Any]:
    """Add `nojit_pass` to the arguments. The model forwards unknown keywords to each layer's attention."""
    inputs = arguments.get("input_ids") if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]
    if inputs is None:
        return arguments  # the model raises its own error
    if (cache := arguments.get(cache_keyword)) is None:
        cache = DynamicCache()
        if config.use_cache if arguments.get("use_cache") is None else arguments["use_cache"]:
            arguments[cache_keyword] = cache
    layers = paged_layers(cache, config.num_hidden_layers)
    rows, new = inputs.shape[:2]
    past = layers[0].length
    batch = layers[0].sequences.extend(_token_mask(arguments.get("attention_mask"), (rows, past + new)), past)
    for layer in layers:
        layer.is_pending = True
    return arguments | {"nojit_pass": _ForwardPass(ops, layers, batch)}


def _token_mask(mask: Any, shape: tuple[int, int]) -> Any:
    if mask is None:
        return np.ones(shape, bool)
    if not isinstance(mask, Tensor) or mask.shape != shape:
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ArgumentError(f"attention_mask: expected [batch, cached and new tokens] = {list(shape)}, found {found}")
    return mask.cpu().bool().numpy().copy()


def _mask(*, allow_is_causal_skip: bool = False, local_size: int | None = None, **_: Any) -> _Mask:
    # transformers passes False when it adds another mask to the causal one.
    if not allow_is_causal_skip:
        raise ArgumentError(
            "expected plain causal attention and the default cache; found packed sequences, a bidirectional or custom "
            "mask, or a static cache"
        )
    return _Mask(local_size)


def _attend(
    module: Any,
    query: Tensor,  # [batch, q_heads, new tokens, head_dim]
    key: Tensor,  # [batch, kv_heads, new tokens, head_dim], as is value
    value: Tensor,
    attention_mask: Any,
    *,
    nojit_pass: _ForwardPass | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if nojit_pass is None or not isinstance(attention_mask, _Mask):
        raise ArgumentError(
            f"{type(module).__name__} was called without a paged cache; call the whole model, after `attach`"
        )
    if query.requires_grad or key.requires_grad or value.requires_grad or others.get("dropout"):
        raise ArgumentError("nojit's attention is for inference; call model.eval(), and run under torch.no_grad()")
    is_causal = getattr(module, "is_causal", True) and others.get("is_causal") is not False
    if not is_causal or others.get("position_bias") is not None:
        raise ArgumentError(f"expected causal attention with no bias, which {type(module).__name__} does not have")
    ops, layers, batch = nojit_pass
    _, q_heads, _, head_dim = query.shape
    scale = head_dim**-0.5 if scaling is None else scaling
    window, has_sinks = attention_mask.window, s_aux is not None
    op = ops.find(LayerConfig(query.dtype, q_heads, key.shape[1], head_dim, scale, window, softcap, has_sinks))
    sinks = None if s_aux is None else s_aux.detach().float()
    out = layers[module.layer_idx].attend(op, batch, batch.pack(query), batch.pack(key), batch.pack(value), sinks)
    return batch.unpack(out), None
