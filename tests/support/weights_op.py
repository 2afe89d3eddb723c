"""A step with a tree of weights and a donated tree of caches."""

import numpy as np

from nojit_aot import Leaf, jax_step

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
