"""The entry of the attention kernel. It gathers the arguments, and the architecture's own loop does the rest."""

import triton
import triton.language as tl
from triton.experimental import gluon

from nojit_kernels.attention.triton.merge import Partials
from nojit_kernels.attention.triton.tiles import Cache, Pages, Queries, Results
from nojit_kernels.common.triton.launch import aligned_stride


@triton.jit
def _elements(stride: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return tl.cast(stride, tl.int64) * config.layout.stride_unit


def attend(
    query_start: tl.tensor,  # [tokens, q_heads, head_dim]
    keys: tl.tensor,  # these two are as in `CacheArguments`
    vals: tl.tensor,
    tables: tl.tensor,  # [seqs, pages_per_seq]
    sink: tl.tensor,  # [q_heads]
    slopes: tl.tensor,  # [q_heads]
    out: tl.tensor,  # [tokens, q_heads, head_dim]
    lse: tl.tensor,  # [tokens, q_heads]
    work: tl.tensor,  # [1 + records, RECORD]
    tokens: tl.tensor,  # a step's [max_tokens, TOKEN_RECORD]
    partials: Partials,
    key_page: tl.tensor,  # these six are `CacheArguments.strides`
    key_slot: tl.tensor,
    key_head: tl.tensor,
    value_page: tl.tensor,
    value_slot: tl.tensor,
    value_head: tl.tensor,
    value_offset: tl.int32,  # as a constant, it would make ptxas keep every key's address for its value
    query_stride: tl.int32,
    table_stride: tl.int32,
    out_stride: tl.int32,
    num_pages: tl.int32,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    q_scale: tl.tensor,
    loop: tl.constexpr,
    config: tl.constexpr,
) -> None:
    score_scale = config.softmax_scale * k_scale * tl.where(q_scale > 0, q_scale, 1.0)
    queries = Queries(query_start, aligned_stride(query_stride, query_start), q_scale, score_scale, slopes, tokens)
    key_pages = Pages(keys, _elements(key_page, config), _elements(key_slot, config), _elements(key_head, config))
    value_pages = Pages(
        vals + value_offset, _elements(value_page, config), _elements(value_slot, config), _elements(value_head, config)
    )
    cache = Cache(key_pages, value_pages, num_pages, tables, table_stride)
    loop(work, queries, cache, Results(out, aligned_stride(out_stride, out), v_scale, lse, sink), partials, config)


_VARYING = [
    "tables", "sink", "slopes", "lse", "key_page", "key_slot", "key_head", "value_page", "value_slot", "value_head",
    "query_stride", "table_stride", "out_stride", "num_pages",
]  # fmt: skip
attend_triton = triton.jit(attend, do_not_specialize=_VARYING)
attend_gluon = gluon.jit(attend, do_not_specialize=_VARYING)
