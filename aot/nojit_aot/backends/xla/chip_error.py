"""Bound the error that a TPU's own float32 arithmetic adds to a function's results."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import Literal, jaxprs_in_params
from jax.lax import Precision

_CHIP_COLUMNS = {"v4": 0, "v5e": 0, "v5p": 1, "v6e": 2, "7x": 3}
# The largest error of each primitive in ULPs, from https://docs.jax.dev/en/latest/accuracy.html (September 2026).
_ULPS = {
    "div": (198, 40, 1.5, 1.5),  # the page's `reciprocal`
    "reciprocal": (198, 40, 1.5, 1.5),
    "exp": (116, 109.5, 64.5, 65),
    "exp2": (141.5, 133, 90, 90),
    "expm1": (1772, 1357.5, 64, 63.5),
    "log": (4030.5, 62, 2.5, 2.5),
    "log1p": (4034, 2082.5, 2049, 2049),
    "logistic": (243, 124, 65.5, 64),
    "tanh": (1365.5, 92, 1.5, 1.5),
    "erf": (7.5, 8.5, 1.5, 1.5),
    "erfc": (145, 157, 124.5, 125),
    "erf_inv": (427, 65.5, 65, 65.5),
}
# A ULP is at most this fraction of its number.
_ULP = 2.0**-23
# Unless a float32 product asks for more precision, a TPU rounds both operands to bfloat16.
_BFLOAT16_PRODUCT = 2 * 2.0**-8


def chip_error(chip: str, jaxpr: Any) -> float:
    """Return the relative error that the TPU `chip` may add to `jaxpr`, to first order.

    Each kind of primitive counts twice, as it does in the numerator and the denominator of a softmax.
    """
    primitives = {each.primitive.name for each in _live_equations(jaxpr) if _takes_float32(each)}
    ulps = sum(_ULPS[name][_CHIP_COLUMNS[chip]] for name in primitives & _ULPS.keys())
    return 2 * ulps * _ULP + _BFLOAT16_PRODUCT * rounds_products(jaxpr)


def rounds_products(jaxpr: Any) -> bool:
    """Tell whether `jaxpr` has a float32 product whose operands a TPU rounds to bfloat16."""
    return any(_takes_float32(each) and _rounds_operands(each) for each in _live_equations(jaxpr))


def _live_equations(jaxpr: Any) -> Iterator[Any]:
    """Yield the equations that reach a result or have an effect, with those of loops and kernels."""
    needed = {value for value in jaxpr.outvars if not isinstance(value, Literal)}
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(value for value in equation.invars if not isinstance(value, Literal))
            yield equation
            for inner in jaxprs_in_params(equation.params):
                yield from _live_equations(inner)


def _takes_float32(equation: Any) -> bool:
    return any(str(getattr(value.aval, "dtype", None)) == "float32" for value in equation.invars)


def _rounds_operands(equation: Any) -> bool:
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return False
    return equation.params["precision"] in (None, (Precision.DEFAULT, Precision.DEFAULT))
