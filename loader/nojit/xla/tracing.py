"""Call an op under a JAX trace. An executable cannot be called there, so the bucket's exported module is inlined."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nojit.binding import bind
from nojit.errors import ArgumentError
from nojit.format.index import Variant
from nojit.format.signature import Signature
from nojit.xla.artifacts import Artifacts
from nojit.xla.leaves import as_arrays
from nojit.xla.padding import fit_call


def call_module(
    signature: Signature, artifacts: Artifacts, choose: Callable[[Mapping[str, int]], Variant], named: dict[str, Any]
) -> list[Any]:
    """Trace a call with the arguments `named`, in the bucket that `choose` gives for their sizes."""
    named = as_arrays(signature, named)
    # A float may be traced, as a layer's scale is under `scan`. An integer may give a shape, so it may not.
    traced = [s for s in signature.scalars if s.dtype == "float32" and isinstance(named.get(s.name), jax.Array)]
    values = bind(replace(signature, scalars=tuple(s for s in signature.scalars if s not in traced)), named)
    for scalar in traced:
        if (shape := named[scalar.name].shape) != ():
            raise ArgumentError(f"{scalar.name}: expected a scalar, found the shape {list(shape)}")
        values[scalar.name] = named[scalar.name]
    module, variant = artifacts.module(choose(values))
    inputs, results = fit_call(signature, values, variant)
    scalars = [jnp.asarray(values[scalar.name], scalar.dtype) for scalar in signature.xla_scalars]
    arrays = [jnp.reshape(named[fit.array.name], fit.shape) for fit in inputs]
    for at, fit in enumerate(inputs):
        if fit.is_padded:
            missing = [(0, bound - size, 0) for size, bound in zip(fit.shape, fit.bucket_shape, strict=True)]
            arrays[at] = jax.lax.pad(arrays[at], np.array(fit.array.pad).astype(fit.array.dtype), missing)
    return [result[fit.live] for result, fit in zip(module.call(*arrays, *scalars), results, strict=True)]
