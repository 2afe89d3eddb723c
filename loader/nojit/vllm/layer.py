"""One attention layer: write its keys and values with vLLM's own op, and attend over views of vLLM's cache."""

from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as vllm_ops
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from nojit.attention_layers import AttentionLayer
from nojit.errors import ArgumentError
from nojit.op import LoadedOp
from nojit.vllm.batch import Batch

# By vLLM's names. It stores these caches as bytes.
FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class NojitImpl(AttentionImpl):
    # The builder sets it, once vLLM has chosen the page size.
    op: LoadedOp

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        unserved = [name for name, value in (others | {"alibi_slopes": alibi_slopes}).items() if value is not None]
        if attn_type != AttentionType.DECODER:
            unserved.append(f"{attn_type} attention")
        if unserved:
            raise ArgumentError(f"nojit cannot serve a layer with {', '.join(unserved)}; choose another back end")
        # vLLM reads these attributes of any back end.
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self.fp8_dtype = FP8_DTYPES.get(kv_cache_dtype)
        soft_cap = float(logits_soft_cap) if logits_soft_cap else None
        self.attention = AttentionLayer(
            num_heads, self.num_kv_heads, head_size, self.scale, sliding_window, soft_cap, sinks is not None
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Write the slots of `slot_mapping`. vLLM does not call this for a layer that shares another's cache."""
        vllm_ops.reshape_and_cache_flash(
            key, value, *_pages(kv_cache), slot_mapping, self.kv_cache_dtype, layer._k_scale, layer._v_scale
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,  # [tokens, q_heads, head_dim], with vLLM's padding
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,  # as `query`
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Attend into `output`. The rows that no sequence has become zero."""
        if output_scale is not None or output_block_scale is not None:
            raise ArgumentError("nojit does not quantize its output; turn off vLLM's fuse_attn_quant")
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        scales = {}
        if self.fp8_dtype:
            kv_cache = kv_cache.view(self.fp8_dtype)
            scales = {"k_scale": layer._k_scale_float, "v_scale": layer._v_scale_float}
        # Sinks are weights, which may be reloaded in place, so no converted copy is kept.
        sinks = () if self.sinks is None else (self.sinks.detach().float(),)
        step, arrays = attn_metadata.step(self.op, query.shape[0]), (query, *_pages(kv_cache), *sinks)
        if output.device.type == "cpu":  # XLA allocates its own results
            return output.copy_(step(*arrays, **scales))
        step(*arrays, **scales, out=output)
        return output


def _pages(kv_cache: Tensor) -> tuple[Tensor, ...]:
    """View [pages, kv_heads, page_size, 2 * head_dim] as keys and values, [pages, page_size, kv_heads, head_dim]."""
    return kv_cache.transpose(1, 2).chunk(2, dim=-1)
