"""The specification of the two ops, in NumPy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nojit_kernels.candidates.params import CandidateParams

Array = NDArray[Any]


def _bounds(params: CandidateParams, rows: int, row_ks: Array | None, row_ke: Array) -> Iterator[tuple[int, int, int]]:
    for row in range(rows):
        at = row // params.row_repeat
        yield row, 0 if row_ks is None else max(int(row_ks[at]), 0), max(int(row_ke[at]), 0)


def select_candidate_blocks(
    params: CandidateParams, *, logits: Array, row_ks: Array | None, row_ke: Array
) -> tuple[Array]:
    (rows, width), size = logits.shape, params.block_size
    blocks = -(-width // size)
    out = np.full((rows, params.topk_blocks), -1, np.int32)
    for row, start, end in _bounds(params, rows, row_ks, row_ke):
        live = logits[row, start:end]
        columns = np.full(blocks * size, -np.inf, np.float32)
        columns[: len(live)] = live
        scores = columns.reshape(blocks, size).max(axis=1)
        is_newest = (np.arange(blocks) == (end - start - 1) // size) & (end > start)
        # The last key is the primary one, and the sort is stable.
        ranked = np.lexsort((-scores, ~np.isnan(scores), ~is_newest))
        chosen = ranked[(is_newest | (scores != -np.inf))[ranked]][: params.topk_blocks]
        out[row, : len(chosen)] = np.sort(chosen)
    return (out,)


def apply_candidate_mask(
    params: CandidateParams, *, logits: Array, row_ks: Array | None, row_ke: Array, candidate_blocks: Array
) -> tuple[Array]:
    rows, width = logits.shape
    masked = np.full_like(logits, -np.inf)
    for row, start, end in _bounds(params, rows, row_ks, row_ke):
        if start < min(end, width):
            ids = candidate_blocks[row][candidate_blocks[row] >= 0].astype(np.int64)
            columns = start + ids[:, None] * params.block_size + np.arange(params.block_size)
            kept = np.minimum(columns, width - 1)
            kept = kept[kept < min(end, width)]
            masked[row, kept] = logits[row, kept]
    return (masked,)
