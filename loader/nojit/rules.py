"""Check the values in index arrays against the signature's rules, for `load(check=True)`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nojit.errors import ArgumentError, CorruptBundleError
from nojit.format.expr import ELEMENT, OPERATORS, Operators, evaluate
from nojit.format.signature import Rule, Signature


def _element(array: Any, offset: Any) -> Any:
    # Offsets at which a rule does not apply may lie outside the array.
    return np.take(array, offset, mode="clip") if array.size else np.zeros_like(offset)


_ON_ARRAYS: Operators = {**OPERATORS, "min": np.minimum, "max": np.maximum, ELEMENT: _element}


def check_values(signature: Signature, values: Mapping[str, Any], to_host: Callable[[str], Any]) -> None:
    """Check every rule. `values` has the call's sizes and scalars, and `to_host(name)` returns an array in NumPy."""
    arrays = {name: to_host(name).astype(np.int64) for name in {rule.array for rule in signature.rules}}
    for rule in signature.rules:
        try:
            _check_rule(rule, {**values, **arrays})
        except (AttributeError, MemoryError, TypeError, ValueError) as error:
            raise CorruptBundleError(f"index.json: a rule about {rule.array} cannot be checked: {error}") from None


def _check_rule(rule: Rule, values: dict[str, Any]) -> None:
    counters = rule.over or {}
    ranges = [np.arange(evaluate(limit, values, _ON_ARRAYS)) for limit in counters.values()]
    values.update(zip(counters, np.ix_(*ranges), strict=True))
    parts = (evaluate(part, values, _ON_ARRAYS) for part in (rule.offset, rule.low, rule.high, rule.where))
    offset, low, high, where = (part.ravel() for part in np.broadcast_arrays(*parts))
    array = values[rule.array]
    found = _element(array, offset)
    for at in np.flatnonzero((where != 0) & ((found < low) | (found > high)))[:1]:
        position = [int(index) for index in np.unravel_index(offset[at], array.shape)]
        raise ArgumentError(f"{rule.array}{position} is {found[at]}; expected {low[at]} to {high[at]}: {rule.meaning}")
