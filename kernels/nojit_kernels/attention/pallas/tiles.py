"""Choose tile shapes, and check that a bucket fits a chip's memories."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from nojit_aot import ITEMSIZES, TPU_CHIPS, SchemaError, Target
from nojit_kernels.attention.params import LANES, AttentionParams

SUBLANES = 8
_MIB = 1 << 20
# The compiler's own use, such as spills, is not documented. These fractions leave it room.
_VMEM_SHARE, _SMEM_SHARE = 3 / 4, 7 / 8
# A decode is bound by HBM: a tile of this size takes about a microsecond, which hides the next one's latency.
_DECODE_TILE_BYTES, _DECODE_TILE_KEYS = 2 * _MIB, 2048
# A prefill is bound by the matrix unit, which wants many rows for each tile of keys that it loads.
_PREFILL_TILE_ROWS, _PREFILL_TILE_QUERIES, _PREFILL_TILE_KEYS = 1024, 256, 512
# A few queries, as in speculative decoding, would leave most of a prefill's tile empty.
_FEW_QUERIES = 16
_MAX_SLOTS = 64
# The fraction of the VMEM budget for the new tokens. More would crowd out the KV ring buffer.
_HELD_SHARE = 1 / 8
_UNBOUNDED = 2**31 - 1
_CPU_TILE_ROWS, _CPU_TILE_KEYS = 256, 256
_INVARIANT_TILE_KEYS = 256


def round_up(size: int, multiple: int) -> int:
    return pl.cdiv(size, multiple) * multiple


@dataclass(frozen=True)
class Tile:
    """The queries and keys of one step, for sequences with `min_q_len` to `max_q_len` queries."""

    queries: int
    keys: int
    min_q_len: int
    max_q_len: int
    # The KV tiles in VMEM's ring buffer. With more than two, a sequence's later blocks can reuse them.
    slots: int = 2
    # A block has up to this many parts of `queries` each. They attend to each KV tile in turn.
    parts: int = 1
    # If given, only sequences whose `kv_len` is in this range use the tile.
    contexts: range | None = None

    @property
    def block_queries(self) -> int:
        return self.parts * self.queries

    @property
    def query_rows(self) -> int:
        """The rows that each query head takes in a buffer."""
        return 1 if self.queries == 1 else round_up(self.queries, SUBLANES)

    @property
    def key_rows(self) -> int:
        return round_up(self.keys, LANES)

    def head_rows(self, group: int) -> int:
        """Return the matmul rows of one KV head, which has `group` query heads."""
        return round_up(group * self.query_rows, SUBLANES)


@dataclass(frozen=True)
class Overrides:
    """The manifest's tuning keys for TPUs."""

    num_kv_pages_per_block: int | None = None
    num_queries_per_block: int | None = None
    vmem_limit_bytes: int | None = None
    chunk_prefill_size: int | None = None

    @staticmethod
    def of(params: AttentionParams) -> "Overrides":
        return Overrides(*(getattr(params, field.name, None) for field in dataclasses.fields(Overrides)))


@dataclass(frozen=True)
class Tiling:
    tiles: tuple[Tile, ...]
    vmem_limit_bytes: int | None = None
    cores: int = 1
    # The new tokens that stay in VMEM for the whole kernel: all of them, or 0.
    held_tokens: int = 0


def query_shape(params: AttentionParams) -> tuple[int, int]:
    """Return the heads and lanes of one token's queries, padded to the whole tiles that a DMA moves."""
    sublanes = SUBLANES * 2 if params.dtype == "bfloat16" and params.q_heads > SUBLANES else SUBLANES
    return round_up(params.q_heads, sublanes), round_up(params.head_dim, LANES)


def vmem_bytes(params: AttentionParams, tile: Tile, token_bytes: int) -> int:
    """Estimate the VMEM for `tile`: its buffers and largest temporaries. A cached token takes `token_bytes`."""
    heads, lanes = query_shape(params)
    rows = tile.head_rows(params.group)
    moved = ITEMSIZES["bfloat16" if params.dtype == "bfloat16" else "float32"]
    staging = tile.query_rows * (heads * lanes * (2 * moved + 4) + 4 * round_up(heads, LANES))
    statistics = 3 if getattr(params, "alibi", False) else 2
    state = 4 * tile.parts * params.kv_heads * rows * (2 * lanes + statistics * LANES)
    temporaries = 4 * tile.key_rows * (4 * rows + 4 * lanes)
    return tile.slots * tile.key_rows * token_bytes + staging + state + temporaries


