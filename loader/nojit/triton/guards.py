"""Call guards for recorded kernels: the generated function that `kernel[grid](...)` calls.

One guard serves all launches whose arguments have the same Python types. It builds a key of all else that decides
the variant (dtypes, hints, constexprs, options, device and stream), looks up a `BoundLaunch`, packs and launches. So
every hint is checked at every launch.
"""

import inspect
from collections.abc import Callable
from typing import Any

from nojit.triton import triton_private
from nojit.triton.guard_source import GuardSource

# These get parameters of their own, which is faster than collecting them in a dict.
_USUAL_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
# In a guard's table. Only a program that keeps making new streams, constants or autotune keys comes near it.
_MOST_KEYS = 4096


def kernel_guard(
    source: GuardSource, kernel: Any, table: Any, unknown: Callable[..., Any], otherwise: Callable[..., Any]
) -> Callable[..., Any]:
    """Generate `launch(grid, *args, **kwargs)` for a `JITFunction`. `_nj_stream=` overrides the current stream.

    Args:
        table: from a key to its `BoundLaunch`.
        unknown: called as `unknown(key, grid, args, kwargs, stream)` for a key that is not in `table`.
        otherwise: called as `otherwise(grid, args, kwargs, stream)` for other types, or once the kernel has changed.
    """
    name, names = source.name, kernel.arg_names
    for each in names:
        source.argument(each, each)
    options = [option for option in _USUAL_OPTIONS if option not in names]
    source.parameters = _parameters(source, kernel, options)
    keeps_call = not _binds_by_name_alone(kernel)
    call = (
        "*_nj_call" if keeps_call else f"({''.join(f'{each}, ' for each in names)}), {{{_by_name(options)}**_nj_more}}"
    )
    source.add(
        f"if not ({' and '.join(source.take_tests()) or True}): return {name(otherwise)}(_nj_grid, {call}, _nj_stream)"
    )
    more_key = *options, f"{name(repr)}(_nj_more) if _nj_more else 0", *[f"{name(len)}(_nj_call[0])"] * keeps_call
    source.add_look_up(table, more_key, "_nj_stream")
    source.add(f"if _nj is None: return {name(unknown)}(_nj_key, _nj_grid, {call}, _nj_stream)")
    source.add_launch(f"{{{_by_name(names)}}}")
    guard = source.function()

    def with_call(_nj_grid: Any, /, *args: Any, _nj_stream: int | None = None, **kwargs: Any) -> Any:
        return guard(_nj_grid, *args, _nj_stream=_nj_stream, _nj_call=(args, kwargs), **kwargs)

    return with_call if keeps_call else guard


def _binds_by_name_alone(kernel: Any) -> bool:
    """Tell whether a launch means the same whichever of its arguments go by position.

    It does not if a parameter has the name of an option, such as `launch_pdl`, which only a keyword sets.
    """
    is_plain = all(each.kind == each.POSITIONAL_OR_KEYWORD for each in kernel.signature.parameters.values())
    return is_plain and triton_private.OPTION_NAMES.isdisjoint(kernel.arg_names)


def _by_name(names: list[str]) -> str:
    """Return the source of a dict's items, for variables of these names."""
    return "".join(f"{name!r}: {name}, " for name in names)


def remember(table: dict[Any, Any], key: Any, entry: Any) -> None:
    if len(table) >= _MOST_KEYS:
        table.clear()
    table[key] = entry


def _parameters(source: GuardSource, kernel: Any, options: list[str]) -> list[str]:
    """The kernel's own parameters, so that Python itself binds the arguments and reports a wrong call."""
    listed, star = ["_nj_grid"], ["*"]
    parameter: inspect.Parameter
    for parameter in kernel.signature.parameters.values():
        if parameter.kind == parameter.VAR_POSITIONAL:
            listed, star = [*listed, f"*{parameter.name}"], []
            continue
        if parameter.kind == parameter.KEYWORD_ONLY:
            listed, star = [*listed, *star], []
        has_default = parameter.default is not parameter.empty
        listed.append(f"{parameter.name}={source.name(parameter.default)}" if has_default else parameter.name)
    return [*listed, *star, *(f"{option}=None" for option in (*options, "_nj_stream", "_nj_call")), "**_nj_more"]
