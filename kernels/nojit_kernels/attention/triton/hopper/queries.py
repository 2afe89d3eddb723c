"""Make a consumer's queries ready for the matrix units."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from nojit_kernels.attention.triton.hopper.channels import (
    CONSUMER_ROWS,
    Channels,
    arrive,
    barrier,
    has_small_heads,
    mma_layout,
    row_layout,
)
from nojit_kernels.attention.triton.tiles import Queries, round_queries


@gluon.jit
def _fit_float16(rows: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Scale each row into float16, and return its power of two. Values within 2^28 of its largest stay exact."""
    rows = rows.to(gl.float32)
    exponent = gl.maximum((gl.max(gl.abs(rows), axis=1).to(gl.int32, bitcast=True) >> 23) - 14, 1)  # with its bias
    inverse = ((2 * 127 - exponent) << 23).to(gl.float32, bitcast=True)
    return (rows * inverse[:, None]).to(gl.float16), (exponent << 23).to(gl.float32, bitcast=True)


@gluon.jit
def take_queries(
    channels: Channels, queries: Queries, consumer: gl.constexpr, config: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Return the queries, and the scale of their scores.

    They are in registers where there is room, which spares shared memory's bandwidth and frees the tile for the next.
    """
    tile = channels.queries.tiles.index(consumer)
    if queries.q_scale > 0:
        layout: gl.constexpr = row_layout(16, config.dim_block)
        for first in gl.static_range(0, CONSUMER_ROWS, 16):
            part = tile.slice(first, 16)
            part.store(round_queries(part.load(layout), queries, config))
        fence_async_shared()
        barrier()
    operand, scale = tile, queries.score_scale
    if has_small_heads(config.dim_block):
        scores: gl.constexpr = mma_layout(config.kv_tokens)
        operand = tile.load(scores)
        arrive(channels.queries.freed, 0)
        if tile.dtype != channels.keys.tiles.dtype:
            operand, unit = _fit_float16(operand)
            scale *= unit
        operand = gl.convert_layout(operand, gl.DotOperandLayout(0, scores, 2), assert_trivial=True)
    return operand, scale
