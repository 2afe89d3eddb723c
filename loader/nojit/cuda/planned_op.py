"""Turn a call's shapes into a launch plan with its sizes filled in. Calls from torch and from JAX share this."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from nojit import binding
from nojit.cuda import compatibility, driver
from nojit.cuda.launcher import Launcher, Launchers
from nojit.cuda.packing import STREAM
from nojit.cuda.strides import bind_strides, contiguous_strides
from nojit.errors import ArgumentError, CorruptBundleError, IncompatibleBundleError
from nojit.format.blobs import Blob
from nojit.format.expr import Formulas, names_in
from nojit.format.index import OpEntry
from nojit.format.plan import MULTIPROCESSORS, SCRATCH
from nojit.format.signature import Scalar
from nojit.op import LoadedOp
from nojit.runtime import Options
from nojit.stats import CallCounter


class CallLayout(NamedTuple):
    """Everything that follows from the shapes and strides of a call's arrays, and from its integers."""

    # An index into the op's launch plans.
    plan: int
    # The named sizes, the free strides and the scalars.
    values: dict[str, Any]
    # The shape and dtype of each result that the caller did not pass, and of the scratch. All are contiguous.
    allocations: dict[str, tuple[binding.Shape, str]]
    # For each array that the kernels get, the bits of its address that must be 0.
    alignment_masks: dict[str, int]
    # The float scalars that the caller passed.
    floats: list[Scalar]
    counter: CallCounter

    @property
    def launcher_parameters(self) -> tuple[str, ...]:
        """The names of what changes from call to call: addresses, float scalars and the stream."""
        return (*self.alignment_masks, *[scalar.name for scalar in self.floats], STREAM)


class PlannedOp(LoadedOp):
    """An op whose buckets are launch plans."""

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
        self.device, self.options = device, options
        self._cubins, self._fingerprint = cubins, fingerprint
        self._scratch_bytes = functools.cache(lambda plan: Formulas([entry.plans[plan].scratch_bytes], of_call=True))
        self._checks = functools.cache(lambda plan: [Formulas([it.condition], True) for it in entry.plans[plan].checks])
        self._launchers = functools.cache(lambda plan, names, gpu: Launchers(entry.plans[plan], names, gpu, cubins))

    def gpu_at(self, ordinal: int) -> driver.Device:
        """Return the GPU with this index, if it can run the op's cubins."""
        gpu = driver.device(ordinal)
        if gpu is not self.device and (refusal := compatibility.refusal(self._fingerprint, self._entry.kernels(), gpu)):
            raise IncompatibleBundleError(f"{self.name}: {refusal}; load the bundle with device={ordinal}")
        return gpu

    def lay_out(
        self, named: Mapping[str, Any], values: dict[str, Any], strides: Mapping[str, Sequence[int]], gpu: driver.Device
    ) -> CallLayout:
        """Choose the bucket and check the strides of a call.

        `named` are its arguments, and `values` what `binding.bind` found in them. An array that `strides` leaves out
        is contiguous.
        """
        signature, variant = self.signature, self._choose(values)
        if variant.plan is None:
            raise CorruptBundleError(f"index.json: {self.name} has no launch plan for {variant.bucket}")
        values = values | {MULTIPROCESSORS: gpu.multiprocessors}
        written = {result.name for result in signature.results}
        allocations, masks = {}, {}
        for array in (*signature.inputs, *signature.outputs):
            shape = binding.shape_of(array, values)
            if array.name not in named:
                allocations[array.name] = shape, array.dtype
            found = strides.get(array.name) or contiguous_strides(shape)
            values |= bind_strides(array, shape, found, array.name in written)
            masks[array.name] = array.align - 1
        plan = self._entry.plans[variant.plan]
        for check, formula in zip(plan.checks, self._checks(variant.plan), strict=True) if plan.checks else ():
            if not formula.evaluate(values)[0]:
                sizes = ", ".join(f"{name} = {values[name]}" for name in sorted(names_in(check.condition)))
                raise ArgumentError(f"{check.problem}, with {sizes}")
        if plan.scratch_bytes != 0:
            # It comes from the framework's allocator on each call, so that no two streams or graphs share it.
            shape = tuple(self._scratch_bytes(variant.plan).evaluate(values))
            allocations[SCRATCH], masks[SCRATCH] = (shape, "uint8"), 0
        floats = [scalar for scalar in signature.scalars if scalar.dtype == "float32" and scalar.name in named]
        return CallLayout(variant.plan, values, allocations, masks, floats, self._stats.counter(values, variant.bucket))

    def launcher(self, layout: CallLayout, gpu: driver.Device) -> Launcher:
        """Make the function that launches calls of this layout on `gpu`. It must stay on one thread."""
        return self._launchers(layout.plan, layout.launcher_parameters, gpu).make(layout.values)

    def refuse_alignment(self, names: Iterable[str], addresses: Iterable[int], masks: Iterable[int]) -> NoReturn:
        """Raise an `ArgumentError` for the first array whose address has a bit of its mask set."""
        name, address, mask = next(entry for entry in zip(names, addresses, masks, strict=False) if entry[1] & entry[2])
        raise ArgumentError(
            f"{self.name}: {name}: expected an address aligned to {mask + 1} bytes, found {address:#x}; "
            "pass a copy, or a view that starts on such a boundary"
        )
