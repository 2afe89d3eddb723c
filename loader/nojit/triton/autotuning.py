"""Serve `triton.autotune` from the recorded choices. Nothing is ever benchmarked."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from nojit.format.recorded import Choice
from nojit.triton import triton_private
from nojit.triton.capture import CaptureError
from nojit.triton.kernel_server import KernelServer
from nojit.triton.launches import describe_config, describe_key
from nojit.triton.misses import NotBuilt

# Launches what a wrapper wraps: (its `fn`, args, kwargs, all arguments by name if the caller has them).
Forward = Callable[[Any, tuple[Any, ...], dict[str, Any], dict[str, Any] | None], Any]

_UNUSABLE_CONFIG = OutOfResources, CompileTimeAssertionFailure, PTXASError
# For `map(getattr, ...)`, which is faster than a comprehension.
_DTYPE, _NONE = itertools.repeat("dtype"), itertools.repeat(None)


class _Known(NamedTuple):
    """What a tuner does for one key."""

    # As in `tuner.cache`.
    key: tuple[Any, ...]
    config: Any
    keywords: dict[str, Any]
    # The other recorded choices, nearest first. One of them may be built for constexprs that `config` is not.
    others: list[Any]


class TunerServer:
    """Stands in for `Autotuner.run`. It keeps the tuner's own `cache` and `best_config` as Triton would."""

    def __init__(self, tuner: Any, server: KernelServer, forward: Forward) -> None:
        self.tuner, self.server, self._forward = tuner, server, forward
        self._probing = server.catalog.misses.probing
        # By a key that is quicker to make than Triton's.
        self._known: dict[tuple[Any, ...], _Known] = {}
        # By the id of a config, which is kept with it.
        self._described: dict[int, tuple[Any, frozenset[tuple[str, str]]]] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
        """Launch. `named` has `args` by name, and `kwargs`."""
        tuner = self.tuner
        if len(tuner.configs) == 1:
            return self._launch(tuner.configs[0], tuner.configs[0].all_kwargs(), args, kwargs, named)
        quick = (*map(named.get, tuner.keys), *map(getattr, named.values(), _DTYPE, _NONE))
        # A subclass may put configs of its own into the cache, at any time.
        if (known := self._known.get(quick)) is None or tuner.cache.get(known.key) is not known.config:
            known = self._known[quick] = self._choose(args, kwargs, named)
        self._probing.active = True
        try:
            return self._launch(known.config, known.keywords, args, kwargs, named)
        except NotBuilt:
            pass
        finally:
            self._probing.active = False
        for config in known.others:
            with contextlib.suppress(NotBuilt):
                return self._probe(self._launch, config, config.all_kwargs(), args, kwargs, named)
        return self._compile(quick, args, kwargs, named)

    def warm_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Load the configs that were built. Triton would compile them all, but only winners are ever launched."""
        warmed = []
        for config in self._allowed(args, kwargs):
            with contextlib.suppress(NotBuilt):
                warmed.append(self._probe(self.tuner.fn.warmup, *args, **kwargs, **config.all_kwargs()))
        return warmed

    def _launch(
        self,
        config: Any,
        keywords: dict[str, Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        named: dict[str, Any],
    ) -> Any:
        self.tuner.best_config = config
        if config.pre_hook is not None:
            # It may launch kernels of its own, whose misses are real.
            probing, self._probing.active = self._probing.active, False
            config.pre_hook(named | keywords)
            self._probing.active = probing
        return self._forward(self.tuner.fn, args, dict(**kwargs, **keywords), None)

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any], named: dict[str, Any]) -> _Known:
        """Rank the recorded choices for a new key, and make the nearest the tuner's, unless it has one."""
        server, allowed = self.server, self._allowed(args, kwargs)
        server.refresh()
        try:
            wanted = describe_key(self.tuner, server.capture, named) if server.capture else None
            nearest = self._configs_of(server.choices.nearest(wanted), allowed) if wanted else []
        except CaptureError:
            wanted, nearest = None, []
        if (key := triton_private.autotune_key(self.tuner, named)) not in self.tuner.cache:
            triton_private.set_choice(self.tuner, key, nearest[0] if nearest else self._guess(wanted, allowed), named)
        config = self.tuner.cache[key]
        return _Known(key, config, config.all_kwargs(), [each for each in nearest if each is not config])

    def _guess(self, wanted: Choice | None, allowed: list[Any]) -> Any:
        """Report a key that no recorded choice suits, and return the config to compile for it."""
        server, misses = self.server, self.server.catalog.misses
        if wanted is None or server.capture is None:
            return allowed[0]
        config, *_ = *self._configs_of(server.choices.nearest_of_any(wanted), allowed), *allowed
        misses.save_choice(server.capture, replace(wanted, config=describe_config(server.capture, config), timed=False))
        if server.entry:  # or else the launch itself is reported
            key = [*(f"{name}{text}" for name, text in wanted.key.items()), *sorted({*wanted.dtypes.values()})]
            reason = f"no recorded autotune choice has the dtypes and flags of ({', '.join(key)}) and survives pruning"
            misses.miss(server.name, server.capture, NotBuilt(reason), counts=misses.strict)
        return config

    def _compile(self, quick: Any, args: tuple[Any, ...], kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
        """Let the launch miss. If its config does not compile or fit, take the next that does, as Triton would."""
        known = self._known[quick]
        try:
            return self._launch(known.config, known.keywords, args, kwargs, named)
        except _UNUSABLE_CONFIG:
            for config in self._allowed(args, kwargs):
                with contextlib.suppress(*_UNUSABLE_CONFIG):
                    compiled = self._launch(config, config.all_kwargs(), args, kwargs, named)
                    self.tuner.cache[known.key] = config
                    return compiled
            raise

    def _allowed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        self.tuner.nargs = dict(zip(self.tuner.arg_names, args, strict=False))
        return list(self.tuner.prune_configs(kwargs))

    def _configs_of(self, choices: Iterable[Choice], allowed: list[Any]) -> list[Any]:
        """Return the kernel's own config, which has its `pre_hook`, for each choice that pruning allows."""
        capture, configs = self.server.capture, {}
        assert capture is not None
        for config in allowed:
            if id(config) not in self._described:
                self._described[id(config)] = config, frozenset(describe_config(capture, config).items())
            configs[self._described[id(config)][1]] = config
        wanted = dict.fromkeys(frozenset(choice.config.items()) for choice in choices)
        return [configs[described] for described in wanted if described in configs]

    def _probe(self, launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `launch`, so that a miss raises `NotBuilt` and is not reported."""
        self._probing.active = True
        try:
            return launch(*args, **kwargs)
        finally:
            self._probing.active = False
