"""The ops of declared_ops.py, over other packages' kernels. Only their host functions import those packages."""

import dataclasses

import ml_dtypes
import numpy as np

from nojit_aot import Array, Op, Scalar, Signature

HEADS, HEAD_DIM = 16, 128
# Each token goes to TOP_K experts, and an expert's tokens are padded to whole blocks.
TOP_K, BLOCK_ROWS = 2, 64


def _rms_norm_signature(params):
    x, out = (Array(name, "bfloat16", ("tokens", "width")) for name in ("x", "out"))
    return Signature(
        arrays=(x, Array("weight", "bfloat16", ("width",))),
        scalars=(Scalar("eps", "float32", 1e-6),),
        results=(out, Array("inverse_rms", "float32", ("tokens",))),
        multiples={"width": 16},
    )


def _rms_norm(params, x, weight, eps):
    x = x.astype(np.float64)
    inverse_rms = (np.square(x).mean(1) + eps) ** -0.5
    return x * inverse_rms[:, None] * weight.astype(np.float64), inverse_rms


RMS_NORM = Op(
    axes=("tokens", "width"), signature=_rms_norm_signature, reference=_rms_norm, cuda="declared.liger:rms_norm"
)


def _delta_rule_signature(params):
    q, k, v, out = (Array(name, "bfloat16", ("tokens", HEADS, HEAD_DIM)) for name in ("q", "k", "v", "out"))
    gates = Array("log_decay", "float32", ("tokens", HEADS)), Array("beta", "bfloat16", ("tokens", HEADS))
    return Signature(arrays=(q, k, v, *gates), results=(out,))


def _delta_rule_example(params, sizes, rng):
    k = rng.standard_normal((sizes["tokens"], HEADS, HEAD_DIM), np.float32)
    log_decay, beta = rng.random((2, sizes["tokens"], HEADS), np.float32)
    return {
        "k": (k / np.linalg.norm(k, axis=-1, keepdims=True)).astype(ml_dtypes.bfloat16),
        "log_decay": log_decay / -16,
        "beta": beta.astype(ml_dtypes.bfloat16),
    }


def _delta_rule(params, q, k, v, log_decay, beta):
    """Run the recurrence one token at a time."""
    q, k, v, beta = (array.astype(np.float32) for array in (q, k, v, beta))
    state, out = np.zeros((HEADS, HEAD_DIM, HEAD_DIM), np.float32), np.empty_like(v)
    for at in range(len(q)):
        state *= np.exp(log_decay[at, :, None, None])
        correction = beta[at, :, None, None] * (v[at, :, None] - k[at, :, None] @ state)
        state += k[at, :, :, None] * correction
        out[at, :, None] = q[at, :, None] @ state
    return out * HEAD_DIM**-0.5


DELTA_RULE = Op(
    axes=("tokens",),
    signature=_delta_rule_signature,
    example=_delta_rule_example,
    reference=_delta_rule,
    cuda="declared.fla:gated_delta_rule",
)


@dataclasses.dataclass(frozen=True)
class MoeParams:
    declares_multiples: bool = True


def _moe_signature(params):
    return Signature(
        arrays=(
            Array("x", "bfloat16", ("tokens", "width")),
            Array("weights", "bfloat16", ("experts", "hidden", "width")),
            Array("gates", "float32", ("tokens", TOP_K)),
            # Positions in the flattened `gates`, sorted by expert. Any later position is padding.
            Array("routes", "int32", ("blocks", BLOCK_ROWS)),
            Array("block_experts", "int32", ("blocks",)),
            Array("live_rows", "int32", (1,)),
        ),
        results=(Array("out", "bfloat16", ("tokens", TOP_K, "hidden")),),
        multiples={"width": 16, "hidden": 16} if params.declares_multiples else None,
    )


def _moe_example(params, sizes, rng):
    tokens, experts = sizes["tokens"], sizes.get("experts", 8)
    chosen = rng.random((tokens, experts)).argsort()[:, :TOP_K].ravel()
    lists = [np.flatnonzero(chosen == expert) for expert in range(experts)]
    padded = [np.pad(each, (0, -len(each) % BLOCK_ROWS), constant_values=len(chosen)) for each in lists]
    routes = np.concatenate(padded).astype(np.int32).reshape(-1, BLOCK_ROWS)
    weights = rng.standard_normal((experts, sizes.get("hidden", 272), sizes.get("width", 208)), np.float32)
    return {
        "weights": weights.astype(ml_dtypes.bfloat16),
        "gates": rng.uniform(0.3, 0.7, (tokens, TOP_K)).astype(np.float32),
        "routes": routes,
        "block_experts": chosen[routes[:, 0]].astype(np.int32),
        "live_rows": np.array([routes.size], np.int32),
    }


def _moe(params, x, weights, gates, routes, block_experts, live_rows):
    out = np.zeros((gates.size, weights.shape[1]))
    for block, expert in zip(routes[: live_rows[0] // BLOCK_ROWS], block_experts, strict=False):
        rows = block[block < gates.size]
        out[rows] = x[rows // TOP_K].astype(np.float64) @ weights[expert].astype(np.float64).T
    return out.reshape(*gates.shape, -1) * gates[..., None]


MOE = Op(
    params=MoeParams,
    axes=("tokens",),
    signature=_moe_signature,
    example=_moe_example,
    reference=_moe,
    cuda="declared.vllm:fused_moe",
)
