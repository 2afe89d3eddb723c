"""Attention in Pallas, for TPUs and, through Pallas's interpreter, for `cpu`."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from nojit_aot import Target


def fits_tpu(tiling_for: str) -> Callable[[Any, Target, Mapping[str, int]], None]:
    """Return an `Op.check` that calls `tiling_for`, a "module:function", so that only TPU targets import JAX."""

    def check(params: Any, target: Target, sizes: Mapping[str, int]) -> None:
        if target.platform == "tpu":
            pkgutil.resolve_name(tiling_for)(params, target, sizes)

    return check
