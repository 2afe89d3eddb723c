"""The kernels of `select_candidate_blocks`."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from nojit_kernels.candidates.triton.choose import allocate_words, choose_row
from nojit_kernels.candidates.triton.rows import ROW_ARGUMENTS, Rows, load_bounds
from nojit_kernels.candidates.triton.score import live_tiles, score_tile, workspace_of
from nojit_kernels.common.triton.launch import await_inputs


@triton.jit(do_not_specialize=[*ROW_ARGUMENTS, "programs"])
def score_rows(
    logits: tl.tensor,
    row_ks: tl.tensor,
    row_ke: tl.tensor,
    row_stride: tl.int64,
    column_stride: tl.int64,
    ks_stride: tl.int64,
    ke_stride: tl.int64,
    width: tl.int32,
    scratch: tl.tensor,
    rows: tl.int32,
    programs: tl.int32,
    config: tl.constexpr,
) -> None:
    """Rank all blocks. Each `config.threads` rows have `programs` programs, which share their tiles evenly."""
    if config.starts_early:
        # Not `await_inputs`: launched early, the next kernel's programs would crowd onto the first idle SMs.
        gdc_wait()
    batch = Rows(logits, row_ks, row_ke, row_stride, column_stride, ks_stride, ke_stride, width)
    first_row = tl.program_id(0) // programs * config.threads
    each_row = first_row + tl.arange(0, config.threads)
    bounds = load_bounds(batch, tl.minimum(each_row, rows - 1), config)
    tiles = tl.where(each_row < rows, live_tiles(bounds, config), 0)
    tiles_through = tl.cumsum(tiles)
    for item in range(tl.program_id(0) % programs, tl.sum(tiles), programs):
        is_earlier = tiles_through <= item
        row = first_row + tl.sum(is_earlier.to(tl.int32))
        tile = item - tl.sum(tl.where(is_earlier, tiles, 0))
        score_tile(batch, row, load_bounds(batch, row, config), tile, workspace_of(scratch, row, width, config), config)


@triton.jit(do_not_specialize=ROW_ARGUMENTS)
def select_rows(
    logits: tl.tensor,
    row_ks: tl.tensor,
    row_ke: tl.tensor,
    row_stride: tl.int64,
    column_stride: tl.int64,
    ks_stride: tl.int64,
    ke_stride: tl.int64,
    width: tl.int32,
    scratch: tl.tensor,
    ids: tl.tensor,
    ids_row_stride: tl.int64,
    ids_stride: tl.int64,
    scores_first: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """Choose one row's blocks in each program, after ranking them if `scores_first`."""
    words = allocate_words(config)
    await_inputs(config)
    batch = Rows(logits, row_ks, row_ke, row_stride, column_stride, ks_stride, ke_stride, width)
    row = tl.program_id(0)
    bounds, work = load_bounds(batch, row, config), workspace_of(scratch, row, width, config)
    if scores_first:
        for tile in range(live_tiles(bounds, config)):
            score_tile(batch, row, bounds, tile, work, config)
        tl.debug_barrier()
    choose_row(work, bounds.blocks, ids + row * ids_row_stride, ids_stride, words, config)
