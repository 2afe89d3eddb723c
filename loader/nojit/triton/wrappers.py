"""One call guard for a kernel together with its `triton.heuristics` and `triton.autotune`.

Going through each wrapper's `run` copies the arguments three times, which costs more than the launch. So the guard
computes the heuristics itself, and adds the autotune key to its own. For a new key it hands the launch to the
autotuner, and remembers what that did.
"""

import functools
from typing import Any

from triton.runtime.autotuner import Autotuner, Heuristics

from nojit.triton import guards, triton_private
from nojit.triton.compiled import ServedKernel
from nojit.triton.kernel_server import KernelServer
from nojit.triton.triton_private import OPTION_NAMES


class WrapperServer:
    """Serves `wrapper[grid](...)`, where heuristics wrap an autotuner that wraps a kernel; either may be missing."""

    def __init__(self, wrapper: Any, server: KernelServer | None) -> None:
        self._wrapper, self._server, inner = wrapper, server, wrapper
        # Each heuristic, by its name and the dict that holds it.
        self._heuristics: list[tuple[str, dict[str, Any]]] = []
        while _is_plain(inner, Heuristics):
            self._heuristics += [(name, inner.values) for name in inner.values]
            inner = inner.fn
        self._inner, self._tuner = inner, inner if _is_plain(inner, Autotuner) else None
        # None if launches must go through `run`: for a subclass, another order of wrappers, or a config's `pre_hook`.
        self.kernel: Any = server.kernel if server and self._can_stand_in(server.kernel) else None
        self.guards = guards.Guards(self._without_guard)

    def _can_stand_in(self, kernel: Any) -> bool:
        if self._tuner is None:
            return self._inner is kernel
        run_time = {parameter.name for parameter in kernel.params if not parameter.is_constexpr}
        is_simple = all(not config.pre_hook and run_time.isdisjoint(config.kwargs) for config in self._tuner.configs)
        return self._tuner.fn is kernel and is_simple

    def _without_guard(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stream: int | None) -> Any:
        """Launch as Triton's wrappers do, and make a guard for calls with these keywords and types."""
        named = dict(zip(self._wrapper.arg_names, args, strict=False), grid=grid, warmup=False, **kwargs)
        for name, functions in self._heuristics:
            named[name] = functions[name](named)
        compiled = self._run_inner(args, kwargs, named)
        if len(args) <= len(self._wrapper.arg_names):  # or else the kernel takes *args
            self.guards.add(functools.partial(self._guard, args, kwargs, named))
        return compiled

    def _run_inner(self, args: tuple[Any, ...], kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
        return self._inner.run(*args, grid=named["grid"], warmup=False, **kwargs | self._computed(named))

    def _computed(self, named: dict[str, Any]) -> dict[str, Any]:
        return {name: named[name] for name, _ in self._heuristics}

    def _guard(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], named: dict[str, Any], otherwise: guards.Fallback
    ) -> guards.Guard:
        server, tuner, kernel, table = self._server, self._tuner, self.kernel, dict[Any, Any]()
        assert server is not None
        tuned = tuner.best_config.all_kwargs() if tuner else {}
        leaves, _ = triton_private.specialize(kernel, args, kwargs | self._computed(named) | tuned)
        source = server.guard_source(leaves)
        defaults = {each.name: each.default for each in kernel.params if each.has_default and each.name not in named}

        def unknown(key: Any, args: tuple[Any, ...], kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
            compiled = self._run_inner(args, kwargs, named)
            if bound := isinstance(compiled, ServedKernel) and compiled.bound:  # or else it missed
                tuned_key = triton_private.autotune_key(tuner, named) if tuner else None
                choice = (tuner.cache.get(tuned_key), tuner.best_config) if tuner else (None, None)
                unnamed = defaults | (tuner.best_config.all_kwargs() if tuner else {})
                guards.remember(table, key, (bound, tuned_key, *choice, unnamed))
            return compiled

        name, by_position = source.name, kernel.arg_names[: len(args)]
        local = {each: f"_nj_{at}" for at, each in enumerate(named) if each not in ("grid", "warmup")}
        computed, by_keyword = self._computed(named), [each for each in local if each not in by_position]
        options = [local[each] for each in by_keyword if each in OPTION_NAMES or each not in kernel.arg_names]
        own = "_nj_stream=None", f"_nj_otherwise={name(otherwise)}"
        source.parameters = ["_nj_grid", "/", "*_nj_args", *own, "**_nj_kwargs"]
        decline = "return _nj_otherwise(_nj_grid, _nj_args, _nj_kwargs, None)"
        keywords = f"(*_nj_kwargs,) != {name(tuple(kwargs))}" if kwargs else "_nj_kwargs"
        source.add(f"if {name(len)}(_nj_args) != {len(args):d} or {keywords}: {decline}")
        source.add(f"[{', '.join(local[each] for each in by_position)}] = _nj_args")
        source.add(f"[{', '.join(local[each] for each in kwargs)}] = _nj_kwargs.values()" if kwargs else "pass")

        # The types of the heuristics' values can be tested only later.
        early, late = source.take_tests(), list[str]()
        for parameter in kernel.params:
            if parameter.name in local or not parameter.is_constexpr:
                source.argument(parameter.name, local.get(parameter.name) or name(parameter.default))
                (late if parameter.name in computed else early).extend(source.take_tests())
        source.add(f"if not ({' and '.join(early)}): {decline}")
        given = "".join(f"{each!r}: {local[each]}, " for each in (*by_position, *kwargs))
        source.add(f"_nj_named = {{{given}'grid': _nj_grid, 'warmup': False}}")
        for each, functions in self._heuristics:
            source.add(f"{local[each]} = _nj_named[{each!r}] = {name(functions)}[{each!r}](_nj_named)")
        call = "_nj_args, _nj_kwargs, _nj_named"
        source.add(f"if not ({' and '.join(late) or True}): return {name(self._run_inner)}({call})")

        keys = [local[each] for each in tuner.keys if each in local] if tuner else []
        source.add_look_up(table, [*keys, *(f"{name(repr)}({option})" for option in options)])
        source.add(f"if _nj is None: return {name(unknown)}(_nj_key, {call})")
        source.add("_nj, _nj_tuned_key, _nj_cached, _nj_config, _nj_unnamed = _nj")
        if tuner:
            changed = f"{name(tuner)}.cache.get(_nj_tuned_key) is not _nj_cached"
            # With one config, Triton takes that whatever the cache holds.
            changed += f" or {name(len)}({name(tuner)}.configs) == 1 and {name(tuner)}.configs[0] is not _nj_config"
            source.add(f"if {changed}: return {name(unknown)}(_nj_key, {call})")
            source.add(f"{name(tuner)}.best_config = _nj_config")
        source.add_launch("_nj_named.update(_nj_unnamed) or _nj_named")
        return source.function()


def _is_plain(wrapper: Any, kind: type) -> bool:
    return type(wrapper) is kind and "run" not in vars(wrapper)
