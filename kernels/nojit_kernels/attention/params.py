"""The manifest keys of the attention ops."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from nojit_aot import ITEMSIZES, Count, SchemaError, dtype_among

LANES = 128
MAX_HEAD_DIM = 256
MAX_GROUP = 128
# Outside these, a float32 scale or its reciprocal is not a normal number.
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-126, 2.0**126
# What `ragged_paged_attention` calls the other ops' arrays.
RAGGED_NAMES = {
    "q": "queries",
    "context_lens": "kv_lens",
    "page_indices": "block_tables",
    "cu_q_lens": "query_start_loc",
}


def _positive(value: float) -> float:
    if not SMALLEST_SCALE <= value <= LARGEST_SCALE:
        raise ValueError(f"expected a positive number that fits float32, found {value}")
    return value


Scale = Annotated[float, _positive]


@dataclass(frozen=True, kw_only=True)
class AttentionParams:
    """The keys that all cache layouts share."""

    dtype: Annotated[str, dtype_among("bfloat16", "float16", "float32")]
    q_heads: Count
    kv_heads: Count
    head_dim: Count
    page_size: Count
    softmax_scale: Scale
    num_pages: Count | tuple[Count, ...] | None = None
    sliding_window: Count | None = None
    logits_soft_cap: Scale | None = None
    return_lse: bool = False
    causal: bool = True
    batch_invariant: bool = False
    # Whether to build `schedule` and a step's layers, besides the single call.
    schedule: bool = True
    kv_dtype: Annotated[str, dtype_among("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32")] | None = (
        None
    )
    k_scale: Scale = 1.0
    v_scale: Scale = 1.0

    def __post_init__(self) -> None:
        if self.q_heads % self.kv_heads or self.group > MAX_GROUP:
            raise SchemaError(
                "q_heads",
                f"expected a multiple of kv_heads = {self.kv_heads}, up to {MAX_GROUP} times it; found {self.q_heads}",
            )
        if self.head_dim % 8 or self.head_dim > MAX_HEAD_DIM:
            raise SchemaError("head_dim", f"expected a multiple of 8 up to {MAX_HEAD_DIM}, found {self.head_dim}")
        if self.cache_dtype != self.dtype and not self.cache_dtype.startswith("float8"):
            raise SchemaError(
                "kv_dtype", f"expected float8_e4m3fn, float8_e5m2 or the dtype, {self.dtype}; found {self.kv_dtype}"
            )
        if self.sliding_window and not self.causal:
            raise SchemaError("sliding_window", "a window needs a causal mask; remove it, or `causal = false`")

    @property
    def group(self) -> int:
        """The query heads that read one KV head."""
        return self.q_heads // self.kv_heads

    @property
    def cache_dtype(self) -> str:
        return self.kv_dtype or self.dtype

    def shard(self, count: int) -> Self:
        """Return the params of one of `count` shards. Heads are independent, so shards exchange nothing."""
        if self.kv_heads % count:
            raise ValueError(f"expected a divisor of kv_heads = {self.kv_heads}, found {count}")
        return replace(self, q_heads=self.q_heads // count, kv_heads=self.kv_heads // count)


@dataclass(frozen=True, kw_only=True)
class ReadonlyParams(AttentionParams):
    """The keys of both ragged ops."""

    attention_sink: bool = False
    q_scale: Scale | None = None
    # Tuning overrides for TPU.
    num_kv_pages_per_block: Count | None = None
    num_queries_per_block: Count | None = None
    vmem_limit_bytes: Count | None = None
    chunk_prefill_size: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_dim * ITEMSIZES[self.new_kv_dtype] % 16:
            raise SchemaError(
                "head_dim", f"expected a multiple of 16 for keys in {self.kv_dtype}, found {self.head_dim}"
            )

    @property
    def new_kv_dtype(self) -> str:
        """The dtype in which a call passes keys and values."""
        return self.cache_dtype


@dataclass(frozen=True, kw_only=True)
class RaggedParams(ReadonlyParams):
    quantize_on_write: bool = False

    @property
    def new_kv_dtype(self) -> str:
        return self.dtype if self.quantize_on_write else self.cache_dtype

    @property
    def slot_shape(self) -> tuple[int, int, int]:
        """One token's shape in the cache: alternating K and V rows, in 32-bit words, padded to whole lanes."""
        pack = 4 // ITEMSIZES[self.cache_dtype]
        return math.ceil(2 * self.kv_heads / pack), pack, math.ceil(self.head_dim / LANES) * LANES


@dataclass(frozen=True, kw_only=True)
class PagedParams(AttentionParams):
    x: Count | None = None
    index_dtype: Literal["int32", "uint32"] = "int32"
    alibi: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_dim % self.key_pack:
            raise SchemaError("x", f"expected a divisor of head_dim = {self.head_dim}, found {self.x}")

    @property
    def key_pack(self) -> int:
        """The channels of a key that are adjacent in memory: vLLM's `x`."""
        return self.x or 16 // ITEMSIZES[self.cache_dtype]
