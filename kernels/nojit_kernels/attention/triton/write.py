"""Write new tokens into the cache, and blank the results of tokens that belong to no sequence."""

from typing import NamedTuple

import triton
import triton.language as tl

from nojit_kernels.attention.triton.quantize import quantize
from nojit_kernels.attention.triton.work import PAGE, SLOT, TOKEN_COUNT, TOKEN_RECORD
from nojit_kernels.common.triton.launch import aligned_stride, await_inputs, unspecialized

_BLANK_BLOCK = tl.constexpr(1024)


class NewRows(NamedTuple):
    """The keys, or the values, to write."""

    start: tl.tensor  # [tokens, kv_heads, head_dim]
    stride: tl.tensor
    scale: tl.tensor


@triton.jit
def _fill_rows(rows: tl.tensor, mask: tl.tensor, width: tl.constexpr, value: tl.constexpr) -> None:
    for first in range(0, width, _BLANK_BLOCK):
        column = first + tl.arange(0, _BLANK_BLOCK)[None, :]
        tl.store(rows[:, None] + column, value, mask[:, None] & (column < width))


@triton.jit
def blank_results(
    out: tl.tensor, out_stride: tl.tensor, lse: tl.tensor, token: tl.tensor, mask: tl.tensor, config: tl.constexpr
) -> None:
    _fill_rows(out + token * aligned_stride(out_stride, out), mask, config.q_heads * config.head_dim, 0.0)
    if lse is not None:
        _fill_rows(lse + token.to(tl.int64) * config.q_heads, mask, config.q_heads, -float("inf"))


@triton.jit
def _load_new(
    new: NewRows, token: tl.tensor, exists: tl.tensor, head: tl.tensor, lane: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Return [tokens, heads, lanes] as the cache holds them, with zeros for its padding."""
    rows = new.start + token * aligned_stride(new.stride, new.start)
    mask = exists[:, None, None] & (head < config.kv_heads) & (lane < config.head_dim)
    loaded = tl.load(rows[:, None, None] + (head * config.head_dim + lane), mask, other=0)
    if config.layout.quantize_on_write:
        loaded = quantize(loaded, new.scale, config)
    return loaded


@triton.jit
def write_tokens(
    kv_cache: tl.tensor,
    num_pages: tl.tensor,
    keys: NewRows,
    values: NewRows,
    token: tl.tensor,
    exists: tl.tensor,
    page: tl.tensor,
    slot: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Write each token whose `page` is in the cache. The loads need only `exists`, so they do not wait for `page`."""
    heads: tl.constexpr = config.layout.slot_heads
    lanes: tl.constexpr = config.layout.lanes
    slot_start = kv_cache + (page.to(tl.int64) * config.page_size + slot)[:, None, None] * (heads * 2 * lanes)
    for first_head in range(0, heads, config.layout.heads_per_write):
        head = first_head + tl.arange(0, config.layout.heads_per_write)[None, :, None]
        lane = tl.arange(0, lanes)[None, None, :]
        key = _load_new(keys, token, exists, head, lane, config)
        value = _load_new(values, token, exists, head, lane, config)
        mask = ((page >= 0) & (page < num_pages))[:, None, None] & (head < heads)
        tl.store(slot_start + (head * 2 * lanes + lane), key, mask)
        tl.store(slot_start + ((head * 2 + 1) * lanes + lane), value, mask)


@unspecialized()
def write(
    keys: tl.tensor,  # [token_count, kv_heads, head_dim]
    values: tl.tensor,  # likewise
    kv_cache: tl.tensor,  # see `Interleaved`
    work: tl.tensor,
    tokens: tl.tensor,  # [max_tokens, TOKEN_RECORD]
    key_stride: tl.int32,
    value_stride: tl.int32,
    token_count: tl.int32,
    num_pages: tl.int32,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    tokens_per_program: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """The first launch of a step's layer."""
    await_inputs(config)
    token = tl.program_id(0) * tokens_per_program + tl.arange(0, tokens_per_program)
    exists, record = token < token_count, tokens + token * TOKEN_RECORD
    # A captured layer may have more rows than the step has since been refilled with.
    page = tl.where(token < tl.load(work + TOKEN_COUNT), tl.load(record + PAGE, exists, -1), -1)
    new_keys, new_values = NewRows(keys, key_stride, k_scale), NewRows(values, value_stride, v_scale)
    write_tokens(kv_cache, num_pages, new_keys, new_values, token, exists, page, tl.load(record + SLOT, exists), config)
