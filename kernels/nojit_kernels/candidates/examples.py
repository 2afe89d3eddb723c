"""Random arguments with the corner cases: ties, NaN, infinities, empty rows and bounds past the width."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nojit_kernels.candidates.params import CandidateParams

_SPECIAL_VALUES = (np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40)


def select_example(params: CandidateParams, sizes: Mapping[str, int], rng: np.random.Generator) -> dict[str, Any]:
    import ml_dtypes  # noqa: F401 (gives NumPy the name bfloat16; late, since it is slow to import)

    rows, width = sizes["rows"], sizes["width"]
    logits = rng.standard_normal((rows, width), np.float32)
    logits[1::4] = np.round(logits[1::4])
    logits[2::4] -= 4
    if logits.size:
        count = 1 + logits.size // (64 * params.block_size)
        logits.flat[rng.integers(logits.size, size=count)] = rng.choice(_SPECIAL_VALUES, count)
    return {"logits": logits.astype(params.dtype, copy=False), **_bounds(params, rows, width, rng)}


def mask_example(params: CandidateParams, sizes: Mapping[str, int], rng: np.random.Generator) -> dict[str, Any]:
    blocks = sizes["width"] // params.block_size
    ids = rng.integers(-1 - blocks // 8, blocks + 2, (sizes["rows"], params.topk_blocks), np.int32)
    return select_example(params, sizes, rng) | {"candidate_blocks": ids}


def _bounds(params: CandidateParams, rows: int, width: int, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
    count = -(-rows // params.row_repeat)
    ends = rng.integers(width + width // 8 + 2, size=count)
    ends[::3] = width
    bounds = {"row_ke": ends}
    if params.row_starts:
        bounds["row_ks"] = rng.integers(width // 4 + 2, size=count)
    return {name: bound.astype(params.index_dtype) for name, bound in bounds.items()}
