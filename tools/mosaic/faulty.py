"""Kernels that a TPU cannot run. A check that passes one of them is itself broken."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

ARGUMENT = jax.ShapeDtypeStruct((32, 256), jnp.float32)


def strided_wide_rows(array: jax.Array) -> Any:
    """Load rows of 256 lanes with a stride, which needs exactly 128."""

    def kernel(source: Any, target: Any) -> None:
        target[...] = source[::2]

    return pl.pallas_call(kernel, out_shape=ARGUMENT.update(shape=(16, 256)))(array)


def copy_of(window: Callable[[], tuple[Any, Any]]) -> Callable[[jax.Array], Any]:
    def kernel(source: Any, target: Any) -> None:
        pltpu.sync_copy(source.at[window()], target.at[window()])

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(kernel, out_shape=ARGUMENT, grid=(2,), in_specs=[anywhere], out_specs=anywhere)


def ragged_block(array: jax.Array) -> Any:
    def kernel(source: Any, target: Any) -> None:
        target[...] = source[...]

    block = pl.BlockSpec((4, 256), lambda step: (step, 0))
    return pl.pallas_call(kernel, out_shape=ARGUMENT, grid=(8,), in_specs=[block], out_specs=block)(array)


# Each kernel, and the text that its error must contain.
KERNELS = {
    "a strided load of 256 lanes": (strided_wide_rows, "last dim size is not 128"),
    "a DMA of 3 rows": (copy_of(lambda: (pl.ds(0, 3), slice(None))), "expected a multiple of 8"),
    "a block of 4 rows": (ragged_block, "divisible by 8 and 128"),
}
