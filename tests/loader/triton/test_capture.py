"""Each kind of value that a kernel may use must come back from its expression, in a process without its module."""

import collections
import dataclasses
import enum
import types
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.experimental.gluon import language as gl

from nojit.triton.capture import Capture, KernelCapture
from nojit_aot.backends.cuda import triton_private
from nojit_aot.backends.cuda.rebuild import Rebuilt
from nojit_aot.spec.recording import texts_of, value_of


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
        collections.OrderedDict(b=1, a=2),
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
    assert texts_of(value_of(f"={expression}")) == [f"={expression}"]  # or else no launch would match the recording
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


class Limits:
    LOW = 1.0
    TOKEN = ""


@dataclasses.dataclass
class Tuning:
    step: int


CONFIG.Limits, CONFIG.PASSWORD = Limits, ""
TABLE, TUNING = tl.constexpr([2, 3]), tl.constexpr(Tuning(4))


@triton.constexpr_function
def constant(table, tuning):
    # It does not read CONFIG.PASSWORD.
    return table[0] + tuning.step + CONFIG.Limits.LOW


@triton.jit
def configured_kernel(out):
    tl.store(out, triton_helpers.maximum(tl.load(out), constant(TABLE, TUNING)))


CHANGES = {
    "an item of a list": lambda patch: TABLE.value.reverse(),
    "a field of a dataclass": lambda patch: patch.setattr(TUNING.value, "step", 5),
    "an attribute of a class": lambda patch: patch.setattr(Limits, "LOW", 2.0),
    "a helper from torch": lambda patch: patch.setattr(
        triton_helpers.maximum, "_src", "def maximum(a, b):\n    return b"
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_place_makes_another_kernel(monkeypatch, change):
    monkeypatch.setattr(TABLE, "value", [2, 3])
    before = KernelCapture(configured_kernel)
    assert before.is_current()
    CHANGES[change](monkeypatch)
    after = KernelCapture(configured_kernel)
    assert not before.is_current()
    assert after.digest != before.digest
    assert program(Rebuilt(after.definitions).kernel) != program(Rebuilt(before.definitions).kernel)


def test_values_that_no_source_reads_are_left_out(monkeypatch):
    monkeypatch.setattr(Limits, "TOKEN", "hunter2")
    monkeypatch.setattr(CONFIG, "PASSWORD", "hunter2")
    assert "hunter2" not in repr(KernelCapture(configured_kernel).definitions)


def test_an_argument_needs_no_watch_of_its_own():
    """Or every launch with a new such object would discard the kernel's guards."""
    _, added = KernelCapture(_anything).constant(Tuning(tl.constexpr([1])))
    assert added.definitions
    assert [watch.holder for watch in added.watches if watch.holder is not globals()] == []


@dataclasses.dataclass
class State:
    size: int
    handle: object
    requests: int = 0


CONFIG.state = State(8, object())


@triton.jit
def stateful_kernel(out):
    tl.store(out, CONFIG.state.size)


def test_of_an_object_that_cannot_be_written_whole_only_what_is_read_counts(monkeypatch):
    capture = KernelCapture(stateful_kernel)
    monkeypatch.setattr(CONFIG.state, "requests", 1)
    assert (list(capture.definitions), capture.is_current()) == (["stateful_kernel"], True)
    monkeypatch.setattr(CONFIG.state, "size", 16)
    assert not capture.is_current()
