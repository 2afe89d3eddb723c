"""Sort a step's sequences by their page tables, and measure how many keys each shares with its neighbour.

The order comes from a binary search, which takes equal pages for a sign of equal prefixes. That need not hold, so
neighbours are then compared in full: a poor order loses sharing, but never gives a wrong result.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nojit_kernels.attention.triton.batch import LengthArrays, Lengths, first_visible, read_lengths

_PAGE_BLOCK = tl.constexpr(1024)


class Tables(NamedTuple):
    start: tl.tensor  # [seqs, pages_per_seq]
    stride: tl.tensor


class Sharing(NamedTuple):
    """The limits of sharing."""

    # Shared keys begin and end at multiples of this.
    unit_keys: tl.tensor
    # The most tokens in a tile. A sequence shares only if it has at most half as many.
    tile_tokens: tl.tensor


@triton.jit
def shareable_keys(lengths: Lengths, sharing: Sharing, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the range of keys that a sequence may share, or 0 and 0. All its queries see them, so none is masked."""
    begin = tl.cdiv(first_visible(lengths.kv_len - 1, config), sharing.unit_keys) * sharing.unit_keys
    end = tl.maximum(lengths.kv_len - lengths.q_len, 0) // sharing.unit_keys * sharing.unit_keys
    shares = (lengths.q_len > 0) & (2 * lengths.q_len <= sharing.tile_tokens) & (begin < end)
    if config.batch_invariant:
        shares &= begin == 0  # or the keys before `begin` could lie in two segments
    return tl.where(shares, begin, 0), tl.where(shares, end, 0)


@triton.jit
def _shareable_pages(
    batch: LengthArrays, tables: Tables, seq: tl.tensor, sharing: Sharing, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the range of `shareable_keys`, a pointer to its first table entry, and the number of its entries."""
    begin, end = shareable_keys(read_lengths(batch, seq), sharing, config)
    first = begin // config.page_size
    return begin, end, tables.start + seq.to(tl.int64) * tables.stride + first, tl.cdiv(end, config.page_size) - first


@triton.jit
def sort_key(
    batch: LengthArrays, tables: Tables, seq: tl.tensor, sharing: Sharing, lanes: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """Return a number that sorts `seq` among the first `lanes` sequences by its pages, and then by `seq` itself."""
    other = tl.arange(0, lanes)
    own_begin, _, own_pages, own_count = _shareable_pages(batch, tables, seq, sharing, config)
    begin, _, pages, count = _shareable_pages(batch, tables, other, sharing, config)
    comparable = tl.where((begin == own_begin) & (other != seq), tl.minimum(count, own_count), 0)

    # The first difference is between `equal` and `limit`. The first probe is of page 0, where most tables differ.
    equal, limit, probe = tl.zeros_like(other), comparable, tl.zeros_like(other)
    while tl.max(limit - equal) > 0:
        is_open = equal < limit
        same = tl.load(pages + probe, is_open, 0) == tl.load(own_pages + probe, is_open, 0)
        equal, limit = tl.where(is_open & same, probe + 1, equal), tl.where(is_open & ~same, probe, limit)
        probe = (equal + limit) // 2

    differs = equal < comparable
    has_lower_page = tl.load(pages + equal, differs, 0) < tl.load(own_pages + equal, differs, 0)
    is_before = tl.where(begin != own_begin, begin < own_begin, tl.where(differs, has_lower_page, count < own_count))
    return tl.sum((is_before & (other < batch.live)).to(tl.int32)) * lanes + seq


@triton.jit
def shared_end(
    batch: LengthArrays, tables: Tables, seq: tl.tensor, other: tl.tensor, sharing: Sharing, config: tl.constexpr
) -> tl.tensor:
    """Return the position up to which two sequences can share their keys, or 0."""
    begin, end, pages, count = _shareable_pages(batch, tables, seq, sharing, config)
    other_begin, other_end, other_pages, other_count = _shareable_pages(batch, tables, other, sharing, config)
    equal, first = tl.where(begin == other_begin, tl.minimum(count, other_count), 0), 0
    while first < equal:
        entry = first + tl.arange(0, _PAGE_BLOCK)
        differs = tl.load(pages + entry, entry < equal, 0) != tl.load(other_pages + entry, entry < equal, 0)
        equal = tl.min(tl.where(differs, entry, equal))
        first += _PAGE_BLOCK
    equal_keys = (begin // config.page_size + equal) * config.page_size
    end = tl.minimum(tl.minimum(end, other_end), equal_keys // sharing.unit_keys * sharing.unit_keys)
    return tl.where(end > begin, end, 0)
