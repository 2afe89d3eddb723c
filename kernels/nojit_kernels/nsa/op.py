"""`nsa_block_mask`: turn each query's list of blocks into a flag for every block."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nojit_aot import ITEMSIZES, Array, Op, Scalar, SchemaError, Signature, Target, symbols
from nojit_kernels.common.exact import compare_bits
from nojit_kernels.nsa.params import NsaParams

# The (token, head) rows of one batch entry. This keeps a row's index within int32.
MAX_ROWS = 2**30


def signature(params: NsaParams) -> Signature:
    (max_seqlen,) = symbols("max_seqlen")
    rows, align = ("batch", "tokens", params.heads), ITEMSIZES[params.index_dtype]
    arrays = [Array("block_indices", params.index_dtype, (*rows, params.selected), (0, 1, 2, 3), align)]
    scalars = [Scalar("max_seqlen", "int32", "tokens", 0, "tokens")]
    if params.per_token_counts:
        arrays.append(Array("block_counts", params.index_dtype, rows, (0, 1, 2), align))
    else:
        scalars.insert(0, Scalar("block_counts", "int32"))
    blocks = (max_seqlen + (params.block_size - 1)) // params.block_size
    return Signature(tuple(arrays), (Array("out", "bool", (*rows, blocks.expr)),), tuple(scalars))


def reference(
    params: NsaParams, *, block_indices: NDArray[Any], block_counts: NDArray[Any] | int, max_seqlen: int
) -> tuple[NDArray[Any]]:
    blocks = -(-max_seqlen // params.block_size)
    mask = np.zeros((*block_indices.shape[:3], blocks), bool)
    token = np.arange(block_indices.shape[1])[:, None, None]
    is_counted = np.arange(params.selected) < np.asarray(block_counts)[..., None]
    is_visible = (block_indices >= 0) & (block_indices < blocks) & (block_indices <= token // params.block_size)
    where = np.nonzero(is_counted & is_visible)
    mask[*where[:3], block_indices[where]] = True
    return (mask,)


def example(params: NsaParams, sizes: Mapping[str, int], rng: np.random.Generator) -> dict[str, Any]:
    """Return random arguments of these `sizes`. Ids repeat, and some are negative, in the future or out of range."""
    rows, tokens = (sizes["batch"], sizes["tokens"], params.heads), sizes["tokens"]
    ids = rng.integers(-1, tokens // params.block_size + 3, (*rows, params.selected))
    counts = rng.integers(0, params.selected + 2, rows).astype(params.index_dtype)
    return {
        "block_indices": ids.astype(params.index_dtype),
        "block_counts": counts if params.per_token_counts else int(rng.integers(1, params.selected + 1)),
        "max_seqlen": int(rng.integers(tokens // 2, tokens + 1)) if rng.integers(2) else None,
    }


def check(params: NsaParams, target: Target, sizes: Mapping[str, int]) -> None:
    if sizes["tokens"] * params.heads > MAX_ROWS:
        raise SchemaError("buckets.tokens", f"expected at most {MAX_ROWS // params.heads}, found {sizes['tokens']}")


OP = Op(
    params=NsaParams,
    sources=("nojit_kernels",),
    axes=("batch", "tokens"),
    signature=signature,
    reference=reference,
    example=example,
    compare=compare_bits,
    cuda="nojit_kernels.nsa.triton.host:nsa_block_mask",
    xla="nojit_kernels.nsa.xla:nsa_block_mask",
    check=check,
)
