"""A step with a tree of weights and a donated tree of caches."""

import dataclasses

import numpy as np

from nojit_aot import Leaf, Scalar, jax_step, symbols

ROW = Leaf("float32", (4,))


def compute(params, *, weights, x, caches):
    out = x * weights["a"] + weights["b"] - 2 * weights["c"]
    return out, {"first": caches["first"] + 1, "second": caches["second"] + weights["a"]}


def step(xla, params, **trees):
    return compute(params, **trees)


def example():
    rows = iter(np.arange(20, dtype=np.float32).reshape(5, 4) ** 2)
    weights, caches = ({name: next(rows) for name in names} for names in ("abc", ("first", "second")))
    return {"weights": weights, "x": np.ones((3, 4), np.float32), "caches": caches}


STEP = jax_step(
    step,
    arguments=lambda _: {
        "weights": dict.fromkeys("abc", ROW),
        "x": Leaf("float32", ("rows", 4)),
        "caches": dict.fromkeys(("first", "second"), ROW),
    },
    results=lambda _: {"out": Leaf("float32", ("rows", 4))},
    donate=["caches"],
    axes=("rows",),
)


@dataclasses.dataclass(frozen=True)
class Sized:
    width: int


# Only its tree of weights has the static size that `column` and `extra` depend on.
STATIC = jax_step(
    lambda xla, params, weights, x, extra, column: x * weights["a"][column] + weights["b"][column] + extra[-1],
    params=Sized,
    arguments=lambda _: {
        "weights": dict.fromkeys("ab", Leaf("float32", ("width",))),
        "x": Leaf("float32", ("rows",)),
        "extra": Leaf("float32", (symbols("width")[0] + 1,)),
        "column": Scalar("", "int32", low=0, high=("-", "width", 1)),
    },
    results=lambda _: {"out": Leaf("float32", ("rows",))},
    axes=("rows",),
    static_sizes=("width",),
)

SCALAR_TREES = jax_step(
    lambda xla, params, batch, shift, more: batch["x"] * batch["scale"] + shift + more["a"] - more["b"],
    arguments=lambda _: {
        "batch": {"x": Leaf("float32", ("rows",)), "scale": Scalar("", "float32")},
        "shift": Scalar("", "float32", 0.0),
        "more": dict.fromkeys("ab", Scalar("", "int32", 0)),
    },
    results=lambda _: {"out": Leaf("float32", ("rows",))},
    axes=("rows",),
)
