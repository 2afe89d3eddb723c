"""The host function of `nsa_block_mask`."""

from dataclasses import dataclass
from typing import Any

from triton import next_power_of_2

from nojit_aot import Gpu, Size, cdiv, maximum, minimum
from nojit_kernels.common.triton.launch import Constants
from nojit_kernels.nsa.params import NsaParams
from nojit_kernels.nsa.triton.mask import MAX_SPAN_CELLS, block_mask

_LINE_CELLS = 128
# Tuned on an H100.
_WARPS, _TILE_IDS = 4, 512


@dataclass(frozen=True)
class Config:
    heads: int
    selected: int
    padded_selected: int
    block_size: int
    per_token_counts: bool
    threads: int
    tile_rows: int
    starts_early: bool


def nsa_block_mask(
    gpu: Gpu, params: NsaParams, *, block_indices: Any, block_counts: Any, max_seqlen: Size, out: Any
) -> None:
    padded_selected = next_power_of_2(params.selected)
    config = Config(
        params.heads,
        params.selected,
        padded_selected,
        params.block_size,
        params.per_token_counts,
        threads=32 * _WARPS,
        tile_rows=max(_TILE_IDS // padded_selected, 1),
        starts_early=gpu.arch.capability >= 90,
    )
    tokens, blocks, cells = out.shape[1], out.shape[3], out.numel()
    # As many rows as one tile holds, so that a program waits for memory once.
    span_cells = minimum(maximum(config.tile_rows * blocks // _LINE_CELLS, 1) * _LINE_CELLS, MAX_SPAN_CELLS)
    count_strides = block_counts.stride() if params.per_token_counts else (0, 0, 0)
    block_mask[(cdiv(cells, span_cells),)](
        block_indices, block_counts, gpu.view(out, "uint8"), *block_indices.stride(), *count_strides,
        tokens * params.heads, blocks, cells, span_cells,
        config=Constants(config), num_warps=_WARPS, launch_pdl=config.starts_early,
    )  # fmt: skip
