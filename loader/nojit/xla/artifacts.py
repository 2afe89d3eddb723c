"""An op's executables and exported modules, each deserialized once and checked against the index."""

import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from nojit.binding import shape_of
from nojit.errors import CorruptBundleError, DeviceError, Error, IncompatibleBundleError
from nojit.format.blobs import Blob
from nojit.format.index import OpEntry, Variant
from nojit.xla import convention
from nojit.xla.jax_private import executable_types, load_executable
from nojit.xla.padding import bucket_values


class Artifacts:
    """The buckets of the op `name`, on `devices`. One that has no executable is compiled from its module."""

    def __init__(self, name: str, entry: OpEntry, blobs: Mapping[Blob, bytes], devices: Sequence[Any]) -> None:
        self._name, self._entry, self._blobs, self._devices = name, entry, blobs, devices
        self._locks = {_source(variant): threading.Lock() for variant in entry.variants}
        self._executables: dict[Blob | None, jax.stages.Compiled] = {}
        self._modules: dict[Blob, jax.export.Exported] = {}
        self._traced: dict[tuple[Any, ...], Variant] = {}

    def executable(self, variant: Variant) -> tuple[jax.stages.Compiled, Variant]:
        """Return the executable of `variant`, and the sizes that it was traced with."""
        source = _source(variant)
        with self._locks[source]:
            if source not in self._executables:
                self._executables[source] = self._load(variant)
        executable, key = self._executables[source], (*variant.bucket.values(), *variant.static.values())
        if key not in self._traced:
            self._traced[key] = self._traced_as(variant, executable_types(executable))
        return executable, self._traced[key]

    def module(self, variant: Variant) -> tuple[jax.export.Exported, Variant]:
        """Return the exported module of `variant`, and the sizes that it was traced with."""
        if (blob := self._export(variant)) not in self._modules:
            self._modules[blob] = jax.export.deserialize(bytearray(self._blobs[blob]))
        module = self._modules[blob]
        return module, self._traced_as(variant, (*module.in_avals, *module.out_avals))

    def load_all(self) -> None:
        """Load every executable, side by side: XLA releases the GIL while it deserializes or compiles."""
        with ThreadPoolExecutor(os.cpu_count(), "nojit-load") as threads:
            list(threads.map(self.executable, self._entry.variants))

    def _load(self, variant: Variant) -> jax.stages.Compiled:
        try:
            if variant.executable:
                return load_executable(self._blobs[variant.executable], self._devices)
            return convention.compile_export(self._blobs[self._export(variant)], self._entry.signature, self._devices)
        except Error as error:
            raise type(error)(f"{self._name}: {error}") from None
        except Exception as error:
            raise self._explain(variant, error) from error

    def _explain(self, variant: Variant, error: Exception) -> Error:
        """Turn what JAX raised while it loaded `variant` into one of our errors."""
        subject, is_xla = f"{self._name} for {variant.bucket}", isinstance(error, jax.errors.JaxRuntimeError)
        if is_xla and "RESOURCE_EXHAUSTED" in str(error):
            return DeviceError(f"{subject} does not fit the device: {error}; free memory, or build smaller buckets")
        if variant.executable and not is_xla:
            return CorruptBundleError(f"{variant.executable.path}: not an executable for {self._name}: {error!r}")
        return IncompatibleBundleError(
            f"{subject} cannot be {'loaded' if variant.executable else 'compiled'} on {self._devices[0]}: {error}; "
            f"build it again with this machine's JAX ({jax.__version__}), for this machine's target"
        )

    def _export(self, variant: Variant) -> Blob:
        if variant.export is None:
            raise CorruptBundleError(f"index.json: there is no exported module for {variant.bucket}")
        return variant.export

    def _traced_as(self, variant: Variant, types: Sequence[Any]) -> Variant:
        """Return the sizes at which the signature has the `types` of an artifact's arguments and results."""
        signature, found = self._entry.signature, [(array.dtype, array.shape) for array in types]
        # nojit 0.1.0 traced a scalar at its default or upper bound even if it was an axis. Those bundles still run.
        scalars = {scalar.name for scalar in signature.scalars}
        sizes = {axis: size for axis, size in (variant.bucket | variant.static).items() if axis not in scalars}
        for traced in (variant, Variant(sizes, {})):
            bounds = bucket_values(signature, traced)
            expected = [(array.dtype, shape_of(array, bounds)) for array in signature.inputs]
            expected += [(scalar.dtype, ()) for scalar in signature.xla_scalars]
            expected += [(array.dtype, shape_of(array, bounds)) for array in signature.results]
            if found == expected:
                return traced
        raise CorruptBundleError(f"index.json: {self._name} has the arrays {expected}, but its executable {found}")


def _source(variant: Variant) -> Blob | None:
    return variant.executable or variant.export
