"""Run an op's source under `jax.jit`: what its artifact must equal, bit for bit."""

from collections.abc import Callable
from typing import Any

import jax
from numpy.typing import NDArray

from nojit.binding import bind, name_arguments
from nojit.format.index import Variant
from nojit.xla import convention
from nojit.xla.padding import fit_call, scalar_arrays
from nojit_aot.backends.xla.trace import bucket_function, tracing_for
from nojit_aot.spec import OpSpec


def jit_variant(spec: OpSpec, variant: Variant) -> Callable[..., tuple[NDArray[Any], ...]]:
    """Takes NumPy arguments by name, of any sizes that fit the bucket, and leaves them unchanged."""
    signature = spec.signature
    devices = jax.local_devices(backend=spec.target.platform)[: spec.shards]
    function = convention.jit_on(bucket_function(spec, variant), signature, devices)

    def run(**arguments: Any) -> tuple[NDArray[Any], ...]:
        named = name_arguments(signature, (), arguments)
        values = bind(signature, named)
        inputs, results = fit_call(signature, values, variant)
        with tracing_for(spec):
            padded = function(*(fit.pad(named[fit.array.name]) for fit in inputs), *scalar_arrays(signature, values))
        return tuple(fit.cut(result) for fit, result in zip(results, padded, strict=True))

    return run
