"""An op whose buckets are XLA executables."""

import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nojit.binding import bind, name_arguments
from nojit.errors import ArgumentError, CorruptBundleError
from nojit.format.blobs import Blob
from nojit.format.index import OpEntry, Variant
from nojit.op import LoadedOp
from nojit.rules import check_values
from nojit.stats import CallCounter
from nojit.xla import convention
from nojit.xla.forks import check_not_forked
from nojit.xla.jax_private import is_tracing, load_executable
from nojit.xla.padding import Fit, fit_call, scalar_arrays
from nojit.xla.tensors import any_tensor, call_with_tensors

# How many checked calls to cache. Each has other shapes or scalars.
_MAX_CACHED_CALLS = 4096


@dataclass(frozen=True)
class _Call:
    """A checked call: all that follows from the arguments' types, shapes, dtypes and placement, and the scalars."""

    executable: jax.stages.Compiled
    values: dict[str, Any]
    # Each input's name, and how to pad it; None if it needs no copy.
    inputs: list[tuple[str, Fit | None]]
    scalars: list[jax.Array]
    # How to cut each result; None if it has the caller's shape.
    results: list[Fit | None]
    counter: CallCounter


class XlaOp(LoadedOp):
    def __init__(
        self, name: str, entry: OpEntry, blobs: Mapping[Blob, bytes], devices: Sequence[Any], check: bool
    ) -> None:
        super().__init__(name, entry)
        signature = entry.signature
        self._blobs, self._devices, self._check = blobs, devices, check
        items = (*convention.parameters(signature), *signature.results)
        self.shardings = dict(zip((item.name for item in items), convention.shardings(items, devices), strict=True))
        self._names = [array.name for array in signature.arrays]
        self._donated = convention.donated(signature)
        self._needs_x64 = convention.needs_x64(signature)
        self._calls: dict[tuple[Any, ...], _Call] = {}
        self._executables: dict[Blob | None, jax.stages.Compiled] = {}
        self._loading = threading.Lock()
        self._module = functools.cache(lambda blob: jax.export.deserialize(bytearray(blobs[blob])))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        check_not_forked()
        try:
            if self._needs_x64:
                with convention.precision(self.signature):
                    results = self._dispatch(args, kwargs)
            else:
                results = self._dispatch(args, kwargs)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        return results[0] if len(results) == 1 else tuple(results)

    def preload(self) -> None:
        check_not_forked()
        for variant in self._entry.variants:
            self._executable(variant)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if is_tracing():
            with jax.named_scope(self.name):
                return self._trace(self._name(args, kwargs))
        key = (*kwargs, *map(_traits, args), *map(_traits, kwargs.values()))
        if (call := self._calls.get(key)) is None:
            if any_tensor((*args, *kwargs.values())):
                given = name_arguments(self.signature, args, kwargs)
                return call_with_tensors(self.signature, given, lambda arrays: self._dispatch((), arrays))
            call = self._prepare(self._name(args, kwargs))
            if len(self._calls) >= _MAX_CACHED_CALLS:
                self._calls.clear()
            self._calls[key] = call
        named = dict(zip(self._names, args, strict=False), **kwargs)
        if jax.profiler.TraceAnnotation.is_enabled():
            with jax.profiler.TraceAnnotation(self.name):
                return self._run(call, named)
        return self._run(call, named)

    def _name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = name_arguments(self.signature, args, kwargs)
        for array in self.signature.inputs:
            if not isinstance(given := named[array.name], np.ndarray | jax.Array):
                raise ArgumentError(f"{array.name}: expected a NumPy or JAX array, found {type(given).__name__}")
        return named

    def _prepare(self, named: dict[str, Any]) -> _Call:
        values = bind(self.signature, named)
        variant = self._choose(values)
        executable = self._executable(variant)
        inputs, results = self._fit_call(values, variant, jax.tree.leaves((executable.args_info, executable.out_info)))
        staged = [(fit.array.name, None if self._is_ready(fit, named[fit.array.name]) else fit) for fit in inputs]
        scalars = zip(self.signature.xla_scalars, scalar_arrays(self.signature, values), strict=True)
        return _Call(
            executable,
            values,
            staged,
            [jax.device_put(value, self.shardings[scalar.name]) for scalar, value in scalars],
            [None if fit.shape == fit.bucket_shape else fit for fit in results],
            self._stats.counter(values, variant.bucket),
        )

    def _fit_call(self, values: dict[str, Any], variant: Variant, types: Sequence[Any]) -> tuple[list[Fit], list[Fit]]:
        """Return `fit_call`'s result, checked against the `types` of the artifact's arguments and results."""
        found = [(str(array.dtype), array.shape) for array in types]
        # nojit 0.1.0 traced a scalar at its default or upper bound even if it was an axis. Those bundles still run.
        scalars = {scalar.name for scalar in self.signature.scalars}
        sizes = {axis: size for axis, size in (variant.bucket | variant.static).items() if axis not in scalars}
        for traced in (variant, Variant(sizes, {})):
            inputs, results = fit_call(self.signature, values, traced)
            expected = [(fit.array.dtype, fit.bucket_shape) for fit in inputs]
            expected += [(scalar.dtype, ()) for scalar in self.signature.xla_scalars]
            expected += [(fit.array.dtype, fit.bucket_shape) for fit in results]
            if found == expected:
                return inputs, results
        raise CorruptBundleError(f"index.json: {self.name} has the arrays {expected}, but its executable {found}")

    def _is_ready(self, fit: Fit, given: Any) -> bool:
        if isinstance(given, np.ndarray):
            return False
        found: jax.sharding.Sharding = given.sharding
        if given.committed and not found.device_set <= set(self._devices):
            raise ArgumentError(
                f"{fit.array.name}: expected an array on {', '.join(map(str, self._devices))}, found one on "
                f"{', '.join(sorted(map(str, found.device_set)))}; move it with jax.device_put, or load with device="
            )
        return given.shape == fit.bucket_shape and found.is_equivalent_to(self.shardings[fit.array.name], given.ndim)

    def _run(self, call: _Call, named: dict[str, Any]) -> list[Any]:
        if self._check:
            check_values(self.signature, call.values, lambda name: np.asarray(named[name]))
        arrays = [
            named[name] if fit is None else jax.device_put(fit.pad(named[name]), self.shardings[name])
            for name, fit in call.inputs
        ]
        for at in self._donated:
            if sum([array is arrays[at] for array in arrays]) > 1:
                raise ArgumentError(f"{call.inputs[at][0]} is updated in place, so it cannot also be another argument")
        results = call.executable(*arrays, *call.scalars)
        call.counter.calls += 1
        for at in self._donated:
            name, fit = call.inputs[at]
            # A padded copy was donated. Delete the original too, so that a call consumes it at every size.
            if fit is not None and isinstance(named[name], jax.Array):
                named[name].delete()
        return [
            result if fit is None else jax.device_put(fit.cut(result), self.shardings[fit.array.name])
            for result, fit in zip(results, call.results, strict=True)
        ]

    def _trace(self, named: dict[str, Any]) -> list[Any]:
        """Inline the bucket's exported module into the caller's trace, where an executable cannot be called."""
        signature = self.signature
        # A float may be traced, as a layer's scale is under `scan`. An integer may give a shape, so it may not.
        traced = [s for s in signature.scalars if s.dtype == "float32" and isinstance(named.get(s.name), jax.Array)]
        values = bind(replace(signature, scalars=tuple(s for s in signature.scalars if s not in traced)), named)
        for scalar in traced:
            if (shape := named[scalar.name].shape) != ():
                raise ArgumentError(f"{scalar.name}: expected a scalar, found the shape {list(shape)}")
            values[scalar.name] = named[scalar.name]
        variant = self._choose(values)
        module = self._module(self._export(variant))
        inputs, results = self._fit_call(values, variant, (*module.in_avals, *module.out_avals))
        scalars = [jnp.asarray(values[scalar.name], scalar.dtype) for scalar in signature.xla_scalars]
        arrays = [
            jax.lax.pad(
                jnp.reshape(named[fit.array.name], fit.shape),
                np.array(fit.array.pad).astype(fit.array.dtype),
                [(0, bound - size, 0) for size, bound in zip(fit.shape, fit.bucket_shape, strict=True)],
            )
            for fit in inputs
        ]
        padded = module.call(*arrays, *scalars)
        return [result[fit.live] for result, fit in zip(padded, results, strict=True)]

    def _export(self, variant: Variant) -> Blob:
        if variant.export is None:
            raise CorruptBundleError(f"index.json: {self.name} has no exported module for {variant.bucket}")
        return variant.export

    def _executable(self, variant: Variant) -> jax.stages.Compiled:
        key = variant.executable or variant.export
        with self._loading:
            if key not in self._executables:
                self._executables[key] = (
                    self._load(variant.executable)
                    if variant.executable
                    else convention.compile_export(self._blobs[self._export(variant)], self.signature, self._devices)
                )
            return self._executables[key]

    def _load(self, blob: Blob) -> jax.stages.Compiled:
        try:
            return load_executable(self._blobs[blob], self._devices)
        except jax.errors.JaxRuntimeError:
            raise  # a device error, such as running out of memory
        except Exception as error:
            raise CorruptBundleError(f"{blob.path}: not an executable for {self.name}: {error!r}") from None


def _traits(given: Any) -> Any:
    """Return all that the checks of an argument depend on, as a cache key."""
    if isinstance(given, np.ndarray):
        return given.shape, given.dtype
    if isinstance(given, jax.Array):
        if given.is_deleted():
            raise ArgumentError(
                f"a {given.dtype} {list(given.shape)} array has been deleted, as by a call that updated it in place; "
                "pass the array that the call returned"
            )
        return given.shape, given.dtype, given.sharding, given.committed
    # Use its repr, because 1, 1.0 and True are equal, as are 0.0 and -0.0.
    return type(given), repr(given) if np.isscalar(given) else None
