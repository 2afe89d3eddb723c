"""One attention layer: write its keys and values with vLLM's own op, and attend over views of vLLM's cache."""

from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as vllm_ops
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from nojit.attention_layers import AttentionLayer
from nojit.errors import ArgumentError
from nojit.op import LoadedOp
from nojit.step import Step
from nojit.vllm import coverage
from nojit.vllm.batch import Batch
from nojit.vllm.bundle import served_bundle, server_limits

# By vLLM's names. It stores these caches as bytes.
FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class NojitImpl(AttentionImpl):
    # `bind` sets these, once vLLM has chosen the page size.
    op: LoadedOp
    _writer: Any
    # The scales of an fp8 cache, if full CUDA graphs hold them as constants.
    _captured_scales: dict[str, float] | None = None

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
        self._config = get_current_vllm_config()

    def describe(self, layer: Any, page_size: int) -> coverage.ServedLayer:
        """Return what an op must have been built for, to serve this `Attention` module."""
        if layer.head_size_v != self.head_size:
            raise ArgumentError(f"nojit cannot serve {layer.layer_name}, whose keys and values differ in head size")
        dtype, kv_dtype = (
            str(each).removeprefix("torch.") for each in (layer.dtype, self.fp8_dtype or layer.kv_cache_torch_dtype)
        )
        return coverage.ServedLayer(
            self.attention, dtype, None if kv_dtype == dtype else kv_dtype, bool(envs.VLLM_BATCH_INVARIANT), page_size
        )

    def bind(self, op: LoadedOp, writer: Any, full_graphs: bool) -> None:
        """Serve with `op` from the cache that the module `writer` fills. vLLM captures its graphs after this."""
        self.op, self._writer = op, writer
        self._captured_scales = self._scales() if full_graphs else None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Refuse a reload after which the cache would be written with other scales than the graphs read it with."""
        if self._captured_scales and self._captured_scales != self._scales():
            raise ArgumentError(
                f"the new weights give {self._writer.layer_name} the cache scales {self._scales()}, and its CUDA "
                f"graphs hold {self._captured_scales}. Restart the server; with cudagraph_mode PIECEWISE, scales "
                "can be reloaded"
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
        if attn_metadata is None:
            if output.is_cuda:
                self._allocate_as_largest_batch(layer, query, output)
            return output.zero_()
        step = attn_metadata.step(self.op, query.shape[0])
        return self._attend(step, query, kv_cache, output, self._scales())

    def _scales(self) -> dict[str, float]:
        """Return the scales that the cache was written with. A layer that shares it may have others of its own."""
        if not self.fp8_dtype:
            return {}
        return {"k_scale": self._writer._k_scale_float, "v_scale": self._writer._v_scale_float}

    def _attend(self, step: Step, query: Tensor, kv_cache: Tensor, output: Tensor, scales: dict[str, float]) -> Tensor:
        if self.fp8_dtype:
            kv_cache = kv_cache.view(self.fp8_dtype)
        if query.stride(1) != self.head_size:  # as when each head's gate lies beside its query
            query = query.contiguous()
        # Sinks are weights, which may be reloaded in place, so no converted copy is kept.
        sinks = () if self.sinks is None else (self.sinks.detach().float(),)
        if not output.is_cuda:  # XLA allocates its own results
            return output.copy_(step(query, *_pages(kv_cache), *sinks, **scales))
        step(query, *_pages(kv_cache), *sinks, **scales, out=output)
        return output

    def _allocate_as_largest_batch(self, layer: Any, query: Tensor, output: Tensor) -> None:
        """Run the largest bucket with no live sequence, so that vLLM's memory profile counts a step and its scratch.

        There is no cache yet, and no page size. If no op fits, the builder will say so.
        """
        bundle, limits = served_bundle(), server_limits(self._config)
        for page_size in coverage.page_sizes(bundle):
            served = self.describe(layer, page_size)
            if op := coverage.find_op(bundle, served, limits):
                shapes = (limits.seqs,), (limits.seqs, served.sizes(limits)["pages_per_seq"]), (limits.seqs + 1,), (1,)
                step = op.schedule(*(query.new_zeros(shape, dtype=torch.int32) for shape in shapes), tokens=len(query))
                shape = 1, self.num_kv_heads, page_size, 2 * self.head_size
                self._attend(step, query, query.new_zeros(shape, dtype=layer.kv_cache_torch_dtype), output, {})


def _pages(kv_cache: Tensor) -> tuple[Tensor, ...]:
    """View [pages, kv_heads, page_size, 2 * head_dim] as keys and values, [pages, page_size, kv_heads, head_dim]."""
    return kv_cache.transpose(1, 2).chunk(2, dim=-1)
