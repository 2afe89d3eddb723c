"""`ragged_paged_attention_readonly`: attend over a cache that is already written, with keys and values apart."""

import functools

from nojit_aot import Array, Op, Rule, Signature, element, symbols
from nojit_kernels.attention import accuracy, arrays, reference
from nojit_kernels.attention.pallas import fits_tpu
from nojit_kernels.attention.params import ReadonlyParams
from nojit_kernels.attention.testing.batches import example
from nojit_kernels.attention.triton import TUNER


@functools.cache
def signature(params: ReadonlyParams) -> Signature:
    (seqs,) = symbols("seqs")
    pages_shape = ("num_pages", params.page_size, params.kv_heads, params.head_dim)
    return Signature(
        arrays=(
            arrays.query_rows("q", params, "tokens"),
            Array("k_pages", params.cache_dtype, pages_shape, strided=(0, 1, 2), split=2),
            Array("v_pages", params.cache_dtype, pages_shape, strided=(0, 1, 2), split=2),
            Array("kv_lens", "int32", ("seqs",), align=4),
            arrays.page_table("page_indices"),
            Array("cu_q_lens", "int32", ((seqs + 1).expr,), align=4),
            Array("num_seqs", "int32", (1,), align=4),
            arrays.per_head("attention_sink", params, flag="attention_sink"),
        ),
        scalars=arrays.scales(params),
        results=(arrays.query_rows("out", params, "tokens"), *arrays.optional_lse(params, "tokens")),
        rules=(
            Rule("num_seqs", 0, 0, "seqs", "the live sequences must fit kv_lens"),
            *arrays.ragged_rules(params, element("num_seqs", 0), "cu_q_lens", "page_indices"),
        ),
    )


OP = Op(
    params=ReadonlyParams,
    sources=("nojit_kernels",),
    axes=("tokens", "seqs", "pages_per_seq"),
    static_sizes=("num_pages",),
    signature=signature,
    shard=ReadonlyParams.shard,
    reference=reference.ragged_paged_attention_readonly,
    example=example,
    compare=accuracy.compare,
    cuda="nojit_kernels.attention.triton.host:attend_once",
    xla="nojit_kernels.attention.pallas.readonly:ragged_paged_attention_readonly",
    check=fits_tpu("nojit_kernels.attention.pallas.readonly:tiling_for"),
    tuner=TUNER,
    stages=arrays.stages(("kv_lens", "page_indices", "cu_q_lens", "num_seqs"), rows="tokens"),
)
