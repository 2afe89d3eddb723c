"""The kernels' compile-time configs. The numbers were tuned on an H100."""

from dataclasses import dataclass
from typing import Any

from triton import cdiv, next_power_of_2

from nojit_aot import ITEMSIZES, Gpu
from nojit_kernels.candidates import ranks
from nojit_kernels.candidates.params import CandidateParams

# Blocks in a group. A thread compacts this many ranks at a time.
GROUP = 8
# Scoring and choosing are fused up to a width that grows with the rows, since more rows fill more of the GPU.
MIN_FUSED_WIDTH, FUSED_WIDTH_PER_ROW, MAX_FUSED_WIDTH = 8192, 256, 131072
SCORE_PROGRAMS_PER_MULTIPROCESSOR = 16
MASK_PROGRAMS_PER_MULTIPROCESSOR = 8

# A second search costs about as much as reading this many more ranks.
_SEARCH_COST_BLOCKS = 12288


@dataclass(frozen=True)
class Config:
    """A kernel's constants. It also has the attributes of its `params`."""

    params: CandidateParams
    starts_early: bool
    warps: int
    # Columns that a program reads or writes at a time.
    tile_columns: int

    def __getattr__(self, name: str) -> Any:
        return getattr(self.params, name)

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def vector(self) -> int:
        """The logits in 16 bytes."""
        return 16 // ITEMSIZES[self.params.dtype]


@dataclass(frozen=True)
class SelectConfig(Config):
    # Whether a row can be long enough to choose among groups first.
    grouped: bool
    # Bits for each radix pass. Each thread has at least one bin.
    digit_bits: int

    @property
    def padded_block(self) -> int:
        return int(next_power_of_2(self.params.block_size))

    @property
    def padded_topk(self) -> int:
        return int(cdiv(self.params.topk_blocks, GROUP)) * GROUP

    @property
    def tile_blocks(self) -> int:
        return max(self.tile_columns // self.padded_block, GROUP)

    @property
    def part_blocks(self) -> int:
        return max(8 * self.threads // self.padded_block, GROUP)

    @property
    def bins(self) -> int:
        return 1 << self.digit_bits

    @property
    def unused_bits(self) -> int:
        return 32 - ranks.significant_bits(self.params.dtype)

    @property
    def max_ungrouped_blocks(self) -> int:
        return _max_ungrouped_blocks(self.params)


@dataclass(frozen=True)
class MaskConfig(Config):
    @property
    def tile_candidates(self) -> int:
        return min(int(next_power_of_2(self.params.topk_blocks)), 8 * self.threads)

    @property
    def segment_columns(self) -> int:
        """The most columns for one program. Each reads all its row's candidates, so this grows with their number."""
        return min(max(4 * int(next_power_of_2(self.params.topk_blocks)), 8192), 65536)

    @property
    def bitmap_words(self) -> int:
        """Half of them are slack, for a segment's misalignment and its last tile."""
        return 2 * self.segment_columns // 32


def _max_ungrouped_blocks(params: CandidateParams) -> int:
    return min(GROUP * params.topk_blocks * 5 // 4 + _SEARCH_COST_BLOCKS, 2**31 - 1)


def _select_config(params: CandidateParams, gpu: Gpu, width: int, warps: int | None) -> SelectConfig:
    blocks = cdiv(width, params.block_size)
    warps = warps or min(max(next_power_of_2(blocks) // (32 * GROUP), 8), 32)
    grouped, digit_bits = blocks > _max_ungrouped_blocks(params), 11 if blocks > 2048 else 8
    return SelectConfig(params, gpu.arch.capability >= 90, warps, 1024 * warps, grouped, digit_bits)


def fused_config(params: CandidateParams, gpu: Gpu) -> SelectConfig:
    return _select_config(params, gpu, min(gpu.bucket["width"], MAX_FUSED_WIDTH), warps=8)


def score_config(params: CandidateParams, gpu: Gpu) -> SelectConfig:
    return _select_config(params, gpu, gpu.bucket["width"], warps=4)


def choose_config(params: CandidateParams, gpu: Gpu) -> SelectConfig:
    """Return a config with as many warps as the blocks keep busy: rows are few, so one row's latency counts."""
    return _select_config(params, gpu, gpu.bucket["width"], warps=None)


def mask_config(params: CandidateParams, gpu: Gpu) -> MaskConfig:
    return MaskConfig(params, gpu.arch.capability >= 90, warps=8, tile_columns=4096)