def choose_tiling(
    params: AttentionParams,
    target: Target,
    sizes: Mapping[str, int],
    token_bytes: int,
    dma_tokens: int = 1,
    can_hold: bool = False,
) -> Tiling:
    """Choose the tiles for a bucket of `sizes`, from decode to prefill, each with a multiple of `dma_tokens` keys.

    A cached token takes `token_bytes` of VMEM. With `can_hold`, the new tokens stay in VMEM too if there is room.
    Raises `SchemaError` if the bucket does not fit the chip.
    """
    if target.platform == "cpu":
        if params.batch_invariant:
            return Tiling((_invariant_tile(dma_tokens),))
        queries = round_up(_CPU_TILE_ROWS // params.group, SUBLANES)
        preferred = [Tile(1, _CPU_TILE_KEYS, 1, 1), Tile(queries, _CPU_TILE_KEYS, 2, _UNBOUNDED)]
        return Tiling(_clip(params, sizes, preferred, dma_tokens))

    chip = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(target.chip), TPU_CHIPS[target.chip].cores_per_device)
    overrides = Overrides.of(params)
    _check_smem(params, sizes, chip)
    limit = overrides.vmem_limit_bytes or chip.vmem_capacity_bytes
    if limit > chip.vmem_capacity_bytes:
        raise SchemaError("vmem_limit_bytes", f"expected at most the chip's {chip.vmem_capacity_bytes}, found {limit}")
    # Spills count against the compiler's limit, so tiles may use all of it only if the manifest sets it.
    budget = int(limit * _VMEM_SHARE)
    if params.batch_invariant:
        return Tiling(
            (_shrink_to_fit(params, _invariant_tile(dma_tokens), token_bytes, dma_tokens, budget),),
            limit,
            chip.num_cores,
        )
    tiles = [
        _divide_chunk(
            _shrink_to_fit(params, tile, token_bytes, dma_tokens, overrides.vmem_limit_bytes or budget), overrides
        )
        for tile in _clip(params, sizes, _preferred(params, chip, token_bytes), dma_tokens)
    ]
    # Two cores would have to wait for each other's writes, and need small blocks to share.
    one_core = chip.num_cores == 1
    spare = budget - max(vmem_bytes(params, tile, token_bytes) for tile in tiles)
    held = round_up(sizes["tokens"], LANES)
    held = held if can_hold and one_core and held * token_bytes <= min(spare, budget * _HELD_SHARE) else 0
    spare_vmem = _SpareVmem(params, sizes, token_bytes, dma_tokens, budget - held * token_bytes)
    *shorter, prefill = tiles
    last = spare_vmem.by_context(prefill) if one_core else [spare_vmem.with_ring(prefill)]
    return Tiling((*map(spare_vmem.with_ring, shorter), *last), limit, chip.num_cores, held)


def _invariant_tile(dma_tokens: int) -> Tile:
    """Return one tile for every sequence and bucket, since a matmul's shape may decide the order of its sums."""
    return Tile(_FEW_QUERIES, round_up(_INVARIANT_TILE_KEYS, dma_tokens), 1, _UNBOUNDED)


@dataclass(frozen=True)
class _SpareVmem:
    """Uses the VMEM that a tile leaves over to fetch each key less often."""

    params: AttentionParams
    sizes: Mapping[str, int]
    token_bytes: int
    dma_tokens: int
    budget: int

    def with_ring(self, tile: Tile) -> Tile:
        if tile.max_q_len <= tile.block_queries:
            return tile
        useful = pl.cdiv(self._keys_fetched(tile), tile.keys) + 1
        slots = tile.slots + self._steps_that_fit(tile, dataclasses.replace(tile, slots=tile.slots + 1))
        return dataclasses.replace(tile, slots=min(slots, useful, _MAX_SLOTS))

    def by_context(self, tile: Tile) -> list[Tile]:
        """Add a tile with larger blocks for contexts that outgrow the ring buffer, which each block fetches again."""
        short = self.with_ring(tile)
        ring = short.slots * short.keys
        max_parts = 1 + self._steps_that_fit(tile, dataclasses.replace(tile, parts=2))
        parts = min(max_parts, pl.cdiv(tile.max_q_len, tile.queries))
        if parts == 1 or ring >= self._keys_fetched(tile):
            return [short]
        long = self.with_ring(dataclasses.replace(tile, parts=parts, contexts=range(ring + 1, _UNBOUNDED)))
        return [dataclasses.replace(short, contexts=range(ring + 1)), long]

    def _steps_that_fit(self, tile: Tile, grown: Tile) -> int:
        """Return how many times the step from `tile` to `grown` fits the budget."""
        before, after = (vmem_bytes(self.params, each, self.token_bytes) for each in (tile, grown))
        return max(self.budget - before, 0) // (after - before)

    def _keys_fetched(self, tile: Tile) -> int:
        return _keys_fetched(self.params, self.sizes, tile.block_queries, self.dma_tokens)


