"""A step on a mesh with two axes, with an op that has a `shard` function inside."""

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from nojit_aot import Leaf, jax_step
from support.xla_ops import STORE, StoreParams, store_reference

SLOTS = 32


def step(xla, params, *, weights, x, table, cache):
    hidden = jax.lax.with_sharding_constraint(x @ weights["up"], P("data", "model")) if xla.mesh else x @ weights["up"]
    picked, cache = xla.inline(STORE, StoreParams(), new=hidden, cache=cache, table=table)
    out = picked @ weights["down"] + weights["bias"]
    return out, out, cache


def reference(params, *, weights, x, table, cache):
    picked, cache = store_reference(new=x @ weights["up"], cache=cache, table=table)
    out = picked @ weights["down"] + weights["bias"]
    return out, out, cache


def example(params, sizes, rng):
    """Return small whole numbers, so that sums are exact in any order."""
    shapes = {"up": (16, 4), "down": (4, 16), "bias": (16,), "x": (sizes["rows"], 16), "cache": (SLOTS, 4)}
    weights = {name: rng.integers(-9, 9, shape).astype(np.float32) for name, shape in shapes.items()}
    table = rng.permutation(SLOTS)[: sizes["rows"], None].astype(np.int32)
    return {"x": weights.pop("x"), "cache": weights.pop("cache"), "weights": weights, "table": table}


def arguments(params):
    by_row = NamedSharding(AbstractMesh((1, 1), ("data", "model")), P("model"))
    weights = {
        "up": Leaf("float32", (16, 4), partition=P("data", "model")),
        "down": jax.ShapeDtypeStruct((4, 16), "float32", sharding=by_row),
        "bias": Leaf("float32", (16,), partition=P(("data", "model"))),
    }
    x, table = Leaf("float32", ("rows", 16), partition=P("data")), Leaf("int32", ("rows", 1), pad=-1)
    return {"weights": weights, "x": x, "table": table, "cache": Leaf("float32", (SLOTS, 4), split=1)}


def _declare(rows_partition):
    results = {"by_row": rows_partition, "by_column": P(None, ("data", "model"))}
    return jax_step(
        step,
        arguments=arguments,
        results=lambda _: {name: Leaf("float32", ("rows", 16), partition=spec) for name, spec in results.items()},
        donate=["cache"],
        axes=("rows",),
        reference=reference,
        example=example,
    )


STEP, WHOLE_ROWS, TWICE = _declare(P("data")), _declare(P()), _declare(P("data", "data"))
