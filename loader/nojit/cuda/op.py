"""An op whose buckets are launch plans: what its calls have in common, whichever framework they come from."""

import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from nojit import binding
from nojit.blobs import Blob
from nojit.cuda import compatibility, driver
from nojit.cuda.launcher import Launcher, Launchers
from nojit.cuda.packing import STREAM
from nojit.cuda.strides import bind_strides, packed_strides
from nojit.errors import ArgumentError, CorruptBundleError, IncompatibleBundleError
from nojit.expr import Formulas
from nojit.index import OpEntry
from nojit.op import LoadedOp
from nojit.plan import MULTIPROCESSORS, SCRATCH
from nojit.runtime import Options
from nojit.signature import Scalar
from nojit.stats import Tally


class Layout(NamedTuple):
    """All that follows from the shapes and strides of a call's arrays, and from its integers."""

    # A position in the op's plans.
    plan: int
    values: dict[str, Any]
    # The shape and dtype of each result that was not passed, and of the scratch. All are packed.
    allocations: dict[str, tuple[binding.Shape, str]]
    # For each array that the kernels get, the bits of its address that must be 0.
    masks: dict[str, int]
    # The float scalars that were passed.
    floats: list[Scalar]
    tally: Tally

    @property
    def varying(self) -> tuple[str, ...]:
        """What each launch is given, in order."""
        return (*self.masks, *[scalar.name for scalar in self.floats], STREAM)


class CudaOp(LoadedOp):
    """It imports a framework when it is first called with that framework's arrays."""

    def __init__(
        self,
        name: str,
        entry: OpEntry,
        cubins: Mapping[Blob, bytes],
        fingerprint: Mapping[str, str],
        device: driver.Device,
        options: Options,
    ) -> None:
        super().__init__(name, entry)
        self._cubins, self._fingerprint, self._device, self._options = cubins, fingerprint, device, options
        self._scratch_bytes = functools.cache(lambda plan: Formulas([entry.plans[plan].scratch_bytes]))
        self._launchers = functools.cache(lambda plan, varying, gpu: Launchers(entry.plans[plan], varying, gpu, cubins))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if is_for_jax(given):
            return self._call_jax(*args, **kwargs)
        if not _any_is("torch", "Tensor", given):
            found = ", ".join(dict.fromkeys(type(value).__name__ for value in given)) or "no argument"
            raise ArgumentError(f"{self.name}: expected torch tensors or JAX arrays on the GPU, found {found}")
        from nojit.cuda.torch_op import TorchOp

        return TorchOp.adopt(self)(*args, **kwargs)

    def preload(self) -> None:
        for plan in self._entry.plans:
            for launch in plan.launches:
                self._device.function(launch.kernel, self._cubins[launch.kernel.cubin])
        for framework in sys.modules.keys() & {"jax", "torch"}:
            if sys.modules[framework] is not None:
                importlib.import_module(f"nojit.cuda.{framework}_op")

    @functools.cached_property
    def _call_jax(self) -> Callable[..., Any]:
        from nojit.cuda.jax_op import JaxCaller

        return JaxCaller(self, self._device, self._options)

    def gpu_at(self, ordinal: int) -> driver.Device:
        gpu = driver.device(ordinal)
        if gpu is not self._device and (refusal := compatibility.refusal(self._fingerprint, [self._entry], gpu)):
            raise IncompatibleBundleError(f"{self.name}: {refusal}; load the bundle with device={ordinal}")
        return gpu

    def lay_out(
        self, named: Mapping[str, Any], values: dict[str, Any], strides: Mapping[str, Sequence[int]], gpu: driver.Device
    ) -> Layout:
        """`values` are what `binding.bind` found in `named`. An array that has no `strides` is packed."""
        signature, variant = self.signature, self._choose(values)
        if variant.plan is None:
            raise CorruptBundleError(f"index.json: {self.name} has no plan for {variant.bucket}")
        values = values | {MULTIPROCESSORS: gpu.multiprocessors}
        written = {result.name for result in signature.results}
        allocations, masks = {}, {}
        for array in (*signature.inputs, *signature.outputs):
            shape = binding.shape_of(array, values)
            if array.name not in named:
                allocations[array.name] = shape, array.dtype
            values |= bind_strides(
                array, shape, strides.get(array.name) or packed_strides(shape), array.name in written
            )
            masks[array.name] = array.align - 1
        if self._entry.plans[variant.plan].scratch_bytes != 0:
            # From the framework's allocator on each call, so that no two streams or graphs share it.
            shape = tuple(self._scratch_bytes(variant.plan).evaluate(values))
            allocations[SCRATCH], masks[SCRATCH] = (shape, "uint8"), 0
        floats = [scalar for scalar in signature.scalars if scalar.dtype == "float32" and scalar.name in named]
        return Layout(variant.plan, values, allocations, masks, floats, self._record.tally(values, variant.bucket))

    def launcher(self, layout: Layout, gpu: driver.Device) -> Launcher:
        return self._launchers(layout.plan, layout.varying, gpu).make(layout.values)

    def refuse_alignment(self, names: Iterable[str], addresses: Iterable[int], masks: Iterable[int]) -> NoReturn:
        name, address, mask = next(entry for entry in zip(names, addresses, masks, strict=False) if entry[1] & entry[2])
        raise ArgumentError(
            f"{self.name}: {name}: expected an address aligned to {mask + 1} bytes, found {address:#x}; "
            "pass a copy, or a view that starts on such a boundary"
        )


def is_for_jax(given: Sequence[Any]) -> bool:
    return _any_is("jax", "Array", given) and not _any_is("torch", "Tensor", given)


def _any_is(framework: str, kind: str, given: Sequence[Any]) -> bool:
    """A caller that has not imported a framework has none of its arrays."""
    array_type = getattr(sys.modules.get(framework), kind, ())
    return any(map(isinstance, given, itertools.repeat(array_type)))
