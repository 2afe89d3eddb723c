"""Run an op's source under `jax.jit`, at the shapes of one bucket."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from nojit.binding import bind, name_arguments
from nojit.format.index import Variant
from nojit.xla import convention
from nojit.xla.padding import fit_call, scalar_arrays
from nojit_aot.backends import Results
from nojit_aot.backends.xla.trace import argument_types, bucket_function, tracing_for
from nojit_aot.spec import OpSpec

# XLA's CPU back end compiles attention four times as fast with these.
_QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


class Jit:
    """The op's function for `variant`, on `devices`: by default, the first of its target's platform.

    A `quick` one is for a few calls on the CPU. It is not optimized, so its last bits may differ from an artifact's.
    """

    def __init__(self, spec: OpSpec, variant: Variant, devices: Sequence[Any] = (), quick: bool = False) -> None:
        self.spec, self.variant, self.quick, self._signature = spec, variant, quick, spec.signature
        local = devices or jax.local_devices(backend=spec.target.platform)[: spec.shards]
        self.devices = convention.arrange(self._signature, local)

    @functools.cached_property
    def traced(self) -> Any:
        function = bucket_function(self.spec, self.variant, on_cpu=self.devices[0].platform == "cpu")
        with tracing_for(self.spec):
            types = argument_types(self.spec, self.variant)
            return convention.jit_on(function, self._signature, self.devices).trace(*types)

    @functools.cached_property
    def compiled(self) -> Any:
        with tracing_for(self.spec):
            lowered = self.traced.lower()
            if self.quick:
                with contextlib.suppress(jax.errors.JaxRuntimeError):  # JAX 0.12 lacks the second option
                    return lowered.compile(_QUICK_COMPILE)
            return lowered.compile()

    @functools.cached_property
    def failure(self) -> str | None:
        """Why the function does not compile, or None if it does."""
        try:
            _ = self.compiled
        except Exception as error:
            return f"{type(error).__name__}: {error}".partition("\n")[0]
        return None

    def run(self, arguments: Mapping[str, Any], pad_offset: int = 0) -> Results:
        """Run on NumPy `arguments`, padded as the loader pads them but with `pad_offset` added to each `pad`."""
        signature = self._signature
        named = name_arguments(signature, (), arguments)
        values = bind(signature, named)
        inputs, results = fit_call(signature, values, self.variant)
        inputs = [replace(fit, array=replace(fit.array, pad=fit.array.pad + pad_offset)) for fit in inputs]
        arrays = [fit.pad(named[fit.array.name]) for fit in inputs]
        with convention.precision(signature):
            padded = self.compiled(*arrays, *scalar_arrays(signature, values))
        return tuple(fit.cut(result) for fit, result in zip(results, padded, strict=True))
