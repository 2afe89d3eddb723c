"""Convert to and from the cache's dtype. An fp8 cache is passed as bytes, since sm80 has no e4m3 type."""

import triton
import triton.language as tl


@triton.jit
def _round_to_fp8(value: tl.tensor, fraction_bits: tl.constexpr, bias: tl.constexpr, nan: tl.constexpr) -> tl.tensor:
    """Round to the nearest, ties to even. `value` is float32 and within range."""
    dropped: tl.constexpr = 23 - fraction_bits
    bits = value.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = ((size + ((1 << (dropped - 1)) - 1) + ((size >> dropped) & 1)) >> dropped) - (
        (127 - bias) << fraction_bits
    )
    # Adding a number whose last place is the smallest subnormal makes the hardware do the rounding.
    pivot: tl.constexpr = 1 << (dropped + 1 - bias)
    subnormal = (tl.abs(value) + pivot).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(size < ((128 - bias) << 23), subnormal, normal)
    return (tl.where(value != value, nan, code) | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def _clip(value: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    return tl.where(value > largest, largest, tl.where(value < -largest, -largest, value))  # keeps NaN


@triton.jit
def quantize(value: tl.tensor, scale: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Divide, clip and cast to what the cache holds."""
    if config.capability == 90:
        # Where float64 is fast. No quotient of two float32 is so near a tie that this would round it the other way.
        scaled = (value.to(tl.float32).to(tl.float64) * (1.0 / scale.to(tl.float64))).to(tl.float32)
    else:
        scaled = tl.div_rn(value.to(tl.float32), scale)
    if config.fp8 and config.capability >= 90:  # one instruction rounds and clips
        stored = scaled.to(tl.float8e4nv if config.cache_dtype == "float8_e4m3fn" else tl.float8e5)
        stored = stored.to(tl.uint8, bitcast=True)
    elif config.cache_dtype == "float8_e4m3fn":
        stored = _round_to_fp8(_clip(scaled, 448.0), 3, 7, 0x7F)
    elif config.cache_dtype == "float8_e5m2":
        stored = _round_to_fp8(_clip(scaled, 57344.0), 2, 15, 0x7E)
    elif config.cache_dtype == "float16":
        stored = _clip(scaled, 65504.0).to(tl.float16)
    elif config.cache_dtype == "bfloat16":
        stored = _clip(scaled, 3.3895313892515355e38).to(tl.bfloat16)
    else:
        stored = _clip(scaled, 3.4028234663852886e38)
    return stored


@triton.jit
def dequantize(stored: tl.tensor, dtype: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """Convert what the cache holds to `dtype`. This is exact."""
    if config.cache_dtype == "float8_e5m2":
        value = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif config.cache_dtype != "float8_e4m3fn":
        value = stored
    elif config.capability >= 89:
        value = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        size = stored.to(tl.uint16) & 0x7F
        # The same bits under float16's exponent bias, which is greater by 8.
        bits = tl.where(size == 0x7F, 0x7E00, size << 7) | ((stored.to(tl.uint16) & 0x80) << 8)
        value = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return value.to(dtype)
