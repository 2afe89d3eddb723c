"""Read what a layer asks of transformers' attention interface."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nojit.attention_layers import AttentionLayer
from nojit.errors import ArgumentError
from nojit.transformers.masks import MaskPlaceholder, MaskRecipe

# Arguments that layers pass along, and that change nothing in attention.
_IGNORED = {"position_ids", "cache_position", "use_cache", "output_attentions", "output_hidden_states", "return_dict"}
_UNSUPPORTED = {"position_bias": "a position bias", "indices": "sparse attention", "block_indices": "sparse attention"}


class AttentionCall(NamedTuple):
    layer: AttentionLayer
    queries: Tensor  # [batch, q_heads, new tokens, head_dim]
    keys: Tensor  # [batch, kv_heads, new tokens, head_dim], as are the values
    values: Tensor
    sinks: Tensor | None  # [q_heads]
    mask: MaskRecipe


def read_call(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Any,
    options: dict[str, Any],
    from_caller: Collection[str],
) -> AttentionCall:
    """Return the call that `module` makes, or raise if the op would compute something else.

    `from_caller` names the options that the model was called with, which it forwards without knowing them.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if queries.requires_grad or keys.requires_grad or values.requires_grad or options.pop("dropout", 0):
        raise ArgumentError("nojit's attention is for inference; call model.eval(), and run under torch.no_grad()")
    scale, soft_cap, sinks, window = (options.pop(n, None) for n in ("scaling", "softcap", "s_aux", "sliding_window"))
    is_causal = options.pop("is_causal", getattr(module, "is_causal", True))
    for name in options:
        if name in _UNSUPPORTED or not (name in _IGNORED or name in from_caller):
            raise _refusal(module, f"{_UNSUPPORTED.get(name, 'an unknown option')} (`{name}`)")
    if not is_causal:
        raise _refusal(module, "attention that is not causal")
    if not isinstance(mask, MaskPlaceholder):
        raise _refusal(module, "cross-attention, or a mask that transformers did not build")
    rows, q_heads, count, head_dim = queries.shape
    if (rows, count, keys.shape[2]) != (mask.recipe.rows, mask.shape[2], mask.recipe.new):
        raise _refusal(module, "queries or keys that are not one for each new token")
    if values.shape[:3] != keys.shape[:3] or values.shape[3] > head_dim:
        raise _refusal(module, f"values of shape {list(values.shape)} for keys of shape {list(keys.shape)}")
    # Layers that share keys and values may skip all but the last queries.
    if count < mask.recipe.new:
        queries = torch.nn.functional.pad(queries, (0, 0, mask.recipe.new - count, 0))
    if values.shape[3] < head_dim:
        values = torch.nn.functional.pad(values, (0, head_dim - values.shape[3]))
    scale = head_dim**-0.5 if scale is None else float(scale)
    soft_cap = None if soft_cap is None else float(soft_cap)
    window = mask.recipe.window(window)
    layer = AttentionLayer(q_heads, keys.shape[1], head_dim, scale, window, soft_cap, sinks is not None)
    return AttentionCall(layer, queries, keys, values, None if sinks is None else sinks.detach().float(), mask.recipe)


def _refusal(module: Any, feature: str) -> ArgumentError:
    return ArgumentError(f"{type(module).__name__} has {feature}, which nojit does not serve")
