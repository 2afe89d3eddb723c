"""Paged layers for a transformers cache."""

from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

from nojit.errors import ArgumentError
from nojit.op import LoadedOp
from nojit.transformers.batch import PaddedBatch, Sequences

# On CUDA a full cache grows by a quarter, and by this many pages.
_SPARE_PAGES = 256
_FOREIGN_READER = "this cache holds nojit's pages, which only an attached model can read, once per layer and pass"


class PagedLayer(CacheLayerMixin):
    """One layer's pages. The op writes the new keys and values, so `update` only returns them."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, sequences: Sequences) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sequences = sequences
        # Includes padding, as transformers counts it.
        self.length = 0
        # True from the start of an attached model's forward pass until this layer has attended.
        self.is_pending = False
        # A tensor on CUDA. Elsewhere a JAX array, which each call donates and gets back.
        self.pages: Any = None

    def attend(
        self, op: LoadedOp, batch: PaddedBatch, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Cache `keys` and `values` and attend with `queries`, each [tokens, heads, head_dim]."""
        if not self.is_pending:
            raise ArgumentError(_FOREIGN_READER)
        self.is_pending = self.sequences.awaits_attention = False
        if self.length != batch.past:
            raise ArgumentError(
                f"expected {batch.past} cached tokens in every layer, found {self.length} in one: an exception "
                "interrupted an earlier forward pass; use a new cache"
            )
        pages, calls = batch.calls(op, queries.device)
        if self.pages is None or len(self.pages) < pages:
            self.pages = _grow_cache(self.pages, op, pages, queries.device)
        outs = []
        for rows, indices in calls:
            new = (queries, keys, values) if len(calls) == 1 else (queries[rows], keys[rows], values[rows])
            out, self.pages, *_ = op(*new, self.pages, *indices, sinks)
            outs.append(out)
        self.length = batch.length
        return outs[0] if len(outs) == 1 else torch.cat(outs)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        # An exception leaves layers pending. Other attention then shows itself by two updates with no `attend` between.
        if not self.is_pending or self.sequences.awaits_attention:
            raise ArgumentError(_FOREIGN_READER)
        self.sequences.awaits_attention = True
        return key_states, value_states

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Do nothing: `attend` allocates the pages, since the op gives their shape."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens: int) -> None:
        """Keep the first `tokens` tokens, or if it is negative remove that many, as transformers does."""
        self.length = min(self.length, tokens) if tokens > 0 else max(self.length + tokens, 0)

    def reset(self) -> None:
        self.length = 0

    def reorder_cache(self, beam_idx: Any) -> NoReturn:
        raise ArgumentError(
            "a paged cache cannot reorder or repeat its sequences, as beam search does; use num_beams=1"
        )

    batch_repeat_interleave = batch_select_indices = reorder_cache


def paged_layers(cache: Any, count: int) -> list[PagedLayer]:
    """Return the `count` layers of `cache`. An empty default cache is made paged in place, as `generate` needs."""
    if type(cache) is not DynamicCache or cache.offloading:
        found = "an offloaded one" if type(cache) is DynamicCache else f"a {type(cache).__name__}"
        raise ArgumentError(f"past_key_values: expected the default cache, found {found}; unset cache_implementation")
    if not (cache.layers and isinstance(cache.layers[0], PagedLayer)):
        if cache.get_seq_length():
            raise ArgumentError("past_key_values: expected an empty cache, found one that other attention has filled")
        sequences = Sequences()
        cache.layers, cache.layer_class_to_replicate = [PagedLayer(sequences) for _ in range(count)], None
    return cast(list[PagedLayer], cache.layers)


def _grow_cache(old: Any, op: LoadedOp, pages: int, device: torch.device) -> Any:
    array = next(array for array in op.signature.arrays if array.name == "kv_cache")
    page_shape: Any = array.shape[1:]
    if device.type == "cuda":
        count = pages + pages // 4 + _SPARE_PAGES
        return _copy_into(old, torch.empty(count, *page_shape, dtype=getattr(torch, array.dtype), device=device))
    import jax

    count = min((int(size) for size in np.ravel(op.params["num_pages"]) if size >= pages), default=pages)
    op.require(num_pages=count)
    new = _copy_into(old, np.zeros((count, *page_shape), array.dtype))
    # XLA must own the memory, or the first call would copy it again.
    return jax.device_put(new, cast(Any, op).shardings["kv_cache"], may_alias=False)


def _copy_into(old: Any, new: Any) -> Any:
    if old is not None:
        new[: len(old)] = old
    return new
