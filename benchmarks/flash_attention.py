"""Call FlashAttention-3, from vLLM's wheel, in its most favourable setting.

It gets the live sequences alone and their true longest lengths, a cache in its own layout, and a schedule and a slot
mapping that are made beforehand and not timed. Its cache write is one scatter kernel, as in vLLM. It has no ALiBi.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func, get_scheduler_metadata

from nojit_kernels.attention.params import RAGGED_NAMES
from workloads import Case, Server, Workload

# 0 lets it choose; vLLM passes 32 under CUDA graphs. The faster one counts.
SPLIT_SETTINGS = (0, 32)


@triton.jit
def _scatter(keys, values, key_cache, value_cache, slots, width: tl.constexpr, block: tl.constexpr):
    token, column = tl.program_id(0), tl.arange(0, block)
    slot, inside = tl.load(slots + token), column < width
    key, value = tl.load(keys + token * width + column, inside), tl.load(values + token * width + column, inside)
    tl.store(key_cache + slot * width + column, key, inside)
    tl.store(value_cache + slot * width + column, value, inside)


@triton.jit
def _merge(out, lse, other, other_lse, tokens, heads: tl.constexpr, dims: tl.constexpr):
    token, head = tl.program_id(0), tl.program_id(1) * 4 + tl.arange(0, 4)[:, None]
    own, more = tl.load(lse + head * tokens + token), tl.load(other_lse + head * tokens + token)
    cell = (token * heads + head) * dims + tl.arange(0, dims)[None, :]
    weight = tl.where(tl.abs(more) == float("inf"), 0, tl.sigmoid(more - own))  # a token with no prefix
    tl.store(out + cell, tl.load(out + cell) * (1 - weight) + tl.where(weight > 0, tl.load(other + cell), 0) * weight)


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

    def attention(self, workload: Workload, batch: dict[str, Any], splits: int, **changes: Any) -> Callable[[], Any]:
        """Return the attention call alone. `changes` replace its options."""
        params, (q_lens, kv_lens) = self._params, workload
        batch = {RAGGED_NAMES.get(name, name): array for name, array in batch.items()}
        device = batch["kv_lens"].device
        lengths = torch.tensor(kv_lens, dtype=torch.int32, device=device)
        starts = torch.tensor([0, *q_lens], device=device).cumsum(0, dtype=torch.int32)
        # Over an fp8 cache it takes fp8 queries, and their conversion is not timed either.
        queries = batch["queries"][: sum(q_lens)].to(self._keys.dtype)
        window = (params.sliding_window - 1, 0) if params.sliding_window else (-1, -1)
        schedule = get_scheduler_metadata(
            len(q_lens), max(q_lens), max(kv_lens), params.q_heads, params.kv_heads, params.head_dim, lengths,
            queries.dtype, cu_seqlens_q=starts, page_size=params.page_size, causal=changes.get("causal", True),
            window_size=window, has_softcap=bool(params.logits_soft_cap), num_splits=splits,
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
            "block_table": batch["block_tables"][: len(q_lens)],
            "scheduler_metadata": schedule,
            "num_splits": splits,
            "fa_version": 3,
            "s_aux": batch["attention_sink"].to(torch.bfloat16) if "attention_sink" in batch else None,
        } | changes
        return lambda: flash_attn_varlen_func(queries, self._keys, self._values, **options)

    def cascade(self, case: Case, batch: dict[str, Any], splits: int) -> Callable[[], Any]:
        """Return one call over the groups' prefixes, one over the other keys, and a merge.

        A group is a stretch of neighbours with the same prefix, so the queries need no reordering.
        """
        (q_lens, kv_lens), page_size, tables = case.workload, self._params.page_size, batch["block_tables"]
        groups = [list(seqs) for _, seqs in itertools.groupby(range(len(q_lens)), case.prefixes.__getitem__)]
        pages = [
            min(sum(tokens for _, tokens in case.prefixes[seqs[0]]), *(kv_lens[at] - q_lens[at] for at in seqs))
            // page_size
            * (len(seqs) > 1)
            for seqs in groups
        ]
        if not any(pages):
            return self.attention(case.workload, batch, splits)
        shared = Workload([sum(q_lens[at] for at in seqs) for seqs in groups], [count * page_size for count in pages])
        skipped = [count for seqs, count in zip(groups, pages, strict=True) for _ in seqs]
        own = Workload(q_lens, [kv_len - count * page_size for kv_len, count in zip(kv_lens, skipped, strict=True)])
        own_tables = torch.stack([row.roll(-count) for row, count in zip(tables, skipped, strict=False)])
        first_tables = tables[[seqs[0] for seqs in groups]]
        prefixes = self.attention(
            shared, batch, splits, causal=False, block_table=first_tables, return_softmax_lse=True
        )
        others = self.attention(own, batch, splits, block_table=own_tables, return_softmax_lse=True)

        def run() -> Any:
            prefix, (out, lse) = prefixes(), others()
            _merge[(len(out), out.shape[1] // 4)](out, lse, *prefix, *out.shape)
            return out

        return run

    def with_write(
        self, attend: Callable[[], Any], workload: Workload, batch: dict[str, Any], stand_in: bool = False
    ) -> Callable[[], Any]:
        """Return a call that does all that our op does with `batch`."""
        if "keys" not in batch:
            return attend
        write = self.writer(workload, batch, stand_in)
        return lambda: (write(), attend())[1]
