"""Paged layers for a transformers cache."""

import math
import weakref
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, cache_utils
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from nojit.errors import ArgumentError
from nojit.op import LoadedOp
from nojit.transformers.batch import PaddedBatch, Sequences

# On CUDA a full cache grows by a quarter, and by this many pages.
_SPARE_PAGES = 256
_FOREIGN_READER = "this cache holds nojit's pages, which only an attached model can read, once per layer and pass"
_INTERRUPTED = "an exception interrupted an earlier forward pass; use a new cache"


class _Update(NamedTuple):
    layer: "PagedLayer"
    keys: Tensor
    values: Tensor


class CacheState:
    """What the paged layers of a cache share. It pairs each layer's `update` with the attention that follows it."""

    def __init__(self, is_hybrid: bool = False) -> None:
        self.sequences = Sequences()
        # A recurrent state has no length that would show that a pass stopped half-way.
        self._is_hybrid, self.is_half_written = is_hybrid, False
        self._is_in_pass = False
        self._pending: _Update | None = None
        # The layers that this pass has written, with their new keys and values, which later layers may share.
        self._written: dict[PagedLayer, tuple[weakref.ref[Tensor], weakref.ref[Tensor]]] = {}

    def begin_pass(self) -> None:
        if self.is_half_written:
            raise ArgumentError(f"the cache's recurrent states may be ahead of its pages: {_INTERRUPTED}")
        self._is_in_pass, self.is_half_written = True, self._is_hybrid
        self._pending, self._written = None, {}

    def end_pass(self, succeeded: bool) -> None:
        unread, self._is_in_pass, self._pending, self._written = self._pending, False, None, {}
        if succeeded and unread:
            raise ArgumentError(_FOREIGN_READER)
        self.is_half_written &= not succeeded

    def update(self, layer: "PagedLayer", keys: Tensor, values: Tensor) -> None:
        if not self._is_in_pass or self._pending or layer in self._written:
            raise ArgumentError(_FOREIGN_READER)
        self._pending = _Update(layer, keys, values)

    def layer_holding(self, keys: Tensor, values: Tensor) -> "PagedLayer":
        """Return the layer whose `update` returned these keys and values."""
        update, self._pending = self._pending, None
        if update and _has_same_heads(keys, update.keys) and _has_same_heads(values, update.values):
            self._written[update.layer] = weakref.ref(keys), weakref.ref(values)
            update.layer.is_shared = False
            return update.layer
        for layer, (its_keys, its_values) in self._written.items():
            if not update and its_keys() is keys and its_values() is values:
                layer.is_shared = True
                return layer
        raise ArgumentError(
            "a layer attends to keys or values other than those in the cache, as differential attention does, which "
            "nojit does not serve"
        )


class PagedLayer(CacheLayerMixin):
    """One layer's pages. The op writes the new keys and values, so `update` only returns them."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, state: CacheState, stock_window: int | None = None) -> None:
        """`stock_window` is that of the layer that this one replaces, which would have dropped older tokens."""
        CacheLayerMixin.__init__(self)
        self.state, self._stock_window = state, stock_window
        # Includes padding, as transformers counts it.
        self.length = 0
        # True while a later layer attends to this one's keys and values. Its op writes them again, to the same slots.
        self.is_shared = False
        # A tensor on CUDA. Elsewhere a JAX array, which each call donates and gets back.
        self.pages: Any = None
        self._op_name: str | None = None

    def attend(
        self, op: LoadedOp, batch: PaddedBatch, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Cache `keys` and `values` and attend with `queries`, each [tokens, heads, head_dim]."""
        if self.length != batch.past and not self.is_shared:
            raise ArgumentError(
                f"expected {batch.past} cached tokens in every layer, found {self.length} in one: {_INTERRUPTED}"
            )
        if self._stock_window and self._stock_window < min(batch.past + 1, op.params["sliding_window"] or math.inf):
            raise ArgumentError(
                f"sliding_window: the model's cache keeps {self._stock_window} tokens but its mask shows more, so "
                "longer sequences have no one right result; unset the key in the model's configuration"
            )
        if self._op_name != op.name:
            if self.length:
                raise ArgumentError(f"{op.name} cannot read the pages that {self._op_name} wrote")
            self._op_name, self.pages = op.name, None
        pages, calls = batch.calls(op, queries.device)
        if self.pages is None or len(self.pages) < pages:
            self.pages = _grow_cache(self.pages, op, pages, queries.device)
        outs = []
        for rows, layer in calls:
            new = (queries, keys, values) if len(calls) == 1 else (queries[rows], keys[rows], values[rows])
            out, self.pages, *_ = layer(*new, self.pages, sinks)
            outs.append(out)
        self.length = batch.length
        return outs[0] if len(outs) == 1 else torch.cat(outs)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.state.update(self, key_states, value_states)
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
        self.length, self.state.is_half_written = 0, False

    def reorder_cache(self, beam_idx: Any) -> NoReturn:
        raise ArgumentError(
            "a paged cache cannot reorder or repeat its sequences, as beam search does; use num_beams=1"
        )

    batch_repeat_interleave = batch_select_indices = reorder_cache


