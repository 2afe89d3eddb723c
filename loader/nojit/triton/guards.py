"""Call guards for recorded kernels: the generated function that `kernel[grid](...)` calls.

One guard serves all launches whose arguments have the same Python types. It builds a key of all else that decides
the launch (dtypes, hints, constexprs, options, device, stream and thread), looks up a `BoundLaunch`, packs and
launches. So every hint is checked at every launch.
"""

import inspect
from collections.abc import Callable
from typing import Any

from nojit.triton import triton_private
from nojit.triton.guard_source import GuardSource

# These get parameters of their own, which is faster than collecting them in a dict.
_USUAL_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
# In a guard's table. Only a program that keeps making new threads, streams, constants or autotune keys comes near it.
_MOST_KEYS = 4096


Guard = Callable[..., Any]
# Takes a launch that a guard cannot serve: (grid, args, kwargs, stream).
Fallback = Callable[[Any, tuple[Any, ...], dict[str, Any], int | None], Any]

_DECLINED = object()


class Guards:
    """The guards of one kernel or wrapper.

    A program may keep `kernel[grid]`, and so a guard, for as long as it likes. Any guard therefore hands the launches
    that it cannot serve to all the others, older and newer.
    """

    def __init__(self, without_guard: Fallback) -> None:
        """`without_guard` serves the launches that no guard takes."""
        self._without_guard = without_guard
        self.clear()

    def clear(self) -> None:
        """Start again with no guards. The old ones watch `generation`, and so serve nothing more."""
        self.generation = object()
        self._guards: list[Guard] = []
        # What `kernel[grid]` calls: the newest guard.
        self.launch: Guard = self._launch_with_any

    def add(self, make: Callable[[Fallback], Guard]) -> Guard:
        """Add `make(otherwise)`, a guard whose parameter `_nj_otherwise` has the default `otherwise`."""
        guard: Guard = make(lambda grid, args, kwargs, stream: self._dispatch(guard, grid, args, kwargs, stream))
        self._guards, self.launch = [guard, *self._guards], guard
        return guard

    def _launch_with_any(self, grid: Any, /, *args: Any, _nj_stream: int | None = None, **kwargs: Any) -> Any:
        return self._dispatch(None, grid, args, kwargs, _nj_stream)

    def _dispatch(
        self, tried: Guard | None, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stream: int | None
    ) -> Any:
        for guard in self._guards:
            if guard is not tried:
                result = guard(grid, *args, _nj_stream=stream, _nj_otherwise=_decline, **kwargs)
                if result is not _DECLINED:
                    return result
        return self._without_guard(grid, args, kwargs, stream)


def _decline(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stream: int | None) -> object:
    return _DECLINED


def kernel_guard(
    source: GuardSource, kernel: Any, table: Any, unknown: Callable[..., Any], otherwise: Fallback
) -> Guard:
    """Generate `launch(grid, *args, **kwargs)` for a `JITFunction`. `_nj_stream=` overrides the current stream.

    Args:
        table: from a key to its `BoundLaunch`.
        unknown: called as `unknown(key, grid, args, kwargs, stream)` for a key that is not in `table`.
        otherwise: called for arguments of other types, or once the kernel has changed.
    """
    name, names = source.name, kernel.arg_names
    for each in names:
        source.argument(each, each)
    options = [option for option in _USUAL_OPTIONS if option not in names]
    # A parameter such as `launch_pdl` is also an option, but only if it is passed by keyword.
    also_options = [each for each in names if each in triton_private.OPTION_NAMES]
    is_plain = all(each.kind == each.POSITIONAL_OR_KEYWORD for each in kernel.signature.parameters.values())
    needs_call = bool(also_options) or not is_plain
    parameters = *_parameters(source, kernel), *(f"{option}=None" for option in options)
    if needs_call:
        source.parameters = ["_nj_call", "_nj_stream", "_nj_otherwise", *parameters, "**_nj_more"]
    else:
        source.parameters = [*parameters, "_nj_stream=None", f"_nj_otherwise={name(otherwise)}", "**_nj_more"]
    by_position = "".join(f"{each}, " for each in names)
    call = "*_nj_call" if needs_call else f"({by_position}), {{{_by_name(options)}**_nj_more}}"
    source.add(f"if not ({' and '.join(source.take_tests())}): return _nj_otherwise(_nj_grid, {call}, _nj_stream)")
    keywords = [f"_nj_call[1].get({each!r})" for each in also_options]
    source.add_look_up(table, [*options, *keywords, f"{name(repr)}(_nj_more) if _nj_more else 0"], "_nj_stream")
    source.add(f"if _nj is None: return {name(unknown)}(_nj_key, _nj_grid, {call}, _nj_stream)")
    source.add_launch(f"{{{_by_name(names)}}}")
    guard = source.function()

    def with_call(
        _nj_grid: Any, /, *args: Any, _nj_stream: int | None = None, _nj_otherwise: Fallback = otherwise, **kwargs: Any
    ) -> Any:
        return guard((args, kwargs), _nj_stream, _nj_otherwise, _nj_grid, *args, **kwargs)

    return with_call if needs_call else guard


def _by_name(names: list[str]) -> str:
    """Return the source of a dict's items, for variables of these names."""
    return "".join(f"{name!r}: {name}, " for name in names)


def remember(table: dict[Any, Any], key: Any, entry: Any) -> None:
    if len(table) >= _MOST_KEYS:
        table.clear()
    table[key] = entry


def _parameters(source: GuardSource, kernel: Any) -> list[str]:
    """Return the kernel's own parameters, so that Python itself binds the arguments and reports a wrong call."""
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
    return [*listed, *star]
