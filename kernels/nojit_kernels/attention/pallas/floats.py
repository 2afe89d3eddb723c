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
    array = jnp.clip(array / jnp.where(array == array, scale, 1), -float(info.max), float(info.max))
    dropped = _MANTISSA_BITS - info.nmant
    if not dropped:
        return array
    bits = lax.bitcast_convert_type(array, jnp.int32)
    bits = (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) & -(1 << dropped)  # ties go to even
    rounded = lax.bitcast_convert_type(bits, jnp.float32)
    if info.minexp > 1 - _EXPONENT_BIAS:
        step = float(info.smallest_subnormal)
        subnormal = lax.round(array * (1 / step), lax.RoundingMethod.TO_NEAREST_EVEN) * step
        rounded = jnp.where(jnp.abs(array) < float(info.smallest_normal), subnormal, rounded)
    return jnp.where(array == array, rounded, array)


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
