"""The online softmax, for the query rows of one KV head."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nojit_kernels.attention.pallas.machine import Ref

# Finite, so that a row that has seen no key yet gives exp(-inf - row_max) = 0 and not NaN.
_LOWEST = float(jnp.finfo(jnp.float32).min)


class Softmax(NamedTuple):
    """The running state, each float32 [any, rows, lanes]. `row_max` and `row_sum` repeat across the lanes."""

    row_max: Ref
    row_sum: Ref
    accumulator: Ref

    def reset(self, head: Any) -> None:
        for ref, value in zip(self, (_LOWEST, 0, 0), strict=True):
            ref[head] = jnp.full(ref.shape[1:], value, jnp.float32)

    def update(self, head: Any, scores: jax.Array, values: jax.Array, axis: int) -> None:
        """Add `scores`, [rows, keys] with -inf where masked, and `values`, whose keys lie along `axis`."""
        before = self.row_max[head]
        row_max = jnp.maximum(before, scores.max(axis=1, keepdims=True))
        weights, decay = jnp.exp(scores - repeat_lanes(row_max, scores)), jnp.exp(before - row_max)
        self.row_max[head] = row_max
        self.row_sum[head] = decay * self.row_sum[head] + weights.sum(axis=1, keepdims=True)
        added = matmul(weights.astype(values.dtype), values, contract=axis)
        self.accumulator[head] = repeat_lanes(decay, added) * self.accumulator[head] + added

    def finish(self, rows: Any, sink: jax.Array | None, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the output of `rows` times `scale`, and their lse. `sink` is one more logit in the denominator."""
        row_max, row_sum, accumulator = (ref[rows] for ref in self)
        if sink is not None:
            before, row_max = row_max, jnp.maximum(row_max, sink)
            decay = jnp.exp(before - row_max)
            row_sum, scale = decay * row_sum + jnp.exp(sink - row_max), decay * scale
        out = accumulator * repeat_lanes(scale / jnp.where(row_sum == 0, 1, row_sum), accumulator)
        return out, row_max + jnp.log(row_sum)


def repeat_lanes(statistic: jax.Array, like: jax.Array) -> jax.Array:
    """Widen `statistic`, one number for each row, to the width of `like`. Repeating whole registers is free."""
    width = statistic.shape[1]
    return statistic if width == 1 else jnp.hstack([statistic] * (like.shape[1] // width))


def matmul(left: jax.Array, right: jax.Array, contract: int) -> jax.Array:
    """Contract the columns of `left` with axis `contract` of `right`."""
    # Unless asked, a TPU rounds float32 operands to bfloat16.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(left, right, (((1,), (contract,)), ((), ())), precision, jnp.float32)
