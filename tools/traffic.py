"""Count the bytes that a kernel's DMAs move, by running a TPU's schedule on the CPU."""

import collections
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.experimental import pallas as pl

from nojit_kernels.attention.pallas.machine import Int, Machine, Ref, Rows
from nojit_kernels.attention.pallas.ragged import write_and_attend
from nojit_kernels.attention.pallas.tiles import Tiling
from nojit_kernels.attention.params import RaggedParams


@dataclass(frozen=True)
class _CountingMachine(Machine):
    moved: collections.Counter[str] = field(default_factory=collections.Counter)

    def start_copy(self, source: Rows, target: Rows, count: Int, semaphore: Ref) -> None:
        route = " to ".join(
            "HBM" if jax.typeof(side.ref).memory_space == pl.ANY else "VMEM" for side in (source, target)
        )
        row_bytes = math.prod(source.ref.shape[len(source.outer) + 1 :]) * source.ref.dtype.itemsize
        jax.debug.callback(lambda rows: self.moved.update({route: int(rows) * row_bytes}), count)
        super().start_copy(source, target, count, semaphore)


def bytes_moved(params: RaggedParams, tiling: Tiling, arguments: dict[str, Any]) -> dict[str, int]:
    """Run the kernel on `arguments`, and return the bytes moved on each route, such as "HBM to VMEM"."""
    machine = _CountingMachine(chip="", interpret=True)
    jax.block_until_ready(jax.jit(functools.partial(write_and_attend, machine, params, tiling))(**arguments))
    jax.effects_barrier()
    return dict(machine.moved)
