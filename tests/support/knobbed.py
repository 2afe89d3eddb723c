"""A small Triton op with knobs, written as a user would."""

import dataclasses
import json
import os

import numpy as np
import triton
import triton.language as tl

from nojit_aot import Array, Op, Signature, Stage, Stages, Tuner, cdiv

KNOBS = {"warps": (4, 2, 8), "block": (8, 16, 3), "idle": (0, 1)}


@dataclasses.dataclass(frozen=True)
class Params:
    note: str = ""


@triton.jit
def times(values, factor: tl.constexpr, idle: tl.constexpr):
    return values * factor


@triton.jit
def double(x, out, rows, block: tl.constexpr, factor: tl.constexpr, idle: tl.constexpr):
    row = tl.program_id(0) * block + tl.arange(0, block)[:, None]
    place = row * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + place, times(tl.load(x + place, row < rows), factor, idle), row < rows)


def knobs(params, arch, bucket):
    """The variables stand for edits to this file."""
    return json.loads(os.environ.get("KNOBBED_KNOBS", "null")) or KNOBS


def host(gpu, params, *, x, out, like=None):
    rows, block = x.shape[0], gpu.tuning.get("block", 8)
    factor = gpu.tuning.get("factor", float(os.environ.get("KNOBBED_FACTOR", 2)))
    idle, warps = gpu.tuning.get("idle", 0), gpu.tuning.get("warps", 4)
    double[(cdiv(rows, block),)](x, out, rows, block, factor, idle, num_warps=warps)


DOUBLE = Op(
    params=Params,
    axes=("rows",),
    signature=lambda params: Signature(
        arrays=(Array("x", "float32", ("rows", 32)),), results=(Array("out", "float32", ("rows", 32)),)
    ),
    reference=lambda params, x: (x * 2,),
    example=lambda params, sizes, rng: {"x": rng.standard_normal((sizes["rows"], 32), np.float32)},
    compare=lambda params, name, found, expected: None if np.array_equal(found, expected) else "differs",
    cuda=f"{__name__}:host",
    tuner=Tuner(knobs=f"{__name__}:knobs"),
)
UNTUNABLE = dataclasses.replace(DOUBLE, tuner=None)


def schedule(gpu, params, *, x, held, **sizes):
    double[(cdiv(x.shape[0], 8),)](x, held, x.shape[0], 8, 1.0, 0, num_warps=1)


def layer(gpu, params, *, held, out, like, **sizes):
    """It has twice the warps of a single call, and does not compile with the block of 16."""
    rows, block, warps = out.shape[0], gpu.tuning.get("block", 8), gpu.tuning.get("warps", 4)
    double[(cdiv(rows, block),)](held, out, rows, 17 if block == 16 else block, 2.0, 0, num_warps=2 * warps)


STAGED = dataclasses.replace(
    DOUBLE,
    signature=lambda params: dataclasses.replace(
        DOUBLE.signature(params), arrays=tuple(Array(name, "float32", ("rows", 32)) for name in ("x", "like"))
    ),
    reference=lambda params, x, like: (x * 2,),
    example=lambda params, sizes, rng: dict.fromkeys(("x", "like"), DOUBLE.example(params, sizes, rng)["x"]),
    stages=Stages(
        lambda params: Stage(("x",), (Array("held", "float32", ("max_rows", 32)),)),
        f"{__name__}:schedule",
        f"{__name__}:layer",
    ),
)

# The first does not compile.
_CONFIGS = [triton.Config({"block": block}, num_warps=warps) for block, warps in ((3, 4), (8, 4), (16, 2), (8, 8))]
_autotuned = triton.autotune(_CONFIGS, key=["rows"])(double)


def autotuned_host(gpu, params, *, x, out):
    _autotuned[lambda meta: (cdiv(x.shape[0], meta["block"]),)](x, out, x.shape[0], factor=2.0, idle=0)


AUTOTUNED = dataclasses.replace(UNTUNABLE, cuda=f"{__name__}:autotuned_host")
