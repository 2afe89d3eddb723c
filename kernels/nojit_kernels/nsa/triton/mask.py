"""A program owns a span of the flattened mask. It sets bits in shared memory, and then writes them out as bytes."""

from typing import NamedTuple

import triton
import triton.language as tl

from nojit_kernels.common.triton import shared
from nojit_kernels.common.triton.launch import await_inputs

_BITMAP_WORDS = tl.constexpr(1024)
MAX_SPAN_CELLS = _BITMAP_WORDS.value * 32
VECTOR_CELLS = tl.constexpr(16)


class BlockLists(NamedTuple):
    """The ids and counts. The strides are by batch entry, token, head and slot."""

    ids: tl.tensor
    id_strides: tuple[tl.tensor, ...]
    counts: tl.tensor
    count_strides: tuple[tl.tensor, ...]


# All except `out` may have any value or alignment, so the JIT must not specialize on them.
@triton.jit(do_not_specialize=[0, 1, *range(3, 14)])
def block_mask(
    ids: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    id_batch: tl.int64,
    id_token: tl.int64,
    id_head: tl.int64,
    id_slot: tl.int64,
    count_batch: tl.int64,
    count_token: tl.int64,
    count_head: tl.int64,
    entry_rows: tl.int32,
    blocks: tl.int32,
    cells: tl.int64,
    span_cells: tl.int32,
    config: tl.constexpr,
) -> None:
    """Write `span_cells` of the mask's `cells`. A row is one head of one token; a batch entry has `entry_rows`."""
    bitmap = shared.allocate(_BITMAP_WORDS)
    shared.clear(bitmap, _BITMAP_WORDS)
    lists = BlockLists(ids, (id_batch, id_token, id_head, id_slot), counts, (count_batch, count_token, count_head))
    first_cell = tl.program_id(0).to(tl.int64) * span_cells
    length = tl.minimum(cells - first_cell, span_cells).to(tl.int32)
    first_row = first_cell // blocks
    entry = first_row // entry_rows
    # `cell` is where `row` starts within the span.
    row, cell = (first_row - entry * entry_rows).to(tl.int32), (first_row * blocks - first_cell).to(tl.int32)
    await_inputs(config)
    while cell < length:
        rows = tl.minimum(tl.minimum(tl.cdiv(length - cell, blocks), entry_rows - row), config.tile_rows)
        block = _load_blocks(lists, entry, row, rows, blocks, config)
        bit = cell + tl.arange(0, config.tile_rows)[:, None] * blocks + block
        shared.set_bits(bitmap, bit >> 5, 1 << (bit & 31), (block >= 0) & (bit >= 0) & (bit < length))
        cell += rows * blocks
        entry += (row + rows == entry_rows).to(tl.int64)
        row = tl.where(row + rows == entry_rows, 0, row + rows)
    tl.debug_barrier()
    _write_span(out + first_cell, length, bitmap, config)


@triton.jit
def _load_blocks(
    lists: BlockLists, entry: tl.tensor, first_row: tl.tensor, rows: tl.tensor, blocks: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Return [tile_rows, padded_selected] block ids, with -1 for those that are ignored."""
    offset, slot = tl.arange(0, config.tile_rows)[:, None], tl.arange(0, config.padded_selected)[None, :]
    row = (first_row + offset).to(tl.uint32)
    token, head = (row // config.heads).to(tl.int32), (row % config.heads).to(tl.int32)
    strides, exists = lists.id_strides, (offset < rows) & (slot < config.selected)
    at = entry * strides[0] + token * strides[1] + head * strides[2] + slot * strides[3]
    block = tl.load(lists.ids + at, exists, other=-1)
    if config.per_token_counts:
        at = entry * lists.count_strides[0] + token * lists.count_strides[1] + head * lists.count_strides[2]
        count = tl.load(lists.counts + at + slot * 0, exists, other=0)
    else:
        count = lists.counts
    is_visible = (block >= 0) & (block <= tl.minimum(token // config.block_size, blocks - 1))
    return tl.where(is_visible & (slot < count), block, -1).to(tl.int32)


@triton.jit
def _write_span(out: tl.tensor, length: tl.tensor, bitmap: tl.tensor, config: tl.constexpr) -> None:
    words = tl.multiple_of(out.to(tl.pointer_type(tl.int32)), VECTOR_CELLS)
    vectors, quarter = length // VECTOR_CELLS, tl.arange(0, 4)[None, :]
    for first in range(0, vectors, config.threads):
        vector = first + tl.arange(0, config.threads)
        bits = shared.read(bitmap, vector >> 1) >> (vector & 1) * 16
        # The product repeats the four bits every seven places, which makes bit i the lowest bit of byte i.
        spread = ((bits[:, None] >> quarter * 4) & 15) * 0x204081 & 0x01010101
        tl.store(words + vector[:, None] * 4 + quarter, spread, (vector < vectors)[:, None])
    if length % VECTOR_CELLS != 0:
        cell = vectors * VECTOR_CELLS + tl.arange(0, VECTOR_CELLS)
        tl.store(out + cell, (shared.read(bitmap, cell >> 5) >> (cell & 31)) & 1, cell < length)
