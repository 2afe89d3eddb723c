"""A whole JAX decoder layer as an op, with paged attention inside, sharded weights and a donated cache.

The layer keeps its rows apart, so padding cannot reach them. `POOL` mixes rows, so it asks for their number.
Build both with `PYTHONPATH=examples nojit build examples/layer.toml`.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from nojit_aot import Leaf, jax_step
from nojit_kernels.attention.params import RaggedParams
from nojit_kernels.attention.ragged import OP as ATTENTION

BATCH = ("kv_lens", "block_tables", "query_start_loc", "distribution")


@dataclass(frozen=True, kw_only=True)
class LayerParams(RaggedParams):
    hidden: int
    intermediate: int


def normalize(x):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def layer(xla, params, *, weights, x, kv_cache, batch):
    q, k, v = (jnp.einsum("td,dhc->thc", normalize(x), weights["attention"][name]) for name in "qkv")
    heads, kv_cache = xla.inline(ATTENTION, params, queries=q, keys=k, values=v, kv_cache=kv_cache, **batch)
    x += jnp.einsum("thc,hcd->td", heads, weights["attention"]["out"])
    gate, up = (normalize(x) @ weights["mlp"][name] for name in ("gate", "up"))
    return x + (jax.nn.silu(gate) * up) @ weights["mlp"]["down"], kv_cache


def activations(params):
    return Leaf(params.dtype, ("tokens", params.hidden))


def arguments(p):
    """Heads and the MLP's columns are split among the devices. XLA adds the sums across them."""
    q, kv = (Leaf(p.dtype, (p.hidden, heads, p.head_dim), split=1) for heads in (p.q_heads, p.kv_heads))
    up = Leaf(p.dtype, (p.hidden, p.intermediate), split=1)
    weights = {
        "attention": {"q": q, "k": kv, "v": kv, "out": Leaf(p.dtype, (p.q_heads, p.head_dim, p.hidden), split=0)},
        "mlp": {"gate": up, "up": up, "down": Leaf(p.dtype, (p.intermediate, p.hidden), split=0)},
    }
    paged = {array.name: array for array in ATTENTION.signature(p).inputs}
    batch = {name: paged[name] for name in BATCH}
    return {"weights": weights, "x": activations(p), "kv_cache": paged["kv_cache"], "batch": batch}


def example(params, sizes, rng):
    """Return the arguments that cannot be random floats. The build and `nojit verify` fill in the rest."""
    paged = ATTENTION.example(params, sizes, rng)
    return {"kv_cache": paged["kv_cache"], "batch": {name: paged[name] for name in BATCH}}


LAYER = jax_step(
    layer,
    params=LayerParams,
    arguments=arguments,
    results=lambda params: {"out": activations(params)},
    donate=["kv_cache"],
    axes=ATTENTION.axes,
    static_sizes=ATTENTION.static_sizes,
    example=example,
)


def mean_pool(xla, params, *, x, tokens):
    """Average the last layer's rows. `x` has its bucket's rows, and `tokens` says how many are the caller's."""
    is_live = jnp.arange(len(x)) < tokens
    return normalize(x).sum(0, jnp.float32, where=is_live[:, None]) / tokens


@dataclass(frozen=True)
class PoolParams:
    dtype: str
    hidden: int


POOL = jax_step(
    mean_pool,
    params=PoolParams,
    arguments=lambda params: {"x": activations(params)},
    results=lambda params: {"embedding": Leaf("float32", (params.hidden,))},
    axes=("tokens",),
    unpadded=["tokens"],
)
