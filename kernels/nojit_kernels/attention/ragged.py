"""`ragged_paged_attention`: write the new keys and values into the paged cache, then attend."""

import functools

from nojit_aot import Array, Op, Rule, Signature, element, symbols
from nojit_kernels.attention import accuracy, arrays, reference
from nojit_kernels.attention.pallas import fits_tpu
from nojit_kernels.attention.params import RaggedParams
from nojit_kernels.attention.testing.batches import example
from nojit_kernels.attention.triton import TUNER


@functools.cache
def signature(params: RaggedParams) -> Signature:
    (seqs,) = symbols("seqs")
    live = element("distribution", 2)
    kv_shape = ("tokens", params.kv_heads, params.head_dim)
    kv_cache = Array("kv_cache", params.cache_dtype, ("num_pages", params.page_size, *params.slot_shape), split=2)
    return Signature(
        arrays=(
            arrays.query_rows("queries", params, "tokens"),
            Array("keys", params.new_kv_dtype, kv_shape, strided=(0,), split=1),
            Array("values", params.new_kv_dtype, kv_shape, strided=(0,), split=1),
            kv_cache,
            Array("kv_lens", "int32", ("seqs",), align=4),
            arrays.page_table("block_tables", flat=True),
            Array("query_start_loc", "int32", ((seqs + 1).expr,), align=4),
            Array("distribution", "int32", (3,), align=4),
            arrays.per_head("attention_sink", params, flag="attention_sink"),
        ),
        scalars=arrays.scales(params),
        results=(arrays.query_rows("out", params, "tokens"), kv_cache, *arrays.optional_lse(params, "tokens")),
        rules=(
            Rule("distribution", 2, 0, "seqs", "the live sequences must fit kv_lens"),
            Rule("distribution", 1, 0, live.expr, "the prefills must end within the live sequences"),
            Rule("distribution", 0, 0, element("distribution", 1).expr, "the decodes come before the prefills"),
            *arrays.ragged_rules(params, live, "query_start_loc", "block_tables"),
        ),
    )


OP = Op(
    params=RaggedParams,
    sources=("nojit_kernels",),
    axes=("tokens", "seqs", "pages_per_seq"),
    static_sizes=("num_pages",),
    signature=signature,
    shard=RaggedParams.shard,
    reference=reference.ragged_paged_attention,
    example=example,
    compare=accuracy.compare,
    cuda="nojit_kernels.attention.triton.host:attend_once",
    xla="nojit_kernels.attention.pallas.ragged:ragged_paged_attention",
    check=fits_tpu("nojit_kernels.attention.pallas.ragged:tiling_for"),
    tuner=TUNER,
    stages=arrays.stages(("kv_lens", "block_tables", "query_start_loc", "distribution"), rows="tokens"),
)
