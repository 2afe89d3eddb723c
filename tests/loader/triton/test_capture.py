"""Each kind of value that a kernel may use must come back from its expression, in a process without its module."""

import dataclasses
import enum
import types
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from nojit.triton.capture import Capture, KernelCapture
from nojit_aot.backends.cuda import triton_private
from nojit_aot.backends.cuda.rebuild import Rebuilt


class Mode(enum.IntEnum):
    OFF = 0
    ON = 1


class Tile(NamedTuple):
    rows: int
    columns: int = 8

    @property
    def cells(self):
        return self.rows * self.columns


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float


VALUES = [
    *(
        None,
        True,
        -3,
        2**70,
        -0.0,
        float("-inf"),
        "it's",
        b"\0",
        (1,),
        (),
        [1, (2.0, "x")],
        {"a": {1}},
        frozenset({2, 1}),
    ),
    *(tl.bfloat16, tl.float8e4nv, tl.pointer_type(tl.int8), tl.constexpr((1, 2)), tl.PropagateNan.ALL, torch.int8),
    *(
        Mode.ON,
        Tile(2),
        tl.cdiv,
        tl.exp,
        gl.program_id,
        gl.SliceLayout(0, gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])),
    ),
]


@triton.jit
def _anything():
    pass


def round_trip(value):
    capture = Capture()
    capture.expression(_anything)
    expression = capture.expression(value)
    return Rebuilt(capture.definitions).evaluate(expression)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_values(value):
    found = round_trip(value)
    assert (found, repr(found)) == (value, repr(value))


def test_classes_keep_their_methods():
    assert (round_trip(Tile(2)).cells, round_trip(Settings(0.5)).scale) == (16, 0.5)


CONFIG = types.ModuleType("config")
CONFIG.SIZE, CONFIG.UNUSED = tl.constexpr(32), object()


@tl.core._aggregate
class Pair:
    first: tl.tensor
    second: tl.tensor

    @triton.constexpr_function
    def __init__(self, first, second):
        self.first = first
        self.second = second

    @triton.jit
    def total(self):
        return self.first + self.second


@tl.core.builtin
def own_builtin(x, _semantic=None):
    return _semantic.add(x, x, False)


@triton.jit(noinline=True)
def apart(out):
    tl.store(out, 5)


def make_kernel(factor):
    @triton.jit
    def kernel(out):
        at = tl.arange(0, CONFIG.SIZE)
        tl.store(out + at, own_builtin(Pair(at, at * factor).total()))
        apart(out)

    return kernel


def program(kernel):
    return triton_private.specialize_as(kernel, {"out": (None, "*i32", "D")}, {}, 90).compile().asm["ptx"]


def test_closures_modules_aggregates_builtins_and_functions_that_are_not_inlined():
    doubling, tripling = (KernelCapture(make_kernel(tl.constexpr(factor))) for factor in (2, 3))
    assert doubling.digest == KernelCapture(make_kernel(tl.constexpr(2))).digest != tripling.digest
    ptx = program(Rebuilt(tripling.definitions).kernel)
    own = program(make_kernel(tl.constexpr(3)))
    assert ptx.replace("recorded", "") == own.replace(__name__.replace(".", "_$_"), "").replace(__name__, "")
    assert ptx != program(Rebuilt(doubling.definitions).kernel)
