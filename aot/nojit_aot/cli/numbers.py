"""The type of options that take a real number."""

import math
from typing import Any

import click


class NumberRange(click.FloatRange):
    """A `FloatRange` that also refuses NaN, which passes every range check. Without a maximum, inf means no limit."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if math.isnan(number := float(super().convert(value, param, ctx))):
            self.fail(f"expected a number, found {value}", param, ctx)
        return number