class PagedHybridLayer(PagedLayer, LinearAttentionLayer):
    """The cache of a layer that has both attention and a recurrent state."""

    is_compileable = False
    is_croppable = LinearAttentionLayer.is_croppable
    lazy_initialization = LinearAttentionLayer.lazy_initialization  # type: ignore[assignment]

    def __init__(self, state: CacheState, stock_window: int | None, number_of_states: int) -> None:
        PagedLayer.__init__(self, state, stock_window)
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)

    def crop(self, tokens: int) -> None:
        LinearAttentionLayer.crop(self, tokens)
        PagedLayer.crop(self, tokens)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        PagedLayer.reset(self)


def make_paged(cache: Any, config: Any) -> CacheState:
    """Return the state of `cache`. An empty default cache gets paged layers in place, as `generate` needs."""
    if type(cache) is not DynamicCache or cache.offloading:
        found = "an offloaded one" if type(cache) is DynamicCache else f"a {type(cache).__name__}"
        raise ArgumentError(f"past_key_values: expected the default cache, found {found}; unset cache_implementation")
    for layer in cache.layers:
        if isinstance(layer, PagedLayer):
            return layer.state
    if any(layer.get_seq_length() for layer in cache.layers if isinstance(layer, CacheLayerMixin)):
        raise ArgumentError("past_key_values: expected an empty cache, found one that other attention has filled")
    stock = cache.layers if cache.layer_class_to_replicate is None else DynamicCache(config=config).layers
    if not any(isinstance(layer, CacheLayerMixin) for layer in stock):
        raise ArgumentError("the model has no layer with attention")
    state = CacheState(is_hybrid=any(isinstance(layer, LinearAttentionLayer) for layer in stock))
    cache.layers, cache.layer_class_to_replicate = [_paged(layer, state) for layer in stock], None
    return state


def _paged(layer: Any, state: CacheState) -> Any:
    """Return the paged form of a cache layer, or the layer itself if it holds no keys."""
    window = getattr(layer, "sliding_window", None)
    if type(layer) in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
        return PagedLayer(state, window)
    if type(layer) in (
        cache_utils.LinearAttentionAndFullAttentionLayer,
        cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    ):
        hybrid = PagedHybridLayer(state, window, layer.number_of_states)
        hybrid.record_past = layer.record_past
        return hybrid
    if isinstance(layer, CacheLayerMixin):
        raise ArgumentError(
            f"the model has sparse or compressed attention ({type(layer).__name__}), which nojit does not serve"
        )
    return layer


def _has_same_heads(given: Tensor, cached: Tensor) -> bool:
    """Tell whether `given` is `cached`, or copies of its heads. Other changes might have needed the earlier tokens."""
    if given is cached:
        return True
    if given.ndim != cached.ndim or given.shape[2:] != cached.shape[2:] or given.shape[1] % cached.shape[1]:
        return False
    copies = given.shape[1] // cached.shape[1]
    return given.equal(cached.repeat(1, copies, 1, 1)) or given.equal(cached.repeat_interleave(copies, 1))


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
