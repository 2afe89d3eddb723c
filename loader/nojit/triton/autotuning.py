"""Serve `triton.autotune` from the recorded choices. Nothing is ever benchmarked."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from nojit.format.recorded import Choice
from nojit.triton import matching, triton_private
from nojit.triton.capture import CaptureError
from nojit.triton.kernel_server import KernelServer
from nojit.triton.launches import describe_config, describe_key
from nojit.triton.misses import NotBuilt

# Launches what a wrapper wraps: (its `fn`, args, kwargs, all arguments by name).
Forward = Callable[[Any, tuple[Any, ...], dict[str, Any], dict[str, Any]], Any]


class TunerServer:
    """Stands in for `Autotuner.run`. It keeps the tuner's own `cache` and `best_config` as Triton would."""

    def __init__(self, tuner: Any, server: KernelServer, forward: Forward) -> None:
        self.tuner, self.server, self._forward = tuner, server, forward
        # From a key that is quick to make to Triton's own key, the config, and the config's keywords.
        self._known: dict[tuple[Any, ...], tuple[Any, Any, dict[str, Any]]] = {}
        # By the id of a config, which is kept with it.
        self._described: dict[int, tuple[Any, dict[str, str]]] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
        """Launch. `named` has `args` by name, and `kwargs`."""
        tuner = self.tuner
        if len(tuner.configs) == 1:
            return self._launch(tuner.configs[0], tuner.configs[0].all_kwargs(), args, kwargs, named)
        quick = (*map(named.get, tuner.keys), *[getattr(value, "dtype", None) for value in named.values()])
        # A subclass may put configs of its own into the cache, at any time.
        if (known := self._known.get(quick)) and tuner.cache.get(known[0]) is known[1]:
            return self._launch(known[1], known[2], args, kwargs, named)
        if (key := triton_private.autotune_key(tuner, named)) in tuner.cache:
            config = tuner.cache[key]
            compiled = self._launch(config, config.all_kwargs(), args, kwargs, named)
        else:
            config, compiled = self._choose_and_launch(args, kwargs, named)
            tuner.cache[key] = config
        self._known[quick] = key, config, config.all_kwargs()
        return compiled

    def warm_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Load the configs that were built. Triton would compile them all, but only winners are ever launched."""
        warmed = []
        for config in self._allowed(args, kwargs):
            try:
                warmed.append(self._probe(self.tuner.fn.warmup, *args, **kwargs, **config.all_kwargs()))
            except NotBuilt:
                continue
        return warmed

    def _launch(
        self,
        config: Any,
        keywords: dict[str, Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        named: dict[str, Any],
    ) -> Any:
        self.tuner.best_config, named = config, named | keywords
        if config.pre_hook is not None:
            config.pre_hook(named)
        return self._forward(self.tuner.fn, args, dict(**kwargs, **keywords), named)

    def _choose_and_launch(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], named: dict[str, Any]
    ) -> tuple[Any, Any]:
        """Launch the nearest recorded choice that is built for these arguments. Return its config and the kernel."""
        server, allowed = self.server, self._allowed(args, kwargs)
        server.refresh()
        try:
            wanted = describe_key(self.tuner, server.capture, named) if server.capture else None
            alike, others = matching.nearest_choices(server.table.choices, wanted) if wanted else ([], [])
            nearest, further = self._configs_of(alike, allowed), self._configs_of(others, allowed)
        except CaptureError:
            wanted, nearest, further = None, [], []
        # Triton calls this once for a new key, to undo what its benchmark did. A program's own hook may do more.
        self.tuner.pre_hook(named | (nearest or allowed)[0].all_kwargs(), reset_only=True)
        for config in nearest:
            try:
                return config, self._probe(self._launch, config, config.all_kwargs(), args, kwargs, named)
            except NotBuilt:
                continue
        candidates = [*nearest, *further, *allowed]
        misses = server.catalog.misses
        if wanted and server.capture:
            config = describe_config(server.capture, candidates[0])
            misses.save_choice(server.capture, dataclasses.replace(wanted, config=config, timed=False))
        if wanted and server.entry and not nearest:
            described = ", ".join([*(f"{k}{text}" for k, text in wanted.key.items()), *{*wanted.dtypes.values()}])
            reason = f"no recorded autotune choice has the dtypes and flags of ({described}) and survives pruning"
            misses.miss(server.name, server.capture, NotBuilt(reason), counts=misses.strict)  # or its launch counts
        # Triton's own autotuner skips a config that fails in these ways.
        for config in candidates[:-1]:
            try:
                return config, self._launch(config, config.all_kwargs(), args, kwargs, named)
            except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
                continue
        return candidates[-1], self._launch(candidates[-1], candidates[-1].all_kwargs(), args, kwargs, named)

    def _allowed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        self.tuner.nargs = dict(zip(self.tuner.arg_names, args, strict=False))
        return list(self.tuner.prune_configs(kwargs))

    def _configs_of(self, choices: Iterable[Choice], allowed: list[Any]) -> list[Any]:
        """Return the kernel's own config, which has its `pre_hook`, for each choice that pruning allows."""
        capture, configs = self.server.capture, {}
        assert capture is not None
        for config in allowed:
            if id(config) not in self._described:
                self._described[id(config)] = config, describe_config(capture, config)
            configs[frozenset(self._described[id(config)][1].items())] = config
        wanted = dict.fromkeys(frozenset(choice.config.items()) for choice in choices)
        return [configs[described] for described in wanted if described in configs]

    def _probe(self, launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        probing = self.server.catalog.misses.probing
        outer, probing.active = probing.active, True
        try:
            return launch(*args, **kwargs)
        finally:
            probing.active = outer
