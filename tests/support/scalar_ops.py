"""Ops whose scalars are bucket axes, or are bounded by sizes."""

import jax.numpy as jnp
import numpy as np

from nojit_aot import Array, Leaf, Op, Scalar, Signature, jax_step


def ramp(scalar, traced_length=None):
    return jax_step(
        lambda xla, params, x, length: x + jnp.arange(traced_length or xla.bucket["length"]),
        arguments=lambda params: {"x": Leaf("float32", ()), "length": scalar},
        results=lambda params: {"out": Leaf("float32", ("length",))},
        reference=lambda params, x, length: x + np.arange(length),
        axes=("length",),
    )


RAMP = ramp(Scalar("", "int32"))
BOUNDED_RAMP = ramp(Scalar("", "int32", 4, 3, 12))
# As it had to be written while such a scalar was traced at its upper bound.
OLD_RAMP = ramp(Scalar("", "int32", None, 0, 64), traced_length=64)

X = Array("x", "float32", ("rows", "width"))
SCALARS = (Scalar("columns", "int32", "width", 1, "width"), Scalar("cutoff", "float32", None, 0.0, "columns"))
FIRST_COLUMNS = Op(
    axes=("rows",),
    signature=lambda params: Signature((X,), (Array("out", "float32", ("rows", "columns")),), SCALARS),
    cuda="never:imported",
)
