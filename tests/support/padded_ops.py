"""Small XLA ops that padding does or does not change."""

import dataclasses
import types

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from nojit_aot import Leaf, jax_step


def step(function, out, dtype="float32", width=8, pad=0, more=None, **options):
    """An op of x [rows, width]. The result has the shape `out`, or is the `Leaf`."""
    return jax_step(
        function,
        arguments=lambda params: {"x": Leaf(dtype, ("rows", width), pad=pad), **(more or {})},
        results=lambda params: {"out": out if isinstance(out, Leaf) else Leaf(dtype, out)},
        **{"axes": ("rows",)} | options,
    )


def plain(function, out, **options):
    return step(lambda xla, params, **arrays: function(**arrays), out, **options)


def masked_mean(xla, params, *, x, rows):
    return (x + 1).sum(0, where=(jnp.arange(len(x)) < rows)[:, None]) / rows


def in_blocks(xla, x, reduce):
    """Each program adds `reduce` of eight rows to the result. A tail of fewer rows is never read."""

    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.where(pl.program_id(0) == 0, 0, out_ref[...]) + reduce(x_ref[...])

    specs = {"in_specs": [pl.BlockSpec((8, 128), lambda at: (at, 0))], "out_specs": pl.BlockSpec((1, 128))}
    shape = jax.ShapeDtypeStruct((1, 128), x.dtype)
    return pl.pallas_call(kernel, shape, grid=(len(x) // 8,), interpret=xla.interpret, **specs)(x)


def jittered(x):
    """`x`, with a rounding error that depends on its shape, as a sum's does."""
    factor = 1 + 1 / (len(x) + 2)
    return jax.lax.optimization_barrier(x * factor) / factor


def chaotic(x, weights):
    hidden = jittered(x)
    for _ in range(9):
        hidden = jnp.sin(hidden @ weights)
    return hidden


def unmasked_attention(x, weights):
    return jax.nn.softmax((x @ weights) @ (x @ weights).T / 256) @ x


ROWS, SQUARE = ("rows", 8), {"weights": Leaf("float32", (256, 256))}

LEAKY = {
    "bias": plain(lambda x: (x + 1).sum(0), (8,)),
    "mean": plain(lambda x: x.mean(0), (8,)),
    "bucket_mean": step(lambda xla, params, x: x.sum(0) / xla.bucket["rows"], (8,)),
    "maximum": plain(lambda x: x.max(), ()),
    "minimum": plain(lambda x: x.min(), ()),
    "softmax": plain(lambda x: jax.nn.softmax(x, 0), ROWS, dtype="bfloat16"),
    "last_row": plain(lambda x: x[-1], (8,)),
    "count": plain(lambda x: (x < 9).sum(), Leaf("int32", ())),
    "nan": plain(lambda x: (x / x).sum(0), (8,)),
    "faint": plain(lambda x: 1 + 1e-4 * jnp.cos(x).sum(0), (8,)),
    "beside_large": plain(lambda x: jnp.stack([1e9 * x.sum(), 1e-3 * x.mean()]), (2,)),
    "with_reference": plain(lambda x: x.mean(0), (8,), reference=lambda params, x: x.mean(0)),
    "chaotic": plain(lambda x, weights: chaotic(x - x.mean(0), weights), ("rows", 256), width=256, more=SQUARE),
    # With unit normal weights, each row would attend to itself alone.
    "attention": plain(unmasked_attention, ("rows", 256), width=256, more=SQUARE),
    "whole_blocks": plain(lambda x: (x.reshape(-1, 8, 8) + 1).sum((0, 1)), (8,)),
    "pallas": step(lambda xla, params, x: in_blocks(xla, x, lambda rows: jnp.exp(rows).sum(0)), (1, 128), width=128),
}
SOUND = {
    "zero_pad": plain(lambda x: x.sum(0), (8,)),
    "own_pad": plain(lambda x: x.max(0), (8,), pad=-1e30),
    "masked": step(masked_mean, (8,), unpadded=["rows"]),
    "wrong_reference": plain(lambda x: x * 2, ROWS, reference=lambda params, x: x),
    "chaotic": plain(chaotic, ("rows", 256), width=256, more=SQUARE),
    "rounded": plain(
        lambda x, weights: jnp.round(1e4 * (jittered(x) @ weights)).astype("int32"),
        Leaf("int32", ("rows", 256)),
        width=256,
        more=SQUARE,
    ),
    "whole_blocks": plain(lambda x: x.reshape(-1, 8, 8).sum((0, 1)), (8,)),
    "pallas": step(lambda xla, params, x: in_blocks(xla, x, lambda rows: rows.sum(0)), (1, 128), width=128),
}
# So that a manifest can name them, as "leaky.bias".
leaky, sound = types.SimpleNamespace(**LEAKY), types.SimpleNamespace(**SOUND)


@dataclasses.dataclass(frozen=True)
class TableParams:
    slots: int = 0


TPU_LEAK = step(lambda xla, params, x: x.mean(0) if xla.target.chip else x.sum(0), (8,))
INDICES = plain(lambda x, at: x[at], (8,), more={"at": Leaf("int32", ())})
ONE_SIZE = plain(lambda x: x.reshape(16, 8), ROWS)
TABULATED = step(lambda xla, params, x: x * {16: 1, 48: 1}[len(x)], ROWS)
TABULATED_LEAK = step(lambda xla, params, x: x.mean(0) * {16: 1, 48: 1}[len(x)], (8,))
QUADRATIC = plain(lambda x: jnp.sort(x @ x.T)[:, -1], ("rows",))
MISNAMED = step(masked_mean, (8,), unpadded=["row"])
LARGE_TABLE = plain(
    lambda x, table: x.mean(0) + table[0],
    (8,),
    more={"table": Leaf("float32", ("slots", 8))},
    params=TableParams,
    static_sizes=("slots",),
)
