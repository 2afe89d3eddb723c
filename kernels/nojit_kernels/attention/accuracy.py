"""Check attention's results against the reference's, for each token and head.

A norm over the whole output would miss a wrong long decode, since a mean over n values shrinks as 1 / sqrt(n).
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nojit_kernels.attention.params import AttentionParams
from nojit_kernels.common.exact import compare_bits

# The limit of |found - expected| / |expected| on unit normal inputs. A 16-bit kernel rounds twice, the softmax weights
# and the output, each by at most the unit roundoff u: 2^-8 for bfloat16 and 2^-11 for float16. The values are
# independent, so the weights' errors shrink with the context as the output does: about 2u bounds both at any length.
# An fp8 cache adds nothing: it is widened exactly, and the reference reads the same quantized values.
TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5}
# Scores are float32 sums, and their absolute error is the weights' relative error. This is its limit for each unit of
# their standard deviation. It matters only for float32 with a scale well above 1 / sqrt(head_dim).
_SCORE_ERROR = 5e-6
# The relative error of a GPU's own tanh, which caps 16-bit scores.
_TANH_ERROR = 2.0**-11


def compare(params: AttentionParams, name: str, found: NDArray[Any], expected: NDArray[Any]) -> str | None:
    """Say how the result `name`, `found`, differs from the reference's `expected`. Return None if it is accurate."""
    if name == "kv_cache":
        return compare_bits(params, name, found, expected)
    if found.shape != expected.shape:
        return f"expected the shape {list(expected.shape)}, found {list(found.shape)}"
    error, size, limit = (_lse_errors if name == "lse" else _output_errors)(params, found, expected)
    if len(wrong := np.argwhere(~(error <= limit))):
        token, head = wrong[0]
        return (
            f"{len(wrong)} of {error.size} (token, head) pairs are wrong; token {token}, head {head} has an error of "
            f"{error[token, head]:.2e} in {size[token, head]:.2e}, and the limit is {limit[token, head]:.2e}"
        )
    # Over the whole batch, the allowance for large scores averages out.
    error, size, tolerance = np.linalg.norm(error), np.linalg.norm(size), TOLERANCES[params.dtype]
    return None if error <= tolerance * size else f"the relative error is {error / size:.2e}, past {tolerance:.0e}"


def _row_tolerance(params: AttentionParams) -> float:
    if params.dtype != "float32":
        return TOLERANCES[params.dtype]
    deviation: float = params.softmax_scale * getattr(params, "k_scale", 1) * math.sqrt(params.head_dim)
    return max(TOLERANCES[params.dtype], _SCORE_ERROR * deviation)


def _output_errors(params: AttentionParams, found: NDArray[Any], expected: NDArray[Any]) -> tuple[Any, Any, Any]:
    """Return the error, the expected norm and the limit, each [tokens, q_heads]. A zero row must be exactly zero."""
    import ml_dtypes  # imported late, since it is slow to import and a cached build needs none of it

    error, size = (np.sqrt(np.einsum("thd,thd->th", rows, rows)) for rows in (expected - found, expected))
    # Outputs this small underflow: gradually in float16, and perhaps straight to zero in the other dtypes.
    underflow = max(float(ml_dtypes.finfo(params.dtype).smallest_subnormal), 2.0**-126) * math.sqrt(params.head_dim)
    return error, size, _row_tolerance(params) * size + np.where(size > 0, underflow, 0)


def _lse_errors(params: AttentionParams, found: NDArray[Any], expected: NDArray[Any]) -> tuple[Any, Any, Any]:
    """Return the same for `lse`. Its absolute error is the denominator's relative error, plus that of the scores."""
    error = np.abs(np.subtract(expected, found, out=np.zeros(found.shape), where=found != expected))
    size = np.abs(np.where(np.isinf(expected), 0, expected))
    return error, size, np.maximum(_row_tolerance(params), min(TOLERANCES[params.dtype], _TANH_ERROR) * size)
