"""Turn the configs of `triton.autotune` into knobs. A build benchmarks nothing: `nojit tune` does that."""

from collections.abc import Mapping
from typing import Any

from nojit_aot.authoring.stand_in import refuse
from nojit_aot.backends.cuda import triton_private
from nojit_aot.backends.cuda.arrays import SymArray, view_of


class ConfigChooser:
    """Chooses the configs of one trace. A knob's value is a position in its kernel's `configs`."""

    def __init__(self, tuning: Mapping[str, int]) -> None:
        self._tuning = tuning
        # As in Triton, a kernel has a choice for each value of its `key` and each mix of dtypes.
        self._names: dict[tuple[Any, ...], str] = {}
        # The values of each knob, the default first.
        self.knobs: dict[str, tuple[int, ...]] = {}
        # The config of each launch of an autotuned kernel, in order.
        self.chosen: list[Any] = []
        # From a kernel's Python function to the knob of its latest launch.
        self.latest: dict[Any, str] = {}

    def choose(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the config for a launch of the autotuner `tuner` with `args` and `kwargs`."""
        allowed = triton_private.allowed_configs(tuner, args, kwargs)
        position = allowed[0]
        if len(allowed) > 1:
            named = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
            name = self.latest[tuner.base_fn] = self._name(tuner, named, allowed)
            self.knobs[name] = allowed
            if (position := self._tuning.get(name, position)) not in allowed:
                refuse(f"the kernel's configs have changed, or the tuning has: no knob {name!r} takes {position}")
        self.chosen.append(tuner.configs[position])
        return self.chosen[-1]

    def _name(self, tuner: Any, named: dict[str, Any], allowed: tuple[int, ...]) -> str:
        dtypes = [view_of(value).dtype for value in named.values() if isinstance(value, SymArray)]
        key = tuner, allowed, *(repr(named.get(name)) for name in tuner.keys), *dtypes
        kernel = tuner.base_fn.__name__
        earlier = sum(other.base_fn.__name__ == kernel for other, *_ in self._names)
        return self._names.setdefault(key, f"{kernel}.config{earlier + 1 if earlier else ''}")
