"""Call FlashAttention-3, from vLLM's wheel, in its most favourable setting.

It gets the live sequences alone and their true longest lengths, a cache in its own layout, and a schedule and a slot
mapping that are made beforehand and not timed. Its cache write is one scatter kernel, as in vLLM. It has no ALiBi.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func, get_scheduler_metadata

from nojit_kernels.attention.testing.workloads import RAGGED_NAMES
from workloads import Server, Workload

# 0 lets it choose; vLLM passes 32 under CUDA graphs. The faster one counts.
SPLIT_SETTINGS = (0, 32)


@triton.jit
def _scatter(keys, values, key_cache, value_cache, slots, width: tl.constexpr, block: tl.constexpr):
    token, column = tl.program_id(0), tl.arange(0, block)
    slot, inside = tl.load(slots + token), column < width
    key, value = tl.load(keys + token * width + column, inside), tl.load(values + token * width + column, inside)
    tl.store(key_cache + slot * width + column, key, inside)
    tl.store(value_cache + slot * width + column, value, inside)


class FlashAttention:
    def __init__(self, server: Server) -> None:
        self._params, (self._keys, self._values) = server.spec.params, server.keys_and_values()

    def writer(self, workload: Workload, batch: dict[str, Any], stand_in: bool = False) -> Callable[[], Any]:
        """Return the cache write. Our Triton scatter costs more host time than vLLM's, so `stand_in` uses torch's."""
        params, tokens, starts = self._params, sum(workload.q_lens), batch["query_start_loc"]
        seq = torch.repeat_interleave(starts[: len(workload.q_lens) + 1].diff(), output_size=tokens)
        position = batch["kv_lens"][seq] - starts[seq + 1] + torch.arange(tokens, device=starts.device)
        pages = batch["block_tables"][seq, position // params.page_size]
        slots = pages.long() * params.page_size + position % params.page_size
        new = [batch[name][:tokens].to(self._keys.dtype) for name in ("keys", "values")]
        if stand_in:
            cache, rows = self._keys.flatten(0, 1).view(torch.int32), new[0].view(torch.int32)
            return lambda: cache.index_copy_(0, slots, rows)
        width = params.kv_heads * params.head_dim
        return lambda: _scatter[(tokens,)](*new, self._keys, self._values, slots, width, triton.next_power_of_2(width))

    def attention(self, workload: Workload, batch: dict[str, Any], splits: int) -> Callable[[], Any]:
        params, (q_lens, kv_lens) = self._params, workload
        batch = {RAGGED_NAMES.get(name, name): array for name, array in batch.items()}
        live, lengths = len(q_lens), batch["kv_lens"][: len(q_lens)]
        starts = torch.tensor([0, *q_lens], device=lengths.device).cumsum(0, dtype=torch.int32)
        # Over an fp8 cache it takes fp8 queries, and their conversion is not timed either.
        queries = batch["queries"][: sum(q_lens)].to(self._keys.dtype)
        window = (params.sliding_window - 1, 0) if params.sliding_window else (-1, -1)
        schedule = get_scheduler_metadata(
            live, max(q_lens), max(kv_lens), params.q_heads, params.kv_heads, params.head_dim, lengths, queries.dtype,
            cu_seqlens_q=starts, page_size=params.page_size, causal=True, window_size=window,
            has_softcap=bool(params.logits_soft_cap), num_splits=splits,
        )  # fmt: skip
        options = {
            "max_seqlen_q": max(q_lens),
            "cu_seqlens_q": starts,
            "max_seqlen_k": max(kv_lens),
            "seqused_k": lengths,
            "softmax_scale": params.softmax_scale,
            "causal": True,
            "window_size": window,
            "softcap": params.logits_soft_cap or 0.0,
            "block_table": batch["block_tables"][:live],
            "scheduler_metadata": schedule,
            "num_splits": splits,
            "fa_version": 3,
            "s_aux": batch["attention_sink"].to(torch.bfloat16) if "attention_sink" in batch else None,
        }
        return lambda: flash_attn_varlen_func(queries, self._keys, self._values, **options)

    def bind(self, workload: Workload, batch: dict[str, Any], splits: int, stand_in: bool = False) -> Callable[[], Any]:
        """Return a call that does all that our op does with `batch`."""
        attend = self.attention(workload, batch, splits)
        if "keys" not in batch:
            return attend
        write = self.writer(workload, batch, stand_in)
        return lambda: (write(), attend())[1]
