"""The private parts of Triton that launch a kernel with the specialization of a build."""

from typing import Any

import triton

from nojit_aot.backends.cuda.triton_private import Specialized, name_arguments, specialize


def launch_as_built(built: Specialized | None, kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Do `kernel[grid](*args, **kwargs)`, with the specialization `built` if that is valid for this launch.

    If it is not, the build traced another launch than this one. Triton then decides, so the difference shows.
    """
    arguments, options = name_arguments(kernel, args, kwargs)
    if built is None or not _covers(built, specialize(kernel, arguments, options, built.target.arch)):
        kernel.run(*args, grid=grid, warmup=False, **kwargs)
        return
    sizes = grid(arguments) if callable(grid) else grid
    triton.compile(built.source, built.target, vars(built.options))[(*sizes, 1, 1)[:3]](*arguments.values())


def _covers(built: Specialized, actual: Specialized) -> bool:
    """Tell whether `built` is `actual`, except that it may assume less about sizes and addresses."""
    ours, theirs = built.source, actual.source
    return (
        (ours.fn.cache_key, built.options.hash()) == (theirs.fn.cache_key, actual.options.hash())
        and _accepts(tuple(built.types.values()), tuple(actual.types.values()))
        # The JIT makes a constant of any integer that equals 1.
        and all(ours.constants.get(path, 1) == value for path, value in theirs.constants.items())
        and all(hint in theirs.attrs.get(path, ()) for path, hints in ours.attrs.items() for hint in hints)
    )


def _accepts(built: Any, actual: Any) -> bool:
    if isinstance(built, tuple) and isinstance(actual, tuple):
        return len(built) == len(actual) and all(map(_accepts, built, actual))
    return bool(built == actual or (built in ("i32", "i64") and actual in ("i32", "constexpr")))
