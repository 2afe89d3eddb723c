"""The kernel of `apply_candidate_mask`. A program marks the kept columns of its segment, and overwrites the rest."""

import triton
import triton.language as tl

from nojit_kernels.candidates.triton.rows import ROW_ARGUMENTS, Bounds, Rows, load_bounds, misalignment
from nojit_kernels.common.triton import shared
from nojit_kernels.common.triton.launch import await_inputs

_LINE_BYTES = tl.constexpr(128)


@triton.jit(do_not_specialize=[*ROW_ARGUMENTS, "segment_columns"])
def mask_rows(
    logits: tl.tensor,
    row_ks: tl.tensor,
    row_ke: tl.tensor,
    row_stride: tl.int64,
    column_stride: tl.int64,
    ks_stride: tl.int64,
    ke_stride: tl.int64,
    width: tl.int32,
    ids: tl.tensor,
    ids_row_stride: tl.int64,
    ids_stride: tl.int64,
    segment_columns: tl.int32,
    config: tl.constexpr,
) -> None:
    kept = shared.allocate(config.bitmap_words)
    shared.clear(kept, config.bitmap_words)
    segments = tl.cdiv(width, segment_columns)
    row, first = tl.program_id(0) // segments, tl.program_id(0) % segments * segment_columns
    length = tl.minimum(segment_columns, width - first)
    segment = logits + row * row_stride + first * column_stride
    # Bit 0 stands for the start of a cache line, so that bits and vectors line up.
    shift = misalignment(segment, _LINE_BYTES)
    await_inputs(config)
    batch = Rows(logits, row_ks, row_ke, row_stride, column_stride, ks_stride, ke_stride, width)
    bounds = load_bounds(batch, row, config)
    for first_slot in range(0, config.topk_blocks, config.tile_candidates):
        slot = first_slot + tl.arange(0, config.tile_candidates)
        block = tl.load(ids + row * ids_row_stride + slot * ids_stride, slot < config.topk_blocks, other=-1)
        start, end = _columns(block, bounds, width, config)
        _mark(kept, tl.maximum(start - first, 0) + shift, tl.minimum(end - first, length) + shift, config)
    tl.debug_barrier()
    if column_stride == 1:
        _overwrite_packed(tl.multiple_of(segment - shift, _LINE_BYTES), shift, shift + length, kept, config)
    else:
        _overwrite_strided(segment - shift * column_stride, column_stride, shift, shift + length, kept, config)


@triton.jit
def _overwrite_packed(
    logits: tl.tensor, start: tl.tensor, end: tl.tensor, kept: tl.tensor, config: tl.constexpr
) -> None:
    """Overwrite contiguous columns. Partial 32-byte sector writes are slow, so such sectors are rewritten whole."""
    sector: tl.constexpr = 2 * config.vector
    inner_start = tl.minimum(tl.cdiv(start, sector) * sector, end)
    inner_end = tl.maximum(end // sector * sector, inner_start)
    offset = tl.arange(0, config.tile_columns // config.vector) * config.vector
    within = tl.arange(0, config.vector)[None, :]
    for first in range(0, inner_end, config.tile_columns):
        word, column = shared.read(kept, first // 32 + offset // 32), first + offset
        drops_some = (~word >> offset % 32 // sector * sector) & (2**sector - 1) != 0
        is_written = drops_some & (column >= inner_start) & (column < inner_end)
        bits = (word >> offset % 32) & (2**config.vector - 1)
        vectors = logits + column[:, None] + within
        old = tl.load(vectors, (is_written & (bits != 0))[:, None])
        tl.store(vectors, tl.where(bits[:, None] >> within & 1 != 0, old, float("-inf")), is_written[:, None])
    _overwrite_strided(logits, 1, start, inner_start, kept, config)
    _overwrite_strided(logits, 1, inner_end, end, kept, config)


@triton.jit
def _overwrite_strided(
    logits: tl.tensor, stride: tl.tensor, start: tl.tensor, end: tl.tensor, kept: tl.tensor, config: tl.constexpr
) -> None:
    for first in range(start, end, config.threads):
        column = first + tl.arange(0, config.threads)
        is_dropped = shared.read(kept, column >> 5) >> (column & 31) & 1 == 0
        tl.store(logits + column * stride, float("-inf"), is_dropped & (column < end))


@triton.jit
def _ones(count: tl.tensor) -> tl.tensor:
    """Return a word with its `count` lowest bits set. Any count is valid."""
    return tl.where(count < 32, (1 << tl.minimum(tl.maximum(count, 0), 31)) - 1, -1)


@triton.jit
def _columns(block: tl.tensor, bounds: Bounds, width: tl.tensor, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the columns that each candidate keeps, if any. One that starts past the width keeps the last column."""
    start = bounds.start + tl.minimum(tl.maximum(block, 0), tl.cdiv(width, config.block_size)) * config.block_size
    start = tl.minimum(start, width - 1)
    is_valid = (block >= 0) & (bounds.start < width)
    return start, tl.where(is_valid, tl.minimum(start + config.block_size, bounds.end), 0)


@triton.jit
def _mark(bitmap: tl.tensor, start: tl.tensor, end: tl.tensor, config: tl.constexpr) -> None:
    """Set the bits from each `start` up to its `end`, which is at most a block later."""
    word, bit, count = start >> 5, start & 31, end - start
    shared.set_bits(bitmap, word, _ones(count) << bit, count > 0)
    for later in range(1, (config.block_size + 62) // 32):
        rest = count + bit - 32 * later
        shared.set_bits(bitmap, word + later, _ones(rest), (count > 0) & (rest > 0))
