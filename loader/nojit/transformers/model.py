"""Attach a bundle to a model."""

import functools
from collections.abc import Collection

import torch
from torch import Tensor
from transformers import PreTrainedModel

from nojit.attention_layers import AttentionOps
from nojit.bundle import Bundle
from nojit.errors import ArgumentError
from nojit.runtime import platform_of
from nojit.transformers.batch import PaddedBatch
from nojit.transformers.cache import PagedLayer
from nojit.transformers.calls import AttentionCall
from nojit.transformers.decoder import check_config
from nojit.transformers.forward import route_attention


def attach(model: PreTrainedModel, bundle: Bundle, ops: Collection[str] | None = None) -> None:
    """Run `model`'s attention with the ops of `bundle`, over a paged cache. `model.set_attn_implementation` undoes it.

    Each layer uses the op that was built for its heads, scale, window, soft cap and sinks. If several match, `ops`
    names those to choose from. Layers with no attention, and image encoders, run as before.
    """
    check_config(model.config)
    device = "cuda" if platform_of(bundle.target) == "cuda" else "cpu"
    if model.device.type != device:
        raise ArgumentError(
            f"a bundle that was loaded for {bundle.target} expects a model on {device}, found one on {model.device}; "
            "move the model, or pass target= to nojit.load"
        )
    choices = AttentionOps({name: bundle[name] for name in (bundle if ops is None else ops)}, "attach(ops=[...])")
    route_attention(model, functools.partial(_attend, choices))


def _attend(ops: AttentionOps, call: AttentionCall, layer: PagedLayer, batch: PaddedBatch) -> Tensor:
    # Under autocast, a norm or a rotation may leave float32, which torch's own attention would also cast.
    device = call.queries.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    queries, keys, values = (batch.pack(each).to(dtype=dtype) for each in (call.queries, call.keys, call.values))
    op = ops.find(call.layer, str(queries.dtype).removeprefix("torch."))
    return batch.unpack(layer.attend(op, batch, queries, keys, values, call.sinks))
