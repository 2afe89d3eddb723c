"""Convert narrow floats with 32-bit arithmetic, which every TPU has and no compiler can optimize away."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


def unsigned(dtype: Any) -> Any:
    return jnp.dtype(f"uint{8 * jnp.dtype(dtype).itemsize}")


def as_bits(array: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(array, unsigned(array.dtype))


def quantize(array: jax.Array, scale: jax.Array, dtype: Any) -> jax.Array:
    """Return `array / scale`, clipped and rounded to the nearest value of `dtype`, as float32."""
    info = jnp.finfo(dtype)
    array = array.astype(jnp.float32)
    # XLA turns division by a scalar into multiplication by its reciprocal, which rounds differently.
    scale, dropped = jnp.where(array == array, scale, 1), _MANTISSA_BITS - info.nmant
    quotient = _divide_for_rounding(array, scale, dropped) if dropped else lax.div(array, scale)
    array = jnp.clip(quotient, -float(info.max), float(info.max))
    if not dropped:
        return array
    rounded = _round_bits(array, dropped)
    if info.minexp > 1 - _EXPONENT_BIAS:
        step = float(info.smallest_subnormal)
        subnormal = lax.round(array * (1 / step), lax.RoundingMethod.TO_NEAREST_EVEN) * step
        rounded = jnp.where(jnp.abs(array) < float(info.smallest_normal), subnormal, rounded)
    return jnp.where(array == array, rounded, array)


def _round_bits(array: jax.Array, dropped: int) -> jax.Array:
    """Round float32 to its nearest value whose last `dropped` bits are zero. Ties go to even."""
    bits = lax.bitcast_convert_type(array, jnp.int32)
    bits = (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) & -(1 << dropped)
    return lax.bitcast_convert_type(bits, jnp.float32)


def _divide_for_rounding(array: jax.Array, scale: jax.Array, dropped: int) -> jax.Array:
    """Return `array / scale`, on the right side of every tie of `_round_bits` even if division is inexact.

    A TPU's may be off by 198 ULPs. So this takes the nearest result or tie, and divides only the exact remainder.
    """
    rough = lax.div(array, scale)
    # Each of these has at most 12 significant bits, so their products are exact.
    nearest, high = _round_bits(rough, dropped - 1), _round_bits(scale, 12)
    refined = nearest + lax.div((array - nearest * high) - nearest * (scale - high), scale)
    # Leave zeros, infinities, and remainders that underflow.
    is_sound = (jnp.abs(refined - rough) < jnp.abs(rough) * 2.0**-12) & (jnp.minimum(jnp.abs(array), scale) > 2.0**-90)
    return jnp.where(is_sound, refined, rough)


def widen(words: jax.Array, dtype: Any) -> jax.Array:
    """Return the `dtype` number in the low bits of each uint32 of `words` as float32. Infinities may become NaN."""
    info = jnp.finfo(dtype)
    top = lax.bitcast_convert_type(words << 32 - info.bits, jnp.int32)
    if info.minexp == 1 - _EXPONENT_BIAS:
        return lax.bitcast_convert_type(top, jnp.float32)
    # Shift the exponent into place and rebias it. Subnormals are corrected below.
    moved = ((top & 0x7FFFFFFF) >> 8 - info.nexp) + (_EXPONENT_BIAS - 1 + info.minexp << _MANTISSA_BITS)
    value = lax.bitcast_convert_type(moved, jnp.float32)
    value = jnp.where(value < float(info.smallest_normal), 2 * value - float(info.smallest_normal), value)
    value = jnp.where(value > float(info.max), jnp.nan, value)
    return jnp.where(top < 0, -value, value)
