"""Steps that are declared with NumPy's numbers, that a bundle cannot hold, or that rely on JAX's settings."""

import jax
import jax.numpy as jnp
import numpy as np

from nojit_aot import Array, Leaf, Scalar, jax_step

X = Leaf("float32", ("rows",))


def step(function=lambda x: x, results=None, donate=(), axes=("rows",), **arguments):
    return jax_step(
        lambda xla, params, **given: function(**given),
        arguments=lambda _: {"x": X} | arguments,
        results=lambda _: results or {"out": X},
        donate=donate,
        axes=axes,
    )


NUMPY_NUMBERS = step(
    lambda x, mask, counts, scale: (x - x.max()) * mask.all() * scale + counts.min(),
    x=Leaf("float32", ("rows",), pad=jnp.finfo(jnp.float32).min),
    mask=Leaf("bool", ("rows",), pad=True),
    counts=Leaf("int32", ("rows",), pad=np.int32(99)),
    scale=Scalar("", "float32", np.float32(2), high=jnp.finfo(jnp.bfloat16).max),
)

BOOL_SCALAR = step(flag=Scalar("", "bool"))
TYPE_FOR_DTYPE = step(x=Array("", jnp.float32, ("rows",)))
NO_SUCH_SPLIT = step(x=Leaf("float32", ("rows",), split=1))
DONATED_SCALAR = step(count=Scalar("", "int32"), donate=["count"])
LEAF_AND_PARENT = step(results={"out": {"a": X, "a.b": X}})
PYTHON_RESULT = step(lambda x: (x, 1.0), results={"out": X, "loss": Leaf("float32", ())})


def high_bits(x):
    return (x.astype(jnp.uint64) ** 2 >> 32).astype(x.dtype)


def mix(x):
    return x @ jnp.ones((len(x), len(x)), x.dtype)


def within(setting, value, function):
    def with_setting(x):
        with setting(value):
            return function(x)

    return with_setting


WIDE, OWN_WIDE = step(high_bits), step(within(jax.enable_x64, True, high_bits))
PRODUCT, OWN_PRODUCT = step(mix), step(within(jax.default_matmul_precision, "highest", mix))
