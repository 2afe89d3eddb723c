"""List the partial rows of each token of a step, for `finish` to merge."""

import triton
import triton.language as tl

from nojit_kernels.attention.triton.work import (
    FIRST_LISTED,
    LISTED_ROW_COUNT,
    MERGE_COUNT,
    MERGED_TOKEN,
    PARTIAL_TILE_COUNT,
    ROW_COUNT,
    SHARED,
    TOKEN_RECORD,
    Split,
    load_splits,
)

_TILE_BLOCK, _ROW_BLOCK = tl.constexpr(256), tl.constexpr(128)


@triton.jit
def _offset_in(split: Split, token: tl.tensor, sorted_place: tl.tensor) -> tl.tensor:
    return tl.where(split.kind == SHARED, sorted_place, token) - split.first_token


@triton.jit
def _find_tiles(
    work: tl.tensor,
    partial_tiles: tl.tensor,
    token: tl.tensor,
    sorted_place: tl.tensor,
    kv_limit: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of the token's tiles whose keys begin before `kv_limit`, count the splits, and find the record of the last."""
    splits, last = tl.zeros([_TILE_BLOCK], tl.int32), tl.zeros([_TILE_BLOCK], tl.int64)
    tile_count = tl.load(work + PARTIAL_TILE_COUNT)
    for first in range(0, tile_count, _TILE_BLOCK):
        index = first + tl.arange(0, _TILE_BLOCK)
        record = tl.load(partial_tiles + tl.minimum(index, tile_count - 1))
        split = load_splits(work, record, config)
        offset = _offset_in(split, token, sorted_place)
        holds = (index < tile_count) & (offset >= 0) & (offset < split.token_count) & (split.kv_begin < kv_limit)
        splits += tl.where(holds, split.num_splits, 0)
        last = tl.maximum(last, tl.where(holds, split.kv_begin.to(tl.int64) << 32 | record, 0))
    return tl.sum(splits), tl.max(last).to(tl.int32)


@triton.jit
def list_partial_rows(
    token: tl.tensor,
    sorted_place: tl.tensor,  # negative if it shares nothing
    has_sequence: tl.tensor,
    work: tl.tensor,
    tokens: tl.tensor,  # [tokens, TOKEN_RECORD]
    partial_tiles: tl.tensor,  # [records]
    listed_rows: tl.tensor,  # [partial rows]
    config: tl.constexpr,
) -> None:
    """List the token's rows from its last keys to its first. A token of no sequence gets an empty list."""
    remaining, record = _find_tiles(work, partial_tiles, token, sorted_place, 2**31 - 1, config)
    if (remaining > 0) | ~has_sequence:
        # Where a list lies depends on the order in which programs arrive. What it holds does not.
        merge = tokens + tl.atomic_add(work + MERGE_COUNT, 1, sem="relaxed") * TOKEN_RECORD
        listed = tl.atomic_add(work + LISTED_ROW_COUNT, remaining, sem="relaxed")
        tl.store(merge + MERGED_TOKEN, token)
        tl.store(merge + FIRST_LISTED, listed)
        tl.store(merge + ROW_COUNT, remaining)
        while remaining > 0:
            split = load_splits(work, record, config)
            first_row = split.first_row + _offset_in(split, token, sorted_place)
            for first in range(0, split.num_splits, _ROW_BLOCK):
                number = first + tl.arange(0, _ROW_BLOCK)
                entry = listed_rows + listed + (split.num_splits - 1 - number)
                tl.store(entry, first_row + number * split.token_count, number < split.num_splits)
            listed += split.num_splits
            remaining -= split.num_splits
            if remaining > 0:
                # Only overlapping sequences, which `check=True` refuses, make the counts differ.
                found, record = _find_tiles(work, partial_tiles, token, sorted_place, split.kv_begin, config)
                if found != remaining:
                    tl.store(merge + ROW_COUNT, 0)
                    remaining = 0
