"""Steps with the leaves that real models have."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from nojit_aot import Leaf, jax_step

X, ROWS = Leaf("float32", ("rows", 6)), ("rows",)
NARROW = ("int4", "uint4", "float4_e2m1fn", "float8_e8m0fnu")


def dequantize(params, *, weights, x):
    return {name: x @ weight.astype(np.float32) for name, weight in weights.items()}


QUANTIZED = jax_step(
    lambda xla, params, **trees: (dequantize(params, **trees),),
    arguments=lambda _: {"weights": {name: Leaf(name, (6, 3)) for name in NARROW}, "x": X},
    results=lambda _: {"out": dict.fromkeys(NARROW, Leaf("float32", ("rows", 3)))},
    axes=ROWS,
    reference=dequantize,
)
QUANTIZED_ON_CUDA = dataclasses.replace(QUANTIZED, cuda=dequantize)


def draw(params, *, seeds, state):
    """Draw one number with each row's key, and one with each key of the state."""
    keys = {name: jax.random.split(key) for name, key in state.items()}
    shared = sum(jax.random.bits(pair[1]) for pair in keys.values())
    return jax.vmap(jax.random.bits)(seeds) + shared, {name: pair[0] for name, pair in keys.items()}


def keys(seed):
    return {"fry": jax.random.key(seed), "rbg": jax.random.key(seed, impl="rbg")}


def _key_arguments(params):
    state = jax.eval_shape(keys, 0)
    return {"seeds": Leaf(state["fry"].dtype, ROWS), "state": state}


KEYS = jax_step(
    lambda xla, params, **trees: draw(params, **trees),
    arguments=_key_arguments,
    results=lambda _: {"out": Leaf("uint32", ROWS)},
    donate=["state"],
    axes=ROWS,
    reference=draw,
)


def flax_model(seed=0):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List([nnx.Linear(6, 6, rngs=rngs) for _ in range(11)])
            self.calls, self.noise = nnx.Variable(jnp.int32(0)), nnx.Rngs(seed)

        def __call__(self, x):
            self.calls[...] += 1
            for layer in self.layers:
                x = jnp.tanh(layer(x))
            return x + jax.random.normal(self.noise(), (6,))

    return Model(nnx.Rngs(seed))


def _flax_step(xla, params, *, weights, state, x):
    from flax import nnx

    model = nnx.merge(nnx.graphdef(nnx.eval_shape(flax_model)), weights, state)
    return model(x), nnx.state(model, nnx.Not(nnx.Param))


def _flax_arguments(params):
    from flax import nnx

    _, weights, state = nnx.split(nnx.eval_shape(flax_model), nnx.Param, ...)
    return {"weights": weights, "state": state, "x": X}


def _flax_example(params, sizes, rng):
    from flax import nnx

    return {"state": nnx.state(flax_model(), nnx.Not(nnx.Param))}


FLAX = jax_step(
    _flax_step,
    arguments=_flax_arguments,
    results=lambda _: {"out": X},
    donate=["state"],
    axes=ROWS,
    example=_flax_example,
)
