"""`paged_attention`: one query for each sequence, over the classic vLLM cache."""

import functools

from nojit_aot import Array, Op, Signature, symbols
from nojit_kernels.attention import accuracy, arrays, reference
from nojit_kernels.attention.pallas import fits_tpu
from nojit_kernels.attention.params import PagedParams
from nojit_kernels.attention.testing.batches import example
from nojit_kernels.attention.triton import TUNER


@functools.cache
def signature(params: PagedParams) -> Signature:
    (seqs,) = symbols("seqs")
    k_shape = ("num_pages", params.kv_heads, params.head_dim // params.key_pack, params.page_size, params.key_pack)
    is_scaled = params.kv_dtype is not None or (params.k_scale, params.v_scale) != (1, 1)
    return Signature(
        arrays=(
            arrays.query_rows("q", params, "seqs"),
            Array("k_cache", params.cache_dtype, k_shape, split=1),
            Array(
                "v_cache",
                params.cache_dtype,
                ("num_pages", params.kv_heads, params.head_dim, params.page_size),
                split=1,
            ),
            arrays.page_table("block_tables", params.index_dtype),
            Array("context_lens", params.index_dtype, ("seqs",), align=4),
            arrays.per_head("alibi_slopes", params, flag="alibi"),
        ),
        # Only a scaled cache has scales, so that a call on any other can pass `out` by position, after the arrays.
        scalars=arrays.scales(params) if is_scaled else (),
        results=(arrays.query_rows("out", params, "seqs"), *arrays.optional_lse(params, "seqs")),
        rules=arrays.table_rules(params, seqs, 1, "context_lens", "block_tables"),
    )


OP = Op(
    params=PagedParams,
    sources=("nojit_kernels",),
    axes=("seqs", "pages_per_seq"),
    static_sizes=("num_pages",),
    signature=signature,
    shard=PagedParams.shard,
    reference=reference.paged_attention,
    example=example,
    compare=accuracy.compare,
    cuda="nojit_kernels.attention.triton.host:attend_once",
    xla="nojit_kernels.attention.pallas.paged:paged_attention",
    check=fits_tpu("nojit_kernels.attention.pallas.paged:tiling_for"),
    tuner=TUNER,
    stages=arrays.stages(("block_tables", "context_lens"), rows="seqs"),
)
