"""The three layouts of a paged cache, behind one interface."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from nojit_aot import ITEMSIZES, Gpu
from nojit_kernels.attention.params import AttentionParams, PagedParams, RaggedParams


class CacheArguments(NamedTuple):
    """A cache as `attend` takes it."""

    keys: Any
    values: Any
    # Of pages, slots and heads: for keys and then for values. They count `CacheLayout.stride_unit` elements.
    strides: tuple[Any, ...]
    # Elements from `values` to the first value.
    value_offset: int = 0


@dataclass(frozen=True, kw_only=True)
class CacheLayout(abc.ABC):
    """Where the channel `dim` of a key or value is, from the start of its slot and head. See `key_offsets`."""

    stride_unit: int = 1
    # Whether a page holds each channel's tokens together, and not each token's channels.
    by_channel: bool = False
    # If so: the channels of a key that are still adjacent.
    key_pack: int = 1
    # Whether the op writes its new tokens into the cache.
    written: bool = False

    @abc.abstractmethod
    def cache(self, gpu: Gpu, params: AttentionParams, arguments: Mapping[str, Any]) -> CacheArguments:
        """Find the cache among the op's `arguments`."""

    def new_tokens(self, gpu: Gpu, arguments: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return the keys and the values to write."""
        return None, None


@dataclass(frozen=True, kw_only=True)
class Interleaved(CacheLayout):
    """[num_pages, page_size, slot_heads, K and V, lanes]"""

    slot_heads: int
    lanes: int
    quantize_on_write: bool
    written: bool = True

    @property
    def heads_per_write(self) -> int:
        return int(min(triton.next_power_of_2(self.slot_heads), 8))

    def cache(self, gpu: Gpu, params: AttentionParams, arguments: Mapping[str, Any]) -> CacheArguments:
        slot, pages = self.slot_heads * 2 * self.lanes, _as_stored(gpu, arguments["kv_cache"])
        return CacheArguments(pages, pages, _constants(params.page_size * slot, slot, 2 * self.lanes) * 2, self.lanes)

    def new_tokens(self, gpu: Gpu, arguments: Mapping[str, Any]) -> tuple[Any, Any]:
        return _as_stored(gpu, arguments["keys"]), _as_stored(gpu, arguments["values"])


@dataclass(frozen=True, kw_only=True)
class Strided(CacheLayout):
    """Keys and values apart, each [num_pages, page_size, kv_heads, head_dim] with any outer strides.

    Strides count 16 bytes, which tells the compiler that rows are aligned.
    """

    def cache(self, gpu: Gpu, params: AttentionParams, arguments: Mapping[str, Any]) -> CacheArguments:
        keys, values = (_as_stored(gpu, arguments[name]) for name in ("k_pages", "v_pages"))
        strides = tuple(pages.stride(axis) // self.stride_unit for pages in (keys, values) for axis in range(3))
        return CacheArguments(keys, values, strides)


@dataclass(frozen=True, kw_only=True)
class Classic(CacheLayout):
    """In a page, a head's keys are [head_dim / key_pack, page_size, key_pack] and its values [head_dim, page_size]."""

    by_channel: bool = True

    def cache(self, gpu: Gpu, params: AttentionParams, arguments: Mapping[str, Any]) -> CacheArguments:
        keys, values = (_as_stored(gpu, arguments[name]) for name in ("k_cache", "v_cache"))
        head = params.head_dim * params.page_size
        page = params.kv_heads * head
        return CacheArguments(keys, values, _constants(page, self.key_pack, head, page, 1, head))


def layout_of(params: AttentionParams) -> CacheLayout:
    """Return the layout of the op that takes these `params`."""
    if isinstance(params, RaggedParams):
        words, pack, lanes = params.slot_shape
        return Interleaved(slot_heads=words * pack // 2, lanes=lanes, quantize_on_write=params.quantize_on_write)
    if isinstance(params, PagedParams):
        return Classic(key_pack=params.key_pack)
    return Strided(stride_unit=16 // ITEMSIZES[params.cache_dtype])


def _constants(*values: int) -> tuple[Any, ...]:
    return tuple(map(tl.constexpr, values))


def _as_stored(gpu: Gpu, array: Any) -> Any:
    """Pass fp8 as bytes, since sm80 has no e4m3 type."""
    return gpu.view(array, "uint8") if array.element_size() == 1 else array


@triton.jit
def key_offsets(dim: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return the offset of each channel `dim` within a key."""
    if config.layout.by_channel:
        pack: tl.constexpr = config.layout.key_pack
        dim = dim // pack * (config.page_size * pack) + dim % pack
    return dim


@triton.jit
def value_offsets(dim: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return the offset of each channel `dim` within a value."""
    return dim * config.page_size if config.layout.by_channel else dim
