"""A Triton kernel as an op: SwiGLU's gate. Build it with `PYTHONPATH=examples nojit build examples/gate.toml`."""

import numpy as np
import triton
import triton.language as tl

from nojit_aot import Array, Op, Signature, cdiv


@triton.jit
def gate_kernel(gate, up, out, width, block: tl.constexpr):
    column = tl.program_id(1) * block + tl.arange(0, block)
    at = tl.program_id(0).to(tl.int64) * width + column
    x = tl.load(gate + at, column < width).to(tl.float32)
    tl.store(out + at, x * tl.sigmoid(x) * tl.load(up + at, column < width), column < width)


def launch(gpu, params, *, gate, up, out):
    tokens, width = gate.shape
    block = 256 if gpu.bucket["tokens"] <= 64 else 1024  # few tokens need more programs to fill the GPU
    gate_kernel[(tokens, cdiv(width, block))](gate, up, out, width, block)


def signature(params):
    gate, up, out = (Array(name, "bfloat16", ("tokens", "width")) for name in ("gate", "up", "out"))
    return Signature(arrays=(gate, up), results=(out,), multiples={"width": 16})


def reference(params, *, gate, up):
    x = gate.astype(np.float64)
    return x / (1 + np.exp(-x)) * up.astype(np.float64)


GATE = Op(axes=("tokens",), signature=signature, cuda=launch, reference=reference)
