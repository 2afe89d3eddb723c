"""A whole Llama decoder as two ops: `PREFILL` takes chunks of prompts, and `DECODE` one token of each sequence.

Both update the paged cache in place, and sample each sequence's next token on the device. Only the build imports this.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from nojit_aot import Count, Leaf, jax_step, symbols
from nojit_kernels.attention.params import RaggedParams
from nojit_kernels.attention.ragged import OP as ATTENTION


@dataclass(frozen=True, kw_only=True)
class LlamaParams(RaggedParams):
    layers: Count
    hidden: Count
    intermediate: Count
    vocab: Count
    rope_theta: float
    norm_epsilon: float


def normalize(params, x, weight):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + params.norm_epsilon)).astype(x.dtype) * weight


def rotate(heads, cos, sin):
    """Apply the rotary embedding to `heads`, [tokens, heads, head_dim]."""
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(heads.dtype)


def forward(xla, params, weights, kv_cache, token_ids, positions, batch, query_start_loc, seqs):
    """Return the last layer's rows, [tokens, hidden], and the cache. The first `seqs` sequences are live."""
    frequencies = params.rope_theta ** -(np.arange(0, params.head_dim, 2, dtype=np.float32) / params.head_dim)
    angles = positions[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    indices = {"kv_lens": batch["kv_lens"], "query_start_loc": query_start_loc}
    indices["distribution"] = jnp.stack([0, 0, seqs])
    table, num_pages = batch["block_tables"], kv_cache.shape[1]

    def layer(state, scanned):
        (x, pages), (number, weights) = state, scanned
        normalized = normalize(params, x, weights["attention_norm"])
        q, k, v = (jnp.einsum("td,dhc->thc", normalized, weights[name]) for name in "qkv")
        heads, pages = xla.inline(
            ATTENTION,
            params,
            queries=rotate(q, cos, sin),
            keys=rotate(k, cos, sin),
            values=v,
            kv_cache=pages,
            block_tables=jnp.where(table < 0, table, table + number * num_pages),
            **indices,
        )
        x += jnp.einsum("thc,hcd->td", heads, weights["out"])
        normalized = normalize(params, x, weights["mlp_norm"])
        x += (jax.nn.silu(normalized @ weights["gate"]) * (normalized @ weights["up"])) @ weights["down"]
        return (x, pages), None

    # Attention sees the pages of all layers as one cache, so that the loop never slices it.
    state = weights["embedding"][token_ids], kv_cache.reshape(-1, *kv_cache.shape[2:])
    (x, pages), _ = jax.lax.scan(layer, state, (jnp.arange(params.layers), weights["layers"]))
    return x, pages.reshape(kv_cache.shape)


def sample(params, weights, x, batch):
    """Draw a token for each row of `x`, or take the likeliest at temperature 0. No draw depends on its neighbours."""
    x = normalize(params, x, weights["norm"])
    logits = jnp.einsum("sd,vd->sv", x, weights["embedding"], preferred_element_type=jnp.float32)

    def gumbel(seed, length):
        return jax.random.gumbel(jax.random.fold_in(jax.random.key(seed), length), (params.vocab,))

    noise = jax.vmap(gumbel)(batch["seeds"], batch["kv_lens"])
    return jnp.argmax(logits + batch["temperatures"][:, None] * noise, axis=-1)


def prefill(xla, params, *, weights, kv_cache, token_ids, positions, query_start_loc, batch, seqs):
    x, kv_cache = forward(xla, params, weights, kv_cache, token_ids, positions, batch, query_start_loc, seqs)
    return sample(params, weights, x[query_start_loc[1:] - 1], batch), kv_cache


def decode(xla, params, *, weights, kv_cache, token_ids, batch, seqs):
    starts = jnp.minimum(jnp.arange(len(token_ids) + 1), seqs)
    x, kv_cache = forward(xla, params, weights, kv_cache, token_ids, batch["kv_lens"] - 1, batch, starts, seqs)
    return sample(params, weights, x, batch), kv_cache


def state(p):
    """Declare the weights and the cache. On several devices, heads, the MLP and the vocabulary are divided."""

    def stacked(*shape, split=None):
        return Leaf(p.dtype, (p.layers, *shape), split=split)

    q, kv = (stacked(p.hidden, heads, p.head_dim, split=2) for heads in (p.q_heads, p.kv_heads))
    up, down = stacked(p.hidden, p.intermediate, split=2), stacked(p.intermediate, p.hidden, split=1)
    layers = {"q": q, "k": kv, "v": kv, "out": stacked(p.q_heads, p.head_dim, p.hidden, split=1)}
    layers |= {"gate": up, "up": up, "down": down, "attention_norm": stacked(p.hidden), "mlp_norm": stacked(p.hidden)}
    embedding = Leaf(p.dtype, (p.vocab, p.hidden), split=0)
    weights = {"embedding": embedding, "layers": layers, "norm": Leaf(p.dtype, (p.hidden,))}
    return {"weights": weights, "kv_cache": stacked("num_pages", p.page_size, *p.slot_shape, split=3)}


BATCH = {
    "kv_lens": Leaf("int32", ("seqs",)),
    "block_tables": Leaf("int32", ("seqs", "pages_per_seq"), pad=-1),
    "temperatures": Leaf("float32", ("seqs",)),
    "seeds": Leaf("uint32", ("seqs",)),
}
PREFILL_TOKENS = {
    "token_ids": Leaf("int32", ("tokens",)),
    "positions": Leaf("int32", ("tokens",)),
    "query_start_loc": Leaf("int32", (symbols("seqs")[0] + 1,)),
}


def prefill_example(params, sizes, rng):
    """Return the arguments that cannot be random floats. The build and `nojit verify` fill in the rest."""
    seqs, tokens, width = sizes["seqs"], sizes["tokens"], sizes["pages_per_seq"]
    q_lens = np.minimum(tokens // seqs + (np.arange(seqs) < tokens % seqs), width * params.page_size)
    kv_lens = rng.integers(q_lens, width * params.page_size + 1, dtype=np.int32)
    table = np.resize(rng.permutation(sizes["num_pages"]), (seqs, width)).astype(np.int32)
    return {
        "token_ids": rng.integers(params.vocab, size=tokens, dtype=np.int32),
        "positions": rng.integers(width * params.page_size, size=tokens, dtype=np.int32),
        "query_start_loc": np.cumsum([0, *q_lens], dtype=np.int32),
        "batch": {"kv_lens": kv_lens, "block_tables": table, "seeds": rng.integers(2**32, size=seqs, dtype=np.uint32)},
    }


def decode_example(params, sizes, rng):
    given = prefill_example(params, {**sizes, "tokens": sizes["seqs"]}, rng)
    return {"token_ids": given["token_ids"], "batch": given["batch"]}


def declare(function, axes, tokens, example):
    return jax_step(
        function,
        params=LlamaParams,
        arguments=lambda params: {**state(params), **tokens, "batch": BATCH},
        results=lambda params: {"next_ids": Leaf("int32", ("seqs",))},
        donate=["kv_cache"],
        axes=axes,
        static_sizes=("num_pages",),
        unpadded=["seqs"],
        example=example,
    )


PREFILL = declare(prefill, ("tokens", "seqs", "pages_per_seq"), PREFILL_TOKENS, prefill_example)
DECODE = declare(decode, ("seqs", "pages_per_seq"), {"token_ids": Leaf("int32", ("seqs",))}, decode_example)
