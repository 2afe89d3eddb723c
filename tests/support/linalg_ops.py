"""Steps that call the native routines in jaxlib, and one that calls a routine of its own."""

import jax
import jax.numpy as jnp

from nojit_aot import Leaf, jax_step

X = Leaf("float32", ("rows", 3))


def step(function):
    return jax_step(
        lambda xla, params, a, x: function(a, x),
        arguments=lambda params: {"a": Leaf("float32", (3, 3)), "x": X},
        results=lambda params: {"out": X},
        axes=("rows",),
    )


def through_pivoted_qr(a, x):
    q, r, order = jax.scipy.linalg.qr(a, pivoting=True)
    return x @ (q @ r)[:, jnp.argsort(order)]


def through_csr(a, x):
    from jax.experimental import sparse  # it needs SciPy, which JAX 0.12 does not install

    return (sparse.BCSR.fromdense(a, nse=3) @ x.T).T


SOLVE = step(lambda a, x: jnp.linalg.solve(a, x.T).T)
# JAX does not export these two unless it is told to.
PIVOTED_QR = step(through_pivoted_qr)
SPARSE = step(through_csr)
OWN = step(lambda a, x: jax.ffi.ffi_call("my_own_routine", x)(x))