def _preferred(params: AttentionParams, chip: pltpu.TpuInfo, token_bytes: int) -> list[Tile]:
    overrides = Overrides.of(params)
    decode_keys = min(round_up(pl.cdiv(_DECODE_TILE_BYTES, token_bytes), chip.mxu_column_size), _DECODE_TILE_KEYS)
    prefill_keys = _PREFILL_TILE_KEYS
    if overrides.num_kv_pages_per_block:
        decode_keys = prefill_keys = overrides.num_kv_pages_per_block * params.page_size
    queries = min(round_up(_PREFILL_TILE_ROWS // params.group, SUBLANES), _PREFILL_TILE_QUERIES)
    queries = overrides.num_queries_per_block or queries
    decode = Tile(1, decode_keys, 1, 1)
    if queries <= _FEW_QUERIES:
        return [decode, Tile(queries, prefill_keys, 2, _UNBOUNDED)]
    few = Tile(_FEW_QUERIES, prefill_keys, 2, _FEW_QUERIES)
    return [decode, few, Tile(queries, prefill_keys, _FEW_QUERIES + 1, _UNBOUNDED)]


def _keys_fetched(params: AttentionParams, sizes: Mapping[str, int], queries: int, dma_tokens: int) -> int:
    context = sizes["pages_per_seq"] * params.page_size
    return min(context, (params.sliding_window or context) + (queries - 1) + (dma_tokens - 1))


def _clip(params: AttentionParams, sizes: Mapping[str, int], tiles: list[Tile], dma_tokens: int) -> tuple[Tile, ...]:
    """Shrink or drop tiles that are larger than any batch of the bucket."""
    tokens = sizes["tokens"]

    def clip(tile: Tile) -> Tile:
        queries = min(tile.queries, tokens)
        keys = min(tile.keys, round_up(_keys_fetched(params, sizes, queries, dma_tokens), LANES))
        return Tile(queries, round_up(keys, dma_tokens), tile.min_q_len, min(tile.max_q_len, tokens))

    return tuple(clip(tile) for tile in tiles if tile.min_q_len <= tokens)


def _check_smem(params: AttentionParams, sizes: Mapping[str, int], chip: pltpu.TpuInfo) -> None:
    seqs, pages_per_seq = sizes["seqs"], sizes["pages_per_seq"]
    words = int(chip.smem_capacity_bytes * _SMEM_SHARE) // 4 - 2 * params.q_heads
    # Each sequence has a row of the table, a length and an offset.
    widest = words // seqs - 2
    if widest < 1:
        raise SchemaError("buckets.seqs", f"expected at most {words // 3} to fit scalar memory, found {seqs}")
    if pages_per_seq > widest:
        raise SchemaError(
            "buckets.pages_per_seq",
            f"a table of {seqs} x {pages_per_seq} pages overflows the chip's {chip.smem_capacity_bytes / _MIB:g} MiB "
            f"of scalar memory; use at most {widest}, with a larger page_size, or fewer seqs",
        )


def _shrink_to_fit(params: AttentionParams, tile: Tile, token_bytes: int, dma_tokens: int, limit: int) -> Tile:
    """Halve the tile's queries or keys, whichever frees more and the manifest does not fix, until it fits."""
    overrides = Overrides.of(params)
    while (needed := vmem_bytes(params, tile, token_bytes)) > limit:
        fewer_keys = dataclasses.replace(tile, keys=round_up(round_up(tile.keys // 2, LANES), dma_tokens))
        fewer_queries = dataclasses.replace(tile, queries=round_up(tile.queries // 2, SUBLANES))
        options = {}
        if fewer_keys.keys < tile.keys:
            options["num_kv_pages_per_block"] = fewer_keys
        if tile.queries > SUBLANES:
            options["num_queries_per_block"] = fewer_queries
        keys = sorted(options, key=lambda key: vmem_bytes(params, options[key], token_bytes))
        if open_keys := [key for key in keys if getattr(overrides, key) is None]:
            tile = options[open_keys[0]]
            continue
        last_resort = "page_size" if dma_tokens > LANES else "kv_heads"
        key = keys[0] if keys else "vmem_limit_bytes" if overrides.vmem_limit_bytes else last_resort
        fix = {"vmem_limit_bytes": "raise it", "kv_heads": "shard the heads over more chips"}.get(key, "lower it")
        raise SchemaError(
            key,
            f"a tile of {tile.queries} x {tile.keys} tokens needs {needed / _MIB:.1f} MiB of VMEM, "
            f"and the limit is {limit / _MIB:.1f} MiB; {fix}",
        )
    return tile


def _divide_chunk(tile: Tile, overrides: Overrides) -> Tile:
    """Cut a prefill of `chunk_prefill_size` tokens into equal blocks, so that the last is not mostly padding."""
    chunk = overrides.chunk_prefill_size
    if not chunk or overrides.num_queries_per_block or not tile.min_q_len <= chunk <= tile.max_q_len:
        return tile
    even = round_up(pl.cdiv(chunk, pl.cdiv(chunk, tile.queries)), SUBLANES)
    return dataclasses.replace(tile, queries=min(tile.queries, even))
