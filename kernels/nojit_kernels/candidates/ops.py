"""The declarations of `select_candidate_blocks` and `apply_candidate_mask`."""

from collections.abc import Mapping

from nojit_aot import ITEMSIZES, Array, Expr, Op, Rule, SchemaError, Signature, Target, symbols
from nojit_kernels.candidates import examples, reference
from nojit_kernels.candidates.params import MAX_WIDTH, CandidateParams
from nojit_kernels.common.exact import compare_bits


def select_signature(params: CandidateParams) -> Signature:
    return _signature(params, (), _ids(params, "out"))


def mask_signature(params: CandidateParams) -> Signature:
    return _signature(params, (_ids(params, "candidate_blocks"),), _logits(params))


def _signature(params: CandidateParams, more: tuple[Array, ...], result: Array) -> Signature:
    (rows,) = symbols("rows")
    bounds = ((rows + (params.row_repeat - 1)) // params.row_repeat).expr
    starts = _any_layout("row_ks", params.index_dtype, (bounds,), None if params.row_starts else "row_starts")
    largest = 2 ** (8 * ITEMSIZES[params.index_dtype] - 1) - 1
    return Signature(
        arrays=(_logits(params), starts, _any_layout("row_ke", params.index_dtype, (bounds,)), *more),
        results=(result,),
        rules=(Rule("row_ks", "row", 0, largest, "a column", {"row": bounds}),) if params.row_starts else (),
        unpadded=("width",),
    )


def _logits(params: CandidateParams) -> Array:
    return _any_layout("logits", params.dtype, ("rows", "width"))


def _ids(params: CandidateParams, name: str) -> Array:
    return _any_layout(name, "int32", ("rows", params.topk_blocks))


def _any_layout(name: str, dtype: str, shape: tuple[Expr, ...], disabled_by: str | None = None) -> Array:
    return Array(name, dtype, shape, tuple(range(len(shape))), ITEMSIZES[dtype], disabled_by=disabled_by)


def check(params: CandidateParams, target: Target, sizes: Mapping[str, int]) -> None:
    if sizes["width"] > MAX_WIDTH:
        raise SchemaError("buckets.width", f"expected at most {MAX_WIDTH} columns, found {sizes['width']}")


SELECT = Op(
    params=CandidateParams,
    sources=("nojit_kernels",),
    axes=("rows", "width"),
    signature=select_signature,
    reference=reference.select_candidate_blocks,
    example=examples.select_example,
    compare=compare_bits,
    cuda="nojit_kernels.candidates.triton.host:select_candidate_blocks",
    xla="nojit_kernels.candidates.xla:select_candidate_blocks",
    check=check,
)

MASK = Op(
    params=CandidateParams,
    sources=("nojit_kernels",),
    axes=("rows", "width"),
    signature=mask_signature,
    reference=reference.apply_candidate_mask,
    example=examples.mask_example,
    compare=compare_bits,
    cuda="nojit_kernels.candidates.triton.host:apply_candidate_mask",
    xla="nojit_kernels.candidates.xla:apply_candidate_mask",
    check=check,
)
