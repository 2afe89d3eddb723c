"""How a bucket's work is tiled and split: the defaults, and the knobs that `nojit tune` may turn."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from triton import next_power_of_2

from nojit_aot import ITEMSIZES, CudaArch
from nojit_kernels.attention.params import AttentionParams, PagedParams
from nojit_kernels.attention.triton.capacity import MAX_RANGES_PER_PROGRAM, MAX_TILE_ROWS

# Up to this many tokens, a batch is taken to be mostly decodes.
_DECODE_TOKENS = 512
_FEW_TOKENS, _SHORT_WINDOW = 16, 512
# The fewest rows, and the shortest sum, of a matrix instruction.
MMA_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class Tiling:
    # The warp-specialised loop in `hopper`, and not the one in `portable`.
    hopper: bool
    # A tile's rows are (token, query head) pairs of one KV head.
    tile_rows: int
    programs_per_multiprocessor: int
    # The rest are knobs.
    kv_tokens: int
    stages: int
    # Stream-K ranges for each program, in a batch that also has prefills.
    ranges_per_program: int
    # What a decode's KV tile costs, if a prefill's costs 100. Set low, it leaves decodes to fill the tail.
    decode_percent: int
    # What starting on a decode costs, in KV tiles.
    start_tiles: int
    # For each program of the cache write.
    write_tokens: int


def bucket_tokens(bucket: Mapping[str, int]) -> int:
    return bucket.get("tokens", bucket["seqs"])


def _takes_hopper_loop(params: AttentionParams, arch: CudaArch) -> bool:
    if arch.capability != 90 or params.dtype == "float32":
        return False
    # An fp8 cache takes a fourth warpgroup. ptxas then allows an instruction 128 registers, too few for 256 sums a row.
    if ITEMSIZES[params.cache_dtype] == 1 and params.head_dim > 128:
        return False
    # In the classic cache, each copy must be 16 adjacent bytes, and a warp's tokens on one page.
    if isinstance(params, PagedParams):
        return params.cache_dtype == params.dtype and params.key_pack == 8 and params.page_size % 16 == 0
    return True


def _row_bytes(params: AttentionParams) -> int:
    return int(max(next_power_of_2(params.head_dim), 64) * ITEMSIZES[params.dtype])


def _tiles_and_stages(
    params: AttentionParams, arch: CudaArch, tokens: float
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    row_bytes = _row_bytes(params)
    if not _takes_hopper_loop(params, arch):
        # Compute capability 8.6 runs sm80 cubins, and has no more shared memory than 8.9.
        usual = max(min(64, (16384 if arch.shared_bytes > 200 * 1024 else 8192) // row_bytes), MMA_SIZE)
        return (usual, 2 * usual), (3, 2, 4) if row_bytes <= 512 else (1, 2)
    if ITEMSIZES[params.cache_dtype] == 1:
        return (16384 // row_bytes,), (4, 6, 3)
    # Large tiles keep the matrix units busier. Small ones make short code, which a decode must fetch cold, and waste
    # less at the ends of a short window.
    small = tokens <= (_DECODE_TOKENS if row_bytes == 256 else _FEW_TOKENS)
    small |= (params.sliding_window or math.inf) <= _SHORT_WINDOW
    tiles = (64, 128) if small else (128, 64)
    return (64,) if row_bytes == 512 else tiles, (4, 3, 5)


def knobs(params: AttentionParams, arch: CudaArch, bucket: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """Return each knob's values, the default first."""
    tokens = min(bucket["seqs"], _DECODE_TOKENS) if isinstance(params, PagedParams) else bucket["tokens"]
    tiles, stages = _tiles_and_stages(params, arch, tokens)
    if params.batch_invariant:  # the size of a KV tile is the one knob that changes the bits
        tiles = _tiles_and_stages(params, arch, math.inf)[0][:1]
    return {
        "kv_tokens": tiles,
        "stages": stages,
        "ranges_per_program": (MAX_RANGES_PER_PROGRAM, 2),
        "decode_percent": (60, 40, 80),
        "start_tiles": (2, 1, 3) if ITEMSIZES[params.cache_dtype] == 1 else (1, 0, 2),
        "write_tokens": (1, 4) if tokens <= _DECODE_TOKENS else (4, 2, 8),
    }


def choose_tiling(
    params: AttentionParams, arch: CudaArch, bucket: Mapping[str, int], tuning: Mapping[str, int], step: bool
) -> Tiling:
    """Return the tiling of `bucket`, with the knobs of `tuning`, for a `step`'s layers or for a single call."""
    settings = {knob: tuning.get(knob, values[0]) for knob, values in knobs(params, arch, bucket).items()}
    if _takes_hopper_loop(params, arch):
        return Tiling(hopper=True, tile_rows=MAX_TILE_ROWS, programs_per_multiprocessor=1, **settings)
    rows = max({1024: 16, 512: 32}.get(_row_bytes(params), 64), next_power_of_2(params.group))
    # The registers allow two programs. One that does not fit would hold its share of the work until another has ended.
    fit = arch.programs_that_fit(_shared_bytes(params, rows, settings["kv_tokens"], settings["stages"], step))
    return Tiling(hopper=False, tile_rows=rows, programs_per_multiprocessor=2 if fit >= 2 else 1, **settings)


def _shared_bytes(params: AttentionParams, rows: int, kv_tokens: int, stages: int, step: bool) -> int:
    """Estimate the portable loop's shared memory, since its grid is chosen before it is compiled."""
    decode_rows, dims = (max(next_power_of_2(size), MMA_SIZE) for size in (params.group, params.head_dim))
    kv_tiles = max(2 * (stages - 1), 1) * kv_tokens * dims * ITEMSIZES[params.cache_dtype]
    if isinstance(params, PagedParams) and not step:
        rows = decode_rows
    # The queries and the softmax weights. float32 is held as two tf32 parts.
    operands = rows * (dims + kv_tokens) * (8 if params.dtype == "float32" else 2)
    return int(kv_tiles + operands)
