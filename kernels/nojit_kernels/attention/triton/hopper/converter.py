"""The warpgroup that widens the tiles of an fp8 cache. Multiplying in fp8 would round the weights to 4 bits."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from nojit_kernels.attention.triton.hopper.channels import (
    Channels,
    Ring,
    arrive,
    await_filled,
    await_freed,
    await_item,
    read_split,
    tile_range,
)
from nojit_kernels.attention.triton.quantize import dequantize
from nojit_kernels.attention.triton.work import NO_ITEM


@gluon.jit
def _widen(source: Ring, target: Ring, count: gl.tensor, config: gl.constexpr) -> None:
    across: gl.constexpr = config.dim_block // 8
    source_stage = await_filled(source, count)
    stored = source.tiles.index(source_stage).load(gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0]))
    target_stage = await_freed(target, count)
    target.tiles.index(target_stage).store(dequantize(stored, target.tiles.dtype, config))
    fence_async_shared()
    arrive(target.filled, target_stage)
    arrive(source.freed, source_stage)


@gluon.jit
def convert(channels: Channels, config: gl.constexpr) -> None:
    items, tiles = 0, 0
    while await_item(channels, items) != NO_ITEM:
        first, last = tile_range(read_split(channels, items), config)
        arrive(channels.queries.freed, 0)
        for _ in range(last - first + 1):
            _widen(channels.stored_keys, channels.keys, tiles, config)
            _widen(channels.stored_vals, channels.vals, tiles, config)
            tiles += 1
        items += 1
    arrive(channels.queries.freed, 0)
