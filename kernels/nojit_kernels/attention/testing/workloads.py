"""Batches for timing the three attention ops: on a device, and shaped as a server passes them."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from nojit_aot import Arguments, Signature, input_sets
from nojit_kernels.attention.params import RAGGED_NAMES, AttentionParams
from nojit_kernels.attention.testing.prefixes import Prefixes, number_pages
from nojit_kernels.attention.triton.tiling import bucket_tokens

# A server pads small batches to a size for which it has captured a graph.
GRAPH_TOKEN_STEP, LARGEST_GRAPH = 8, 512
CACHE_BYTES = 2 << 30


class Workload(NamedTuple):
    q_lens: list[int]
    kv_lens: list[int]

    def keys_read(self, window: int | None) -> int:
        return sum(min(kv, q + (window or kv) - 1) for q, kv in zip(self.q_lens, self.kv_lens, strict=True))

    def scores(self, window: int | None) -> int:
        """Count the query-key pairs that the causal mask and `window` leave."""
        pairs = zip(self.q_lens, self.kv_lens, strict=True)
        return sum(min(seen, window or seen) for q, kv in pairs for seen in range(kv - q + 1, kv + 1))


def decodes(count: int, kv_len: int) -> Workload:
    return Workload([1] * count, [kv_len] * count)


class PagedCache:
    """One op's cache, full of random values, and batches whose pages are scattered over it."""

    def __init__(self, params: AttentionParams, signature: Signature, device: str = "cuda") -> None:
        self._params, self._device = params, device
        self._inputs: dict[str, Any] = {array.name: array for array in signature.inputs}
        caches = [array for array in self._inputs.values() if array.shape[0] == "num_pages"]
        self._page_bytes = sum(math.prod(each.shape[1:]) * getattr(torch, each.dtype).itemsize for each in caches)
        self._pages = max(CACHE_BYTES // self._page_bytes, 1)
        self.arrays = {array.name: self._normal(array, self._pages) for array in caches}
        if "kv_cache" in self.arrays:
            self.arrays["kv_cache"][..., params.head_dim :] = 0

    def argument_sets(self, workload: Workload, bucket: Mapping[str, int], prefixes: Prefixes = ()) -> list[Arguments]:
        """Return enough copies of `workload`, on separate pages, to defeat the L2 cache. Tables fill `bucket`."""
        (q_lens, kv_lens), page_size = workload, self._params.page_size
        live, tokens, most_tokens = len(q_lens), sum(q_lens), bucket_tokens(bucket)
        if tokens < min(LARGEST_GRAPH, most_tokens):
            tokens = min(tokens + -tokens % GRAPH_TOKEN_STEP, most_tokens)
        seqs = bucket["seqs"] if "tokens" in bucket else tokens
        lengths = self._padded(kv_lens, seqs)
        in_use = torch.arange(bucket["pages_per_seq"], device=self._device) * page_size < lengths[:, None]
        numbers = torch.from_numpy(np.concatenate(number_pages(kv_lens, prefixes, page_size))).to(self._device)
        pages = int(numbers.max()) + 1
        read_bytes = min(workload.keys_read(self._params.sliding_window) / page_size, pages) * self._page_bytes
        leading = next((seq for seq, q_len in enumerate(q_lens) if q_len > 1), live)
        shared = self.arrays | {
            "kv_lens": lengths,
            "query_start_loc": self._padded([0, *itertools.accumulate(q_lens)], seqs + 1),
            "distribution": self._padded([leading, leading, live], 3),
            "num_seqs": self._padded([live], 1),
            "attention_sink": torch.randn(self._params.q_heads, device=self._device),
            # Any slopes cost the same, and zeros allow comparing with a kernel that has no ALiBi.
            "alibi_slopes": torch.zeros(self._params.q_heads, device=self._device),
        }
        tables = (
            torch.zeros_like(in_use, dtype=torch.int32).masked_scatter_(in_use, own[numbers])
            for own in self._page_ids(input_sets(read_bytes), pages)
        )
        return [self._complete(shared | {"block_tables": table}, tokens) for table in tables]

    def _complete(self, given: Arguments, tokens: int) -> Arguments:
        """Convert `given` to the op's names and dtypes, and add fresh queries, keys and values."""
        return {
            name: given[known].view(getattr(torch, array.dtype))
            if (known := RAGGED_NAMES.get(name, name)) in given
            else self._normal(array, tokens)
            for name, array in self._inputs.items()
        }

    def _page_ids(self, count: int, pages: int) -> torch.Tensor:
        """Return [up to count, pages] ids. A batch that is larger than the cache uses some pages twice."""
        count = max(min(count, self._pages // pages), 1)
        ids = torch.randperm(max(self._pages, pages), dtype=torch.int32, device=self._device) % self._pages
        return ids[: count * pages].view(count, pages)

    def _normal(self, array: Any, rows: int) -> torch.Tensor:
        values = torch.randn((rows, *array.shape[1:]), dtype=torch.bfloat16, device=self._device)
        return values.to(getattr(torch, array.dtype))

    def _padded(self, entries: list[int], length: int) -> torch.Tensor:
        return torch.tensor(entries + [0] * (length - len(entries)), dtype=torch.int32, device=self._device)
