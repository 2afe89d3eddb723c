"""Copy a tile of keys and of values to shared memory, from each kind of cache.

`cp.async` fills hidden rows with zeros and takes any page size. TMA needs a box for each 128 bytes of a page's rows,
and is no faster for pages of 16.
"""

import math
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nojit_kernels.attention.triton.hopper.channels import Channels, copy_tile, row_layout
from nojit_kernels.attention.triton.layouts import key_offsets, value_offsets
from nojit_kernels.attention.triton.tiles import (
    Cache,
    Pages,
    is_present,
    is_seen,
    load_pages,
    locate_slots,
)
from nojit_kernels.attention.triton.work import Split

# In the classic cache a warp copies 16 tokens, and its lanes follow the cache's order. Keys are [tokens, dims] and
# values [dims, tokens].
_CLASSIC_KEYS = gl.constexpr(gl.BlockedLayout([1, 8], [16, 2], [4, 1], [0, 1]))
_CLASSIC_VALUES = gl.constexpr(gl.BlockedLayout([1, 8], [16, 2], [1, 4], [1, 0]))


@gluon.constexpr_function
def _key_layout(constants: Any) -> Any:
    config = constants.source
    return (
        _CLASSIC_KEYS.value
        if config.layout.by_channel
        else row_layout(config.kv_tokens, config.dim_block, config.cache_vector)
    )


@gluon.constexpr_function
def _run_tokens(constants: Any) -> int:
    """Return the length of a run: a thread's consecutive tokens on one page, which need only one lookup."""
    config = constants.source
    return 16 if config.layout.by_channel else math.gcd(_key_layout(constants).size_per_thread[0], config.page_size)


@gluon.constexpr_function
def _by_runs(tokens: Any, run: int) -> Any:
    """Reshape `tokens`, which is one axis of a tile's layout, to [runs, tokens in a run]."""
    tile, axis = tokens.parent, 1 - tokens.dim

    def split(sizes: list[int], within: int) -> list[int]:
        return [*sizes[:axis], sizes[axis] // within, within, *sizes[axis + 1 :]]

    order = [part for each in tile.order for part in ([axis + 1, axis] if each == axis else [each + (each > axis)])]
    own = min(tile.size_per_thread[axis], run)
    parts = split(tile.size_per_thread, own), split(tile.threads_per_warp, run // own), split(tile.warps_per_cta, 1)
    return gl.SliceLayout(2 * tokens.dim, gl.BlockedLayout(*parts, order))


@gluon.jit
def _run_starts(kv_tile: gl.tensor, config: gl.constexpr) -> gl.tensor:
    run: gl.constexpr = _run_tokens(config)
    runs: gl.constexpr = gl.SliceLayout(1, _by_runs(gl.SliceLayout(1, _key_layout(config)), run))
    return kv_tile * config.kv_tokens + gl.arange(0, config.kv_tokens // run, runs) * run


@gluon.jit
def look_up_pages(cache: Cache, split: Split, kv_tile: gl.tensor, config: gl.constexpr) -> gl.tensor:
    """Return the page of each run of a tile."""
    return load_pages(cache, split, _run_starts(kv_tile, config), config)


@gluon.jit
def _each_token(per_run: gl.tensor, layout: gl.constexpr, config: gl.constexpr) -> gl.tensor:
    """Repeat each run's value for its tokens. No data moves between threads."""
    run: gl.constexpr = _run_tokens(config)
    per_run = gl.convert_layout(per_run, gl.SliceLayout(1, _by_runs(layout, run)), assert_trivial=True)
    tokens = per_run[:, None].broadcast_to(per_run.shape[0], run)
    return gl.convert_layout(tokens.reshape(config.kv_tokens), layout, assert_trivial=True)


@gluon.jit
def _locate_runs(
    pages: Pages, kv_head: gl.tensor, page: gl.tensor, start: gl.tensor, layout: gl.constexpr, config: gl.constexpr
) -> gl.tensor:
    return pages.start + _each_token(locate_slots(pages, kv_head, page, start, config), layout, config)


@gluon.jit
def copy_keys_and_values(
    channels: Channels,
    count: gl.tensor,
    cache: Cache,
    split: Split,
    kv_head: gl.tensor,
    kv_tile: gl.tensor,
    page: gl.tensor,
    config: gl.constexpr,
) -> None:
    """Start the copies of one KV tile. A run's tokens are addressed from its first, which saves registers."""
    layout: gl.constexpr = _key_layout(config)
    by_token: gl.constexpr = gl.SliceLayout(1, layout)
    last_of_run: gl.constexpr = _run_tokens(config) - 1
    start, present = _run_starts(kv_tile, config), is_present(cache, page)
    within = (gl.arange(0, config.kv_tokens, by_token) & last_of_run)[:, None]
    dim = gl.arange(0, config.dim_block, gl.SliceLayout(0, layout))[None, :]
    mask = _each_token(present, by_token, config)[:, None] & (dim < config.head_dim)
    # A hidden key's score is replaced, whatever it is; but a hidden value is multiplied by 0.
    keys = _locate_runs(cache.keys, kv_head, page, start, by_token, config)[:, None] + key_offsets(dim, config)
    copy_tile(channels.stored_keys, count, keys, within * cache.keys.slot_stride, mask)
    if config.layout.by_channel:
        # A copy holds eight tokens, so here the consumer clears the hidden ones.
        across: gl.constexpr = gl.SliceLayout(0, _CLASSIC_VALUES)
        token = (gl.arange(0, config.kv_tokens, across) & last_of_run)[None, :]
        row = gl.arange(0, config.dim_block, gl.SliceLayout(1, _CLASSIC_VALUES))[:, None]
        columns = _locate_runs(cache.vals, kv_head, page, start, across, config)[None, :] + token
        there = gl.max_constancy(_each_token(present, across, config) != 0, 16)[None, :] & (row < config.head_dim)
        copy_tile(channels.stored_vals, count, columns, value_offsets(row, config), there)
    else:
        seen = mask & is_seen(within, _each_token(start, by_token, config)[:, None], split, config)
        values = _locate_runs(cache.vals, kv_head, page, start, by_token, config)[:, None] + dim
        copy_tile(channels.stored_vals, count, values, within * cache.vals.slot_stride, seen)
