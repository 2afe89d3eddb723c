"""The constants that the kernels are compiled for: the op's shape, and the schedule of a bucket."""

import math
from dataclasses import dataclass
from typing import Any

from triton import next_power_of_2

from nojit_aot import ITEMSIZES, Gpu
from nojit_kernels.attention.params import AttentionParams, PagedParams, RaggedParams
from nojit_kernels.attention.triton.schedule import MMA_SIZE, Schedule, bucket_tokens, choose_schedule

_SEQ_BLOCK_BITS = 8


@dataclass(frozen=True)
class Config(Schedule):
    capability: int
    q_heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    dtype: str
    cache_dtype: str
    softmax_scale: float
    # 0 for none.
    window: int
    soft_cap: float
    # The most tokens in a wide tile of this bucket.
    slot_tokens: int
    # The search for a token's sequence reads `seq_block` starts at each of its levels.
    search_levels: int
    seq_block: int = 1 << _SEQ_BLOCK_BITS
    # The packed cache: a slot has `slot_heads` pairs of K and V rows, each of `lanes` elements.
    slot_heads: int = 0
    lanes: int = 0
    quantize_on_write: bool = False
    # The classic cache: keys are [head_dim / key_pack, page_size, key_pack], and values [head_dim, page_size].
    key_pack: int = 0
    alibi: bool = False

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def dim_block(self) -> int:
        """Hopper's rows are at least the 128 bytes of its swizzle."""
        return max(next_power_of_2(self.head_dim), 64 if self.hopper else MMA_SIZE)

    @property
    def narrow_rows(self) -> int:
        return max(next_power_of_2(self.group), MMA_SIZE)

    @property
    def narrow_tokens(self) -> int:
        """A sequence with more queries than this is wide."""
        return 1 if self.key_pack else self.narrow_rows // self.group

    @property
    def decode_rows(self) -> int:
        """The rows that a narrow piece merges at once: one token's, and at least one for each warp."""
        return min(max(next_power_of_2(self.group), 4), MMA_SIZE)

    @property
    def wide_tokens(self) -> int:
        return self.wide_rows // self.group

    @property
    def piece_block(self) -> int:
        """The wide pieces that are planned at once. Tiles of few tokens are many."""
        return 256 if self.wide_tokens <= 16 else 128

    @property
    def write_heads(self) -> int:
        return min(next_power_of_2(self.slot_heads), 8)

    @property
    def cache_vector(self) -> int:
        """The cache's elements in 16 bytes."""
        return 16 // ITEMSIZES[self.cache_dtype]

    @property
    def fp8(self) -> bool:
        return self.cache_dtype.startswith("float8")

    @property
    def starts_early(self) -> bool:
        """Programmatic dependent launch came with Hopper."""
        return self.capability >= 90


def configure(params: AttentionParams, gpu: Gpu) -> Config:
    schedule = choose_schedule(params, gpu.arch, gpu.bucket, gpu.tuning)
    layout: dict[str, Any] = {}
    if isinstance(params, RaggedParams):
        words, pack, lanes = params.slot_shape
        layout = {"slot_heads": words * pack // 2, "lanes": lanes, "quantize_on_write": params.quantize_on_write}
    elif isinstance(params, PagedParams):
        layout = {"key_pack": params.key_pack, "alibi": params.alibi}
    return Config(
        **vars(schedule) | layout,
        capability=gpu.arch.capability,
        q_heads=params.q_heads,
        kv_heads=params.kv_heads,
        head_dim=params.head_dim,
        page_size=params.page_size,
        dtype=params.dtype,
        cache_dtype=params.cache_dtype,
        softmax_scale=params.softmax_scale,
        # Far enough below 2^31 that its sum with a position does not overflow.
        window=min(params.sliding_window or 0, 2**30),
        soft_cap=params.logits_soft_cap or 0.0,
        slot_tokens=0 if "key_pack" in layout else min(schedule.wide_rows // params.group, bucket_tokens(gpu.bucket)),
        search_levels=max(math.ceil((gpu.bucket["seqs"] - 1).bit_length() / _SEQ_BLOCK_BITS), 1),
    )
