"""The constants that the kernels are compiled for."""

import math
from dataclasses import dataclass

from triton import next_power_of_2

from nojit_aot import ITEMSIZES, Gpu
from nojit_kernels.attention.params import AttentionParams, PagedParams
from nojit_kernels.attention.triton.capacity import SEGMENT_KEYS, TileSizes
from nojit_kernels.attention.triton.layouts import CacheLayout, layout_of
from nojit_kernels.attention.triton.tiling import MMA_SIZE, Tiling, bucket_tokens, choose_tiling

_SEQ_BLOCK_BITS = 8


@dataclass(frozen=True, kw_only=True)
class OpConfig:
    """The constants that an op's buckets share. A kernel that needs no others is compiled once for all of them."""

    capability: int
    q_heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    dtype: str
    cache_dtype: str
    layout: CacheLayout
    softmax_scale: float
    # 0 for none.
    window: int
    soft_cap: float
    alibi: bool
    causal: bool
    batch_invariant: bool
    # Whether the schedule is made once for a step's layers. If not, it is made within each call.
    step: bool
    # The search for a token's sequence reads `seq_block` starts at each of its levels.
    search_levels: int
    seq_block: int = 1 << _SEQ_BLOCK_BITS
    segment_keys: int = SEGMENT_KEYS

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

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

    @property
    def schedule_cache(self) -> str:
        """The cache modifier for loads of the schedule. A step's is read early, when L1 may still hold an older one."""
        return ".cg" if self.step else ""


@dataclass(frozen=True, kw_only=True)
class Config(OpConfig, Tiling):
    """All the constants of one bucket."""

    # A sequence with at most this many queries is scheduled as a decode, and any other as a prefill.
    decode_tokens: int
    # The most tokens in a prefill's tile in this bucket.
    slot_tokens: int

    @property
    def dim_block(self) -> int:
        """Hopper's rows are at least the 128 bytes of its swizzle."""
        return max(next_power_of_2(self.head_dim), 64 if self.hopper else MMA_SIZE)

    @property
    def tile_tokens(self) -> int:
        return self.tile_rows // self.group

    @property
    def small_tile_rows(self) -> int:
        """The portable loop's tile for few queries. Its sums run in another order, which would change the bits."""
        return self.tile_rows if self.batch_invariant else _small_tile_rows(self.group)

    @property
    def has_two_tile_sizes(self) -> bool:
        fits_small_tile = max(self.decode_tokens, self.slot_tokens) * self.group <= self.small_tile_rows
        return not fits_small_tile

    @property
    def decode_merge_rows(self) -> int:
        """The rows that a decode merges at once: one token's, and at least one for each warp."""
        return min(max(next_power_of_2(self.group), 4), MMA_SIZE)

    @property
    def split_block(self) -> int:
        """The prefill splits that are scheduled at once. Tiles of few tokens are many."""
        return 256 if self.tile_tokens <= 16 else 128

    @property
    def tile_sizes(self) -> TileSizes:
        return TileSizes(self.ranges_per_program, self.tile_tokens, self.decode_tokens, self.slot_tokens)


def _small_tile_rows(group: int) -> int:
    return int(max(next_power_of_2(group), MMA_SIZE))


def configure_op(params: AttentionParams, gpu: Gpu, step: bool) -> OpConfig:
    """Return the constants of the op with these `params`, for a `step` or for a single call."""
    return OpConfig(
        capability=gpu.arch.capability,
        q_heads=params.q_heads,
        kv_heads=params.kv_heads,
        head_dim=params.head_dim,
        page_size=params.page_size,
        dtype=params.dtype,
        cache_dtype=params.cache_dtype,
        layout=layout_of(params),
        softmax_scale=params.softmax_scale,
        # Far enough below 2^31 that its sum with a position does not overflow.
        window=min(params.sliding_window or 0, 2**30),
        soft_cap=params.logits_soft_cap or 0.0,
        alibi=isinstance(params, PagedParams) and params.alibi,
        causal=params.causal,
        batch_invariant=params.batch_invariant,
        step=step,
        search_levels=max(math.ceil((gpu.bucket["seqs"] - 1).bit_length() / _SEQ_BLOCK_BITS), 1),
    )


def configure(params: AttentionParams, gpu: Gpu, step: bool) -> Config:
    """Return the constants of `gpu`'s bucket. The arguments are those of `configure_op`."""
    tiling, only_decodes = choose_tiling(params, gpu.arch, gpu.bucket, gpu.tuning, step), "tokens" not in gpu.bucket
    tile_tokens = min(tiling.tile_rows // params.group, bucket_tokens(gpu.bucket))
    # In a step, any one tile of queries counts as a decode, since a shared prefix's tile has those of many sequences.
    decode_tokens = tile_tokens if step else 1 if only_decodes else _small_tile_rows(params.group) // params.group
    return Config(
        **vars(configure_op(params, gpu, step)) | vars(tiling),
        decode_tokens=decode_tokens,
        slot_tokens=0 if only_decodes else tile_tokens,
    )
