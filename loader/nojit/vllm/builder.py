"""Give a group of layers their ops at start-up, and their batch at each step."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from nojit.errors import ArgumentError
from nojit.vllm import coverage
from nojit.vllm.batch import Batch
from nojit.vllm.bundle import served_bundle, server_limits
from nojit.vllm.layer import NojitImpl


class NojitBuilder(AttentionMetadataBuilder):
    # Lengths are read on the device, so a graph serves any batch that fits its buffers.
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if type(self) is not NojitBuilder:
            # vLLM derives builders that rewrite the batch, which then need not stay within the server's limits.
            raise ArgumentError(f"nojit cannot serve {layer_names[0]}, which needs vLLM's {type(self).__name__}")
        limits = server_limits(vllm_config)
        _assign_ops(vllm_config, layer_names, kv_cache_spec.block_size, limits)
        # A slice of this gives any count of sequences with no copy to the device.
        self._counts = torch.arange(limits.seqs + 1, dtype=torch.int32, device=device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        """Return the batch. This launches nothing."""
        batch, seqs = common_attn_metadata, common_attn_metadata.num_reqs
        if batch.causal is not True:
            raise ArgumentError("nojit serves only causal attention in vLLM; choose another back end")
        return Batch(
            batch.seq_lens[:seqs],
            batch.block_table_tensor[:seqs],
            batch.query_start_loc[: seqs + 1],
            self._counts[seqs : seqs + 1],
        )

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """Do nothing: each of a drafter's passes schedules from the lengths that it finds."""


def _assign_ops(config: Any, names: list[str], page_size: int, limits: coverage.Limits) -> None:
    """Give each layer of `names` its op, on the device. A refusal lists all layers, so one build fixes it."""
    bundle, modules = served_bundle(), config.compilation_config.static_forward_context
    layers = {
        name: module.impl.describe(module, page_size)
        for name, module in modules.items()
        if isinstance(getattr(module, "impl", None), NojitImpl)
    }
    for name in names:
        if (op := coverage.find_op(bundle, layers[name], limits)) is None:
            raise coverage.refusal(bundle, layers, limits)
        op.preload()
        writer = modules[name]
        while writer.kv_sharing_target_layer_name:
            writer = modules[writer.kv_sharing_target_layer_name]
        modules[name].impl.bind(op, writer, config.compilation_config.cudagraph_mode.has_full_cudagraphs())
