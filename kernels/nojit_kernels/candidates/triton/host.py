"""The host functions. A launch with a grid of 0 is skipped, which lets a launch plan branch on the call's sizes."""

from typing import Any

from nojit_aot import Gpu, Size, cdiv, minimum
from nojit_kernels.candidates.params import CandidateParams
from nojit_kernels.candidates.triton import config as configs
from nojit_kernels.candidates.triton.config import GROUP, Config, SelectConfig
from nojit_kernels.candidates.triton.mask import mask_rows
from nojit_kernels.candidates.triton.select import score_rows, select_rows
from nojit_kernels.common.triton.launch import Constants


def select_candidate_blocks(
    gpu: Gpu, params: CandidateParams, *, logits: Any, row_ks: Any, row_ke: Any, out: Any
) -> None:
    (rows, width), scoring = logits.shape, configs.score_config(params, gpu)
    arguments = *_row_arguments(logits, row_ks, row_ke), _scratch(gpu, scoring, rows, width)

    def select(programs: Size, config: SelectConfig, scores_first: bool) -> None:
        select_rows[(programs,)](*arguments, out, *out.stride(), scores_first, **_options(config))

    fused_width = minimum(configs.MIN_FUSED_WIDTH + rows * configs.FUSED_WIDTH_PER_ROW, configs.MAX_FUSED_WIDTH)
    select(rows * (width <= fused_width), configs.fused_config(params, gpu), scores_first=True)
    if gpu.bucket["width"] > configs.MIN_FUSED_WIDTH:
        unfused_rows = rows * (width > fused_width)
        tiles = minimum(rows, scoring.threads) * cdiv(width, scoring.tile_blocks * params.block_size)
        programs = minimum(tiles, gpu.multiprocessors * configs.SCORE_PROGRAMS_PER_MULTIPROCESSOR)
        score_rows[(cdiv(unfused_rows, scoring.threads) * programs,)](*arguments, rows, programs, **_options(scoring))
        select(unfused_rows, configs.choose_config(params, gpu), scores_first=False)


def apply_candidate_mask(
    gpu: Gpu, params: CandidateParams, *, logits: Any, row_ks: Any, row_ke: Any, candidate_blocks: Any
) -> None:
    (rows, width), config = logits.shape, configs.mask_config(params, gpu)
    tiles = rows * width // (gpu.multiprocessors * configs.MASK_PROGRAMS_PER_MULTIPROCESSOR * config.tile_columns)
    segment_columns = minimum((tiles + 1) * config.tile_columns, config.segment_columns)
    arguments = *_row_arguments(logits, row_ks, row_ke), candidate_blocks, *candidate_blocks.stride(), segment_columns
    mask_rows[(rows * cdiv(width, segment_columns),)](*arguments, **_options(config))


def _row_arguments(logits: Any, row_ks: Any, row_ke: Any) -> tuple[Any, ...]:
    """Return the fields of `Rows`. Without starts, `row_ke` is passed in their place and is not read."""
    row_ks = row_ke if row_ks is None else row_ks
    return logits, row_ks, row_ke, *logits.stride(), row_ks.stride(0), row_ke.stride(0), logits.shape[1]


def _options(config: Config) -> dict[str, Any]:
    return {"config": Constants(config), "num_warps": config.warps, "launch_pdl": config.starts_early}


def _scratch(gpu: Gpu, config: SelectConfig, rows: Size, width: Size) -> Any:
    """Allocate a `Workspace` for each row, in the layout of `workspace_of`."""
    blocks = cdiv(width, config.block_size * GROUP * GROUP) * (GROUP * GROUP)
    group_words = blocks // GROUP + config.padded_topk if config.grouped else 0
    return gpu.empty((rows, blocks + group_words), "uint32")
