"""The online softmax. Scores are kept in base 2, where an exponential is one instruction."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# The peak of a row that has seen no key. It is finite, so that differences of peaks are never NaN.
NO_PEAK = tl.constexpr(-1e38)
# A product of scales may round to 0, which would make a hidden score NaN.
_LEAST_FACTOR = tl.constexpr(2.0**-126)


@triton.jit
def _down_rows(scale: tl.tensor) -> tl.tensor:
    """A scale is one number, or one for each row."""
    if len(tl.cast(scale, tl.float32).shape) == 1:
        scale = scale[:, None]
    return scale


@triton.jit
def _tanh(products: tl.tensor, scale: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Of `products * scale`. The hardware's own has 11 good bits: more than bfloat16 has, and too few for float16."""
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
) -> tuple[tl.tensor, tl.tensor]:
    """Scores, and the positive factor that takes them to base 2, which `softmax_step` folds into a subtraction.

    A query stands `distance + lead` positions after a key. Only `lead` changes from tile to tile.
    """
    if config.soft_cap > 0:
        products = _tanh(products, _down_rows(scale / config.soft_cap), config)
        scale = config.soft_cap
    if config.alibi:
        products = products * scale - slopes[:, None] * (distance + lead).to(tl.float32)
        scale = 1.0
    if masked:
        visible = distance >= -lead
        if config.window:
            visible &= distance < config.window - lead
        products = tl.where(visible, products, -float("inf"))
    return products, tl.maximum(scale * LOG2_E, _LEAST_FACTOR)


@triton.jit
def softmax_step(
    scores: tl.tensor, largest: tl.tensor, factor: tl.tensor, peak: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From a tile of scores and each row's `largest`: the weights, the decay of all before them, and the new peak."""
    new_peak = tl.maximum(peak, largest * factor)
    return tl.exp2(scores * _down_rows(factor) - new_peak[:, None]), tl.exp2(peak - new_peak), new_peak


@triton.jit
def close_softmax(
    peak: tl.tensor, total: tl.tensor, sink: tl.tensor, head: tl.tensor, valid: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For rows that have seen all their keys: the factor for their sums, and the log of their denominator.

    The sink joins here, so that it is counted once however the keys were split.
    """
    decay = 1.0
    if sink is not None:
        sink_score = tl.load(sink + head, valid, other=0.0) * LOG2_E
        new_peak = tl.maximum(peak, sink_score)
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.exp2(sink_score - new_peak)
        peak = new_peak
    return tl.where(total == 0, 0.0, decay / total), (peak + tl.log2(total)) * LN_2
