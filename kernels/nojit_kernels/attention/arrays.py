"""The parts that the attention ops' signatures share."""

import functools
from typing import Any

from nojit_aot import Array, Rule, Scalar, Size, Stage, Stages, Sym, element, expr_of, minimum, symbols
from nojit_kernels.attention.params import LARGEST_SCALE, SMALLEST_SCALE, AttentionParams, ReadonlyParams
from nojit_kernels.attention.triton.capacity import step_shapes


def stages(index_arrays: tuple[str, ...], rows: str) -> Stages[Any]:
    """Declare that `schedule` takes the `index_arrays`. `rows` is the axis that counts the op's queries."""

    @functools.cache
    def declare(params: AttentionParams) -> Stage | None:
        shapes = step_shapes(params, *symbols(f"max_{rows} max_seqs max_pages_per_seq"))
        state = (Array(name, "int32", tuple(map(expr_of, shape))) for name, shape in shapes.items())
        return Stage(index_arrays, tuple(state)) if params.schedule else None

    host = "nojit_kernels.attention.triton.host"
    return Stages(declare, f"{host}:schedule_step", f"{host}:attend_layer")


def query_rows(name: str, params: AttentionParams, rows: str) -> Array:
    """Declare the queries or the output, [rows, q_heads, head_dim]."""
    return Array(name, params.dtype, (rows, params.q_heads, params.head_dim), strided=(0,), split=1)


def page_table(name: str, dtype: str = "int32", flat: bool = False) -> Array:
    """Declare a page table. XLA targets pad it with the bits of -1, which is no page, since 0 is someone's page."""
    no_page = -1 if dtype == "int32" else 2**32 - 1
    return Array(name, dtype, ("seqs", "pages_per_seq"), strided=(0,), align=4, pad=no_page, flat=flat)


def optional_lse(params: AttentionParams, rows: str) -> tuple[Array, ...]:
    return (Array("lse", "float32", (rows, params.q_heads), align=4, split=1),) if params.return_lse else ()


def per_head(name: str, params: AttentionParams, flag: str) -> Array:
    """Declare an array with a number for each query head, which is passed only if the manifest sets `flag`."""
    return Array(
        name, "float32", (params.q_heads,), align=4, disabled_by=None if getattr(params, flag) else flag, split=0
    )


def scales(params: AttentionParams) -> tuple[Scalar, ...]:
    defaults = {"k_scale": params.k_scale, "v_scale": params.v_scale}
    if isinstance(params, ReadonlyParams):
        defaults["q_scale"] = params.q_scale or 0.0  # which leaves the queries as they are
    return tuple(Scalar(name, "float32", value, SMALLEST_SCALE, LARGEST_SCALE) for name, value in defaults.items())


def ragged_rules(params: AttentionParams, live: Sym, starts: str, table: str) -> tuple[Rule, ...]:
    """Return the checks of the first `live` sequences. `starts` names the query offsets and `table` the page table."""
    (seq,) = symbols("seq")
    start = element(starts, seq)
    return (
        Rule(starts, 0, 0, "tokens", "a row of the queries", where=live.expr),
        Rule(starts, (seq + 1).expr, start.expr, "tokens", "offsets ascend within the queries", {"seq": live.expr}),
        *table_rules(params, live, element(starts, seq + 1) - start, "kv_lens", table),
    )


def table_rules(params: AttentionParams, live: Sym, q_len: Size, lengths: str, table: str) -> tuple[Rule, ...]:
    """Return the checks of the arrays named `lengths` and `table`, for `live` sequences with `q_len` queries."""
    seq, page, pages_per_seq, num_pages = symbols("seq page pages_per_seq num_pages")
    kv_len = element(lengths, seq)
    in_use = (page * params.page_size < kv_len) * minimum(q_len, 1)
    if params.sliding_window:
        in_use *= (page + 1) * params.page_size > kv_len - q_len - params.sliding_window + 1
    each_seq = {"seq": live.expr}
    return (
        Rule(
            lengths,
            "seq",
            expr_of(q_len),
            (pages_per_seq * params.page_size).expr,
            "a length counts the new tokens and must fit the table, or be 0",
            each_seq,
            where=kv_len.expr,
        ),
        Rule(
            table,
            (seq * pages_per_seq + page).expr,
            0,
            (num_pages - 1).expr,
            "a page of the cache",
            each_seq | {"page": "pages_per_seq"},
            where=in_use.expr,
        ),
    )
