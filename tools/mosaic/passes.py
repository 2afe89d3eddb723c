"""Lay out the kernels on standard input, and print a JSON line for each. This runs in the old interpreter."""

import collections
import json
import sys
from typing import Any

from tools.mosaic.dialect import DESERIALIZE, children, constant, ir, operations, transform

# These only rename registers.
_FREE = {"arith.constant", "tpu.bitcast_vreg", "tpu.roll_vectors", "tpu.unroll_vectors", "scf.for", "scf.yield"}
_LOOPS = {"scf.for", "scf.while"}


def layout_passes(generation: int, mxu_size: int) -> list[str]:
    chip = f"hardware-generation={generation}"
    registers = f"{chip} sublane-count=8 lane-count=128"
    mxu = f"mxu-contracting-size={mxu_size} mxu-noncontracting-size={mxu_size}"
    steps = [
        f"tpu-infer-memref-layout{{{registers}}}",
        f"tpu-canonicalize-mosaic{{{chip} compatibility-mode=true}}",
        "canonicalize,cse",
        f"tpu-infer-vector-layout{{{registers}}}",
        f"tpu-relayout-insertion{{{registers}}}",
        f"tpu-apply-vector-layout{{{registers} {mxu} max-sublanes-in-scratch=72}}",
        "canonicalize,cse",
    ]
    return [DESERIALIZE, f"func.func({','.join(steps)})"]


def vector_ops(parent: Any) -> collections.Counter[str]:
    """Count the vector operations in `parent`. A loop with constant bounds counts each trip, any other once."""
    counts: collections.Counter[str] = collections.Counter()
    for op in children(parent):
        if op.name not in _FREE and any(isinstance(value.type, ir.VectorType) for value in (*op.operands, *op.results)):
            counts[op.name] += 1
        bounds = [constant(op.operands[index]) for index in range(3)] if op.name == "scf.for" else [None]
        trips = 1 if None in bounds else len(range(*bounds))
        counts.update({name: count * trips for name, count in vector_ops(op).items()})
    return counts


def tile_loops(kernel: Any) -> list[Any]:
    """Return the innermost loops of `kernel` that both wait for a DMA and multiply: each trip is one KV tile."""

    def is_tiled(op: Any) -> bool:
        return op.name in _LOOPS and {"tpu.wait_dma2", "tpu.matmul"} <= {inner.name for inner in operations(op)}

    return [op for op in operations(kernel) if is_tiled(op) and not any(map(is_tiled, operations(op)))]


def paths_through(loop: Any) -> list[collections.Counter[str]]:
    """Count the vector operations of `loop` once for each branch: the masked tile and the unmasked one."""
    for op in operations(loop):
        if op.name == "scf.if" and any(inner.name == "tpu.matmul" for inner in operations(op)):
            return [vector_ops(loop) - vector_ops(op) + vector_ops(region) for region in op.regions]
    return [vector_ops(loop)]


def lay_out(kernel: str, generation: int, mxu_size: int) -> dict[str, Any]:
    try:
        module = transform(kernel, layout_passes(generation, mxu_size))
    except ir.MLIRError as error:
        return {"error": " ".join(diagnostic.message for diagnostic in error.error_diagnostics) or str(error)}
    loops = tile_loops(module.operation)
    around = [vector_ops(loop.parent) - vector_ops(loop) for loop in loops]
    return {"per_tile": list(map(paths_through, loops)), "per_block": around}


if __name__ == "__main__":
    request = json.load(sys.stdin)
    for text in request["kernels"]:
        print(json.dumps(lay_out(text, request["generation"], request["mxu_size"])))
