"""A step over every kind of container."""

from typing import NamedTuple

import jax
import numpy as np

from nojit_aot import Leaf, Scalar, jax_step, symbols
from support.xla_ops import PAIRS


class State(NamedTuple):
    total: object
    count: object


def arguments(params):
    layers = [{"scale": jax.ShapeDtypeStruct((4,), np.float32)} for _ in range(11)]
    state = State(Leaf("float32", (4,)), Leaf("int32", ()))
    return {"layers": layers, "x": Leaf("float32", ("rows", 4)), "state": state, "shift": Scalar("", "float32", 0.0)}


def results(params):
    (rows,) = symbols("rows")
    return {"trace": {"each": [Leaf("float32", ("rows", 4))] * 11, "doubled": Leaf("float32", (2 * rows // 2, 4))}}


def compute(params, *, layers, x, state, shift):
    each = [x * layer["scale"] + shift for layer in layers]
    return {"each": each, "doubled": x * 2}, State(state.total + x.sum(0), state.count + 1)


def step(xla, params, **trees):
    return compute(params, **trees)


def declare(function=step, **changes):
    options = {"arguments": arguments, "results": results, "donate": ["state"], "axes": ("rows",)}
    return jax_step(function, **options | changes)


STEP = declare(reference=compute, example=lambda params, sizes, rng: {"state": State(None, np.array(7, np.int32))})
NO_EXAMPLE = declare()
MISSPELT = declare(donate=["stat"])
SHORT = declare(lambda xla, params, **trees: ({"each": []}, trees["state"]))
WRONG_INLINE = declare(lambda xla, params, **trees: xla.inline(PAIRS, params, starts=trees["x"]))
