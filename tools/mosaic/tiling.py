"""The tiling rules of Pallas's TPU documentation, applied to DMAs, which the layout passes leave unchecked.

The last two dimensions of an array are stored in tiles of 8 x 128. A DMA may cut the others anywhere. JAX checks block
shapes against the same rules when it exports a kernel.
"""

import math
from collections.abc import Iterator
from typing import Any

from tools.mosaic.dialect import DESERIALIZE, constant, ir, operations, producer, transform

SUBLANES, LANES = 8, 128


def broken_rules(kernel: bytes) -> list[str]:
    module = transform(kernel, [DESERIALIZE])
    copies = [op for op in operations(module.operation) if op.name == "tpu.enqueue_dma"]
    sides = [value for op in copies for value in op.operands if "semaphore" not in str(value.type)]
    return sorted({problem for side in sides for problem in _problems(side)})


def _problems(view: Any) -> Iterator[str]:
    """Check each slice from a DMA's source or target back to the array that it is part of."""
    if not isinstance(view.type, ir.MemRefType):
        return
    source = producer(view)
    if source is not None and source.name == "tpu.memref_slice":
        yield from _slice_problems(source)
    if source is not None and source.name.startswith("tpu.memref_"):
        yield from _problems(source.operands[0])


def _slice_problems(op: Any) -> Iterator[str]:
    whole, part = op.operands[0].type, op.result.type
    for axis, tile in zip(reversed(range(whole.rank)), (LANES, SUBLANES), strict=False):
        size, start = part.shape[axis], op.operands[1 + axis]
        where = f"axis {axis} of {whole}"
        if part.is_dynamic_dim(axis):
            yield f"{where}: expected a multiple of {tile}, found a size that is known only at run time"
        elif size % tile and not (tile == SUBLANES and size == whole.shape[axis] and _is_small_tile(size, whole)):
            yield f"{where}: expected a multiple of {tile}, found a slice of {size}"
        elif _known_factor(start) % tile:
            yield f"{where}: the slice is not known to start at a multiple of {tile}"


def _is_small_tile(rows: int, array: Any) -> bool:
    """An array of fewer than 8 rows is stored in tiles of 1, 2 or 4 rows that fill 32-bit words."""
    return SUBLANES % rows == 0 and rows * array.element_type.width >= 32


def _known_factor(value: Any) -> int:
    """Return a number that is known to divide `value`, or 0 if the value is 0."""
    source = producer(value)
    match source and source.name:
        case "arith.constant":
            return constant(value) or 0
        case "tpu.assume_multiple":
            return int(source.attributes["multiple"].value)
        case "arith.muli":
            return math.prod(map(_known_factor, source.operands))
        case "arith.addi" | "arith.subi":
            return math.gcd(*map(_known_factor, source.operands))
    return 1
