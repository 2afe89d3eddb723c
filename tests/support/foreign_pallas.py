"""Steps around two Pallas kernels that ship with JAX. Neither is told where it runs."""

import numpy as np

from nojit_aot import Leaf, jax_step

HEADS = Leaf("float32", (1, 2, "tokens", 128))
EXPERTS, WIDTH = 3, 128


def attend(xla, params, *, q, k, v):
    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

    return flash_attention(q, k, v, causal=True, sm_scale=0.1)


def attend_reference(params, *, q, k, v):
    scores = np.where(np.tri(q.shape[2], dtype=bool), 0.1 * np.float64(q) @ k.swapaxes(2, 3), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def route(xla, params, *, x, experts, group_sizes):
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    return gmm(x, experts, group_sizes)


def route_reference(params, *, x, experts, group_sizes):
    return np.einsum("td,tde->te", np.float64(x), np.repeat(experts, group_sizes, axis=0))


def _attention(reference):
    arguments, results = dict.fromkeys("qkv", HEADS), {"out": HEADS}
    return jax_step(
        attend, arguments=lambda _: arguments, results=lambda _: results, axes=("tokens",), reference=reference
    )


FLASH = _attention(attend_reference)
FLASH_WITH_WRONG_REFERENCE = _attention(lambda params, *, q, k, v: attend_reference(params, q=1.01 * q, k=k, v=v))
GMM = jax_step(
    route,
    arguments=lambda _: {
        "x": Leaf("float32", ("tokens", WIDTH)),
        "experts": Leaf("float32", (EXPERTS, WIDTH, WIDTH)),
        "group_sizes": Leaf("int32", (EXPERTS,)),
    },
    results=lambda _: {"out": Leaf("float32", ("tokens", WIDTH))},
    axes=("tokens",),
    reference=route_reference,
    example=lambda _, sizes, rng: {"group_sizes": np.int32(rng.multinomial(sizes["tokens"], [1 / EXPERTS] * EXPERTS))},
)
