"""The online softmax, for the query rows of one KV head."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nojit_kernels.attention.pallas.machine import Ref

# Finite, so that a row that has seen no key yet gives exp(-inf - peak) = 0 and not NaN.
_LOWEST = float(jnp.finfo(jnp.float32).min)


class Softmax(NamedTuple):
    """Float32 [any, rows, lanes]. `peak` and `total` repeat one number across a register's lanes."""

    peak: Ref
    total: Ref
    weighted: Ref

    def reset(self, head: Any) -> None:
        for ref, value in zip(self, (_LOWEST, 0, 0), strict=True):
            ref[head] = jnp.full(ref.shape[1:], value, jnp.float32)

    def update(self, head: Any, scores: jax.Array, values: jax.Array, axis: int) -> None:
        """Take in `scores` [rows, keys], which are -inf where masked, and `values`, one for each key along `axis`."""
        before = self.peak[head]
        peak = jnp.maximum(before, scores.max(axis=1, keepdims=True))
        weights, decay = jnp.exp(scores - across(peak, scores)), jnp.exp(before - peak)
        self.peak[head] = peak
        self.total[head] = decay * self.total[head] + weights.sum(axis=1, keepdims=True)
        added = matmul(weights.astype(values.dtype), values, contract=axis)
        self.weighted[head] = across(decay, added) * self.weighted[head] + added

    def finish(self, rows: Any, sink: jax.Array | None, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The output, times `scale`, and the log of the denominator, which `sink` joins as one more logit."""
        peak, total, weighted = (ref[rows] for ref in self)
        if sink is not None:
            before, peak = peak, jnp.maximum(peak, sink)
            decay = jnp.exp(before - peak)
            total, scale = decay * total + jnp.exp(sink - peak), decay * scale
        return weighted * across(scale / jnp.where(total == 0, 1, total), weighted), peak + jnp.log(total)


def across(statistic: jax.Array, like: jax.Array) -> jax.Array:
    """A number for each row, as wide as `like`. Repeating whole registers costs nothing."""
    width = statistic.shape[1]
    return statistic if width == 1 else jnp.hstack([statistic] * (like.shape[1] // width))


def matmul(left: jax.Array, right: jax.Array, contract: int) -> jax.Array:
    """Contracts the columns of `left` with axis `contract` of `right`."""
    # Unless asked, a TPU rounds float32 operands to bfloat16.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(left, right, (((1,), (contract,)), ((), ())), precision, jnp.float32)
