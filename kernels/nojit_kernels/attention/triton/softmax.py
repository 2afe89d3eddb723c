"""The online softmax. Scores are kept in base 2, where an exponential is one instruction."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# The largest score, and the peak, of a row that has seen no key. It is finite, so that differences are never NaN.
NO_PEAK = tl.constexpr(-3.4028234663852886e38)
# A product of scales may round to 0, which would make a hidden score NaN.
_LEAST_FACTOR = tl.constexpr(2.0**-125)
_LIMIT_SCALE = tl.constexpr(2.0**26)


@triton.jit
def _down_rows(scale: tl.tensor) -> tl.tensor:
    """Broadcast a scale, which is one number or one for each row, over a tile."""
    if len(tl.cast(scale, tl.float32).shape) == 1:
        scale = scale[:, None]
    return scale


@triton.jit
def _tanh(products: tl.tensor, scale: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return tanh(products * scale). The hardware's has 11 good bits: enough for bfloat16, but not for float16."""
    x, denominator = products * scale, tl.exp2(products * (scale * (2.0 * LOG2_E))) + 1.0
    if config.dtype == "bfloat16":
        value = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    elif config.dtype == "float16" and config.soft_cap <= 256:
        root = tl.rsqrt(denominator)  # one instruction, where a division is five
        value = 1.0 - 2.0 * (root * root)
    else:
        # Near 0 the difference cancels, and the series does not.
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        value = tl.where(square < 0.0625, series, 1.0 - 2.0 / denominator)
    return value


@triton.jit
def score(
    products: tl.tensor,
    scale: tl.tensor,
    slopes: tl.tensor,
    distance: tl.tensor,
    lead: tl.tensor,
    masked: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Return the scores, still without `score_factor`, which `softmax_step` folds into a subtraction.

    A query stands `distance + lead` positions after a key. Only `lead` changes from tile to tile.
    """
    if config.soft_cap > 0:
        products = _tanh(products, _down_rows(scale / config.soft_cap), config)
        scale = config.soft_cap
    if config.alibi:
        products = products * scale - slopes[:, None] * (distance + lead).to(tl.float32)
    if masked:
        visible = distance >= -lead
        if config.window:
            visible &= distance < config.window - lead
        products = tl.where(visible, products, -float("inf"))
    return products


@triton.jit
def score_factor(scale: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return the positive factor that takes the result of `score` to base 2."""
    if config.alibi:
        scale = 1.0
    elif config.soft_cap > 0:
        scale = config.soft_cap
    return tl.maximum(scale * LOG2_E, _LEAST_FACTOR)


@triton.jit
def _rounded_product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Multiply and round. The compiler may fuse a plain product into the next subtraction, unrounded."""
    return tl.fma(left, right, 0.0)


@triton.jit
def _limit_factor(factor: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Return `factor`, or for a row with huge scores the power of two that takes `largest` into [2^27, 2^28).

    A weight is exp2(fma(score, factor, -offset)), where the offset is `largest * factor`, rounded. That rounding error
    scales all weights of a row alike, so it cancels, but past 2^28 it can exceed 8 and overflow float16 weights. There,
    neighbouring floats are so far apart that only the largest scores have weight. That is still so with the smaller
    factor, whose product is exact. Subtracting before multiplying would instead cost an instruction for each score.
    """
    # Inverting the exponent's bits turns 2^e into 2^(1 - e).
    inverse = (~largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.minimum(inverse * _LIMIT_SCALE, factor)


@triton.jit
def softmax_step(
    scores: tl.tensor, tile_largest: tl.tensor, factor: tl.tensor, largest: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's weights, the decay of all earlier weights, and each row's largest score so far.

    `tile_largest` is each row's largest of `scores`, and `largest` that of the earlier tiles, or `NO_PEAK`.
    """
    new_largest = tl.maximum(largest, tile_largest)
    factor = _limit_factor(factor, new_largest)
    offset = _rounded_product(new_largest, factor)
    weights = tl.exp2(tl.fma(scores, factor[:, None], offset[:, None] * -1.0))
    return weights, tl.exp2(_rounded_product(largest, factor) - offset), new_largest


@triton.jit
def to_peak(largest: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Turn each row's largest score into its peak: the base-4 logarithm of what its weights were divided by.

    In base 2, the largest finite scores would overflow.
    """
    return tl.where(largest == NO_PEAK, NO_PEAK, _rounded_product(largest, factor * 0.5))


@triton.jit
def rescale(peak: tl.tensor, new_peak: tl.tensor) -> tl.tensor:
    """Return the factor that moves weights from `peak` to `new_peak`."""
    return tl.exp2((peak - new_peak) * 2.0)


@triton.jit
def fold(
    sums: tl.tensor,  # [rows, dims]
    peak: tl.tensor,  # [rows]
    total: tl.tensor,  # [rows]
    more_sums: tl.tensor,
    more_peak: tl.tensor,
    more_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add one partial result to another. If either has seen no key, the other comes back with the same bits."""
    new_peak = tl.maximum(peak, more_peak)
    decay, weight = rescale(peak, new_peak), rescale(more_peak, new_peak)
    return (
        tl.fma(more_sums, weight[:, None], sums * decay[:, None]),
        new_peak,
        tl.fma(more_total, weight, total * decay),
    )


@triton.jit
def close_softmax(
    peak: tl.tensor, total: tl.tensor, sink: tl.tensor, head: tl.tensor, valid: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For rows that have seen all their keys, return the factor for their sums and the log of their denominator.

    The sink joins here, so that it is counted once however the keys were split.
    """
    decay = 1.0
    if sink is not None:
        sink_peak = _rounded_product(tl.load(sink + head, valid, other=0.0), LOG2_E / 2)
        new_peak = tl.maximum(peak, sink_peak)
        decay = rescale(peak, new_peak)
        total = total * decay + rescale(sink_peak, new_peak)
        peak = new_peak
    return tl.where(total == 0, 0.0, decay / total), (peak + tl.log2(total) * 0.5) * (2 * LN_2)
