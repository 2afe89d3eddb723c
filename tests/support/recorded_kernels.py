"""Kernels that use each feature of a Triton launch, written as if nojit did not exist.

Each case takes `make`, which moves a tensor to the GPU, and a length. It returns its result and the right one.
"""

import enum
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from support import recorded_helpers as helpers

OFFSET = tl.constexpr(3.0)


class Sign(enum.Enum):
    KEEP = 1
    FLIP = 2


FLIP = tl.constexpr(Sign.FLIP)


class Strided(NamedTuple):
    data: object
    stride: object


@triton.jit
def scale_kernel(x, out, count, stride, factor, bias, BLOCK: tl.constexpr, BATCH: tl.constexpr = 0):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at * stride, at < count) * factor + OFFSET
    if bias is not None:
        values += tl.load(bias + at, at < count)
    tl.store(out + at, helpers.shift(values), at < count)


def scale(make, count, *, stride=1, bias=False, block=512, offset=0, dtype=torch.float32, **options):
    x, out = make(torch.randn(count * stride + offset, dtype=dtype)[offset:]), make(torch.empty(count, dtype=dtype))
    added = make(torch.randn(count, dtype=dtype)) if bias else None
    scale_kernel[(triton.cdiv(count, block),)](x, out, count, stride, 2.0, added, block, BATCH=count, **options)
    return out, x[::stride] * 2 + OFFSET.value + helpers.SHIFT.value + (added if bias else 0)


def _small_blocks_for_short_inputs(configs, named, **kwargs):
    return [config for config in configs if config.kwargs["BLOCK"] <= max((named | kwargs)["count"], 32)]


@triton.heuristics({"EVEN": lambda named: named["count"] % 256 == 0})
@triton.autotune(
    [triton.Config({"BLOCK": size}, pre_hook=lambda named: named["out"].zero_()) for size in (32, 64, 256)],
    key=["count", "NEGATE"],
    prune_configs_by={"early_config_prune": _small_blocks_for_short_inputs},
)
@triton.jit
def sum_kernel(x, out, count, NEGATE: tl.constexpr, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at) if EVEN else tl.load(x + at, at < count, 0)
    tl.atomic_add(out, tl.sum(-values if NEGATE else values))


def total(make, count, *, negate=False, dtype=torch.int32):
    x, out = make(torch.randint(9, (count,), dtype=dtype)), make(torch.ones(1, dtype=dtype))
    sum_kernel[lambda named: (triton.cdiv(count, named["BLOCK"]),)](x, out, count, NEGATE=negate)
    return out, (x.sum(0, keepdim=True) * (-1 if negate else 1)).to(dtype)


@triton.heuristics({"EVEN": lambda named: named["count"] % 256 == 0, "num_warps": lambda named: 2})
@triton.jit
def fill_kernel(out, count, EVEN: tl.constexpr, value=7, BLOCK: tl.constexpr = 256):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, value, None if EVEN else at < count)


def fill(make, count):
    out = make(torch.empty(count))
    fill_kernel[lambda named: (triton.cdiv(count, named["BLOCK"]),)](out, count=count)
    return out, torch.full_like(out, 7)


@triton.heuristics({"EVEN": lambda named: named["count"] % 256 == 0})
@triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 256)], key=["count"])
@triton.jit
def copy_kernel(x, out, count, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, None if EVEN else at < count), None if EVEN else at < count)


def copy(make, count, *, offset=0):
    x, out = make(torch.randn(count + offset))[offset:], make(torch.empty(count))
    copy_kernel[lambda named: (triton.cdiv(count, named["BLOCK"]),)](make(x), out, count)
    return out, x


@triton.jit
def mixed_kernel(
    source,
    out,
    sizes,
    flag,
    wide,
    half: tl.float16,
    small: tl.int16,
    FUNCTION: tl.constexpr,
    SIGN: tl.constexpr,
    KIND: tl.constexpr,
):
    at = tl.arange(0, helpers.padded(40))
    values = FUNCTION(tl.load(source.data + at * source.stride, at < sizes[0])) + half + small + (wide >> 32)
    if SIGN == FLIP:
        values = -values
    if tl.target_info.cuda_capability_geq(8, 0):
        values = libdevice.floor(tl.where(flag, values, 0.0))
    tl.store(out + at, values.to(KIND), at < sizes[0] * sizes[1][0])


def mixed(make, count, *, function=helpers.shift, sign=Sign.FLIP):
    count = count % 40 + 1
    x, out = make(torch.randn(2 * count)), make(torch.empty(count))
    mixed_kernel[(1,)](Strided(x, 2), out, (count, (1, None)), True, 5 << 32, 0.5, -3, function, sign, tl.float32)
    values = (x[::2] + helpers.SHIFT.value if function is helpers.shift else x[::2] * x[::2]) + 0.5 - 3 + 5
    return out, (-values if sign is Sign.FLIP else values).floor()


@triton.jit
def host_descriptor_kernel(source, target):
    target.store([tl.program_id(0) * 8, 0], source.load([tl.program_id(0) * 8, 0]) + 1)


def host_descriptors(make, count):
    x, out = make(torch.randn(count, 32)), make(torch.empty(count, 32))
    host_descriptor_kernel[(triton.cdiv(count, 8),)](*(TensorDescriptor.from_tensor(it, [8, 32]) for it in (x, out)))
    return out, x + 1


@triton.jit
def device_descriptor_kernel(x, out, rows):
    source = tl.make_tensor_descriptor(x, [rows, 32], [32, 1], [8, 32])
    target = tl.make_tensor_descriptor(out, [rows, 32], [32, 1], [8, 32])
    target.store([tl.program_id(0) * 8, 0], source.load([tl.program_id(0) * 8, 0]) * 2)


def device_descriptors(make, count):
    x, out = make(torch.randn(count, 32)), make(torch.empty(count, 32))
    triton.set_allocator(lambda size, alignment, stream: make(torch.empty(size, dtype=torch.int8)))
    device_descriptor_kernel[(triton.cdiv(count, 8),)](x, out, count)
    return out, x * 2


@triton.jit
def dependent_kernel(x, out, count, launch_pdl: tl.constexpr):
    if launch_pdl:
        tl.extra.cuda.gdc_wait()
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at, at < count) - 1, at < count)


def dependent(make, count, **options):
    x, out = make(torch.randn(count)), make(torch.empty(count))
    dependent_kernel[(triton.cdiv(count, 256),)](x, out, count, **{"launch_pdl": True} | options)
    return out, x - 1


def clustered(make, count):
    return dependent(make, count, launch_pdl=False, num_ctas=2)


def cooperative(make, count):
    return dependent(make, count, launch_pdl=False, launch_cooperative_grid=True)


@triton.jit
def options_kernel(out, num_warps: tl.constexpr = 2):
    tl.store(out, 1)


wrapped_options_kernel = triton.heuristics({})(options_kernel)


@gluon.jit
def gluon_kernel(x, out, count, LAYOUT: gl.constexpr):
    at = gl.program_id(0) * 128 + gl.arange(0, 128, layout=LAYOUT)
    gl.store(out + at, gl.load(x + at, at < count) * math.pi, at < count)


def with_gluon(make, count):
    x, out = make(torch.randn(count)), make(torch.empty(count))
    gluon_kernel[(triton.cdiv(count, 128),)](x, out, count, gl.BlockedLayout([1], [32], [4], [0]))
    return out, x * math.pi


CASES = [scale, total, fill, copy, mixed, host_descriptors, device_descriptors]
CASES += [dependent, clustered, cooperative, with_gluon]
