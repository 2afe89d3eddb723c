"""Attend to queued splits on sm90, in Gluon, with warpgroups that each have one role.

The producer takes items and copies their queries, keys and values to shared memory. It runs ahead across the end of
an item, so memory stays busy through a batch of short decodes. Two consumers take 64 rows each, and one's softmax
runs while the matrix units work for the other. Over an fp8 cache, a converter stands between them and the producer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nojit_kernels.attention.triton.hopper.channels import has_small_heads, open_channels
from nojit_kernels.attention.triton.hopper.consumer import consume
from nojit_kernels.attention.triton.hopper.converter import convert
from nojit_kernels.attention.triton.hopper.producer import produce
from nojit_kernels.attention.triton.merge import Partials
from nojit_kernels.attention.triton.tiles import Cache, Queries, Results


@gluon.jit
def attend_hopper(
    work: gl.tensor, queries: Queries, cache: Cache, results: Results, partials: Partials, config: gl.constexpr
) -> None:
    """Start the warpgroups. Their registers per thread add up to 512, and the first consumer gets the rest."""
    channels = open_channels(queries.start.dtype.element_ty, config)
    if config.fp8:
        gl.warp_specialize(
            [
                (consume, (channels, queries, results, partials, gl.constexpr(0), config)),
                (consume, (channels, queries, results, partials, gl.constexpr(1), config)),
                (produce, (work, channels, queries, cache, config)),
                (convert, (channels, config)),
            ],
            [4, 4, 4],
            [208, 40, 56],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (channels, queries, results, partials, gl.constexpr(0), config)),
                (consume, (channels, queries, results, partials, gl.constexpr(1), config)),
                (produce, (work, channels, queries, cache, config)),
            ],
            [4, 4],
            [232, 40] if has_small_heads(config.dim_block) else [224, 56],
        )
