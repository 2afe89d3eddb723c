"""Call a CUDA op on JAX arrays. XLA allocates the results and the scratch, and a callback launches on its stream."""

import operator
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from nojit import binding
from nojit.cuda import driver, jax_buffers
from nojit.cuda.launcher import Launcher
from nojit.cuda.planned_op import CallLayout, PlannedOp
from nojit.errors import ArgumentError, IncompatibleBundleError
from nojit.rules import check_values
from nojit.xla import convention
from nojit.xla.jax_private import is_tracing

# Each scalar's name, its value, and its text, which tells 1 from True and 0.0 from -0.0.
_Scalars = tuple[tuple[str, Any, str], ...]


class JaxCaller:
    def __init__(self, op: PlannedOp) -> None:
        self._op, self._device, self._options, self._signature = op, op.device, op.options, op.signature
        self._inputs = [array.name for array in op.signature.inputs]
        self._donated, self._needs_x64 = convention.donated(op.signature), convention.needs_x64(op.signature)
        self._placements: set[Any] = set()
        # The usual call passes the arrays alone, by position, and needs no matching of names.
        self._usual_count = len(self._inputs) if op.signature.arrays[: len(self._inputs)] == op.signature.inputs else -1

        def nojit_call(scalars: _Scalars, *arrays: Any) -> tuple[jax.Array, ...]:
            with jax.named_scope(op.name):
                return self._trace(scalars, arrays)

        # Within the caller's own `jit` this is inlined, and layers of one shape are traced once.
        self._jitted = jax.jit(nojit_call, static_argnums=0, donate_argnums=[1 + at for at in self._donated])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            arrays, named = self._split(args, kwargs)
            scalars = tuple([(name, _static(name, value), repr(value)) for name, value in named.items()])
            self._check_arrays(arrays, named)
            if self._options.check and self._signature.rules:
                arrays = self._with_values_checked(arrays, named)
            if self._needs_x64:
                with convention.precision(self._signature):
                    results = self._jitted(scalars, *arrays)
            else:
                results = self._jitted(scalars, *arrays)
        except ArgumentError as error:
            raise ArgumentError(f"{self._op.name}: {error}") from None
        return results[0] if len(results) == 1 else results

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arrays in order, and the scalars by name."""
        if len(args) == self._usual_count and not kwargs:
            return list(args), {}
        named = binding.name_arguments(self._signature, args, kwargs)
        return [named.pop(name) for name in self._inputs], named

    def _check_arrays(self, arrays: list[Any], scalars: dict[str, Any]) -> None:
        """What `jit` would let through, or refuse only once it has taken the donated arrays."""
        eager, converted = not is_tracing(), False
        for name, array in zip(self._inputs, arrays, strict=True):
            if isinstance(array, np.ndarray):
                converted = True  # `jit` would narrow 64 bits to 32 without a word
            elif not isinstance(array, jax.Array):
                raise ArgumentError(f"{name}: expected a JAX or NumPy array, found a {type(array).__name__}")
            elif eager and array.is_deleted():
                raise ArgumentError(f"{name} was donated or deleted; pass the array that the last call returned")
            elif eager and array.sharding not in self._placements:
                self._check_placement(name, array)
        for at in self._donated if eager else ():
            if sum([array is arrays[at] for array in arrays]) > 1:
                raise ArgumentError(f"{self._inputs[at]} is updated in place, so it cannot also be another argument")
        if converted:
            binding.bind(self._signature, dict(zip(self._inputs, arrays, strict=True)) | scalars)

    def _with_values_checked(self, arrays: list[Any], scalars: dict[str, Any]) -> list[Any]:
        named = dict(zip(self._inputs, arrays, strict=True))
        values = binding.bind(self._signature, named | scalars)
        indices = {rule.array: named[rule.array] for rule in self._signature.rules}

        def check(indices: dict[str, Any]) -> dict[str, Any]:
            check_values(self._signature, values, lambda name: np.asarray(indices[name]))
            return indices

        # The kernels take the arrays that come back, so they cannot run first.
        checked = (
            jax.pure_callback(check, indices, indices, vmap_method="sequential") if is_tracing() else check(indices)
        )
        return list((named | checked).values())

    def _check_placement(self, name: str, array: jax.Array) -> None:
        if len(array.sharding.device_set) > 1:
            raise ArgumentError(f"{name}: expected an array on one GPU, found a sharded one; call within jax.shard_map")
        try:
            self._gpu_of(array)
        except ArgumentError as error:
            raise ArgumentError(f"{name}: {error}") from None
        self._placements.add(array.sharding)

    def _gpu_of(self, array: Any) -> driver.Device:
        found, loaded = jax_buffers.ordinal(array), self._device
        if self._options.device is not None and found != loaded.ordinal:
            raise ArgumentError(f"expected an array on cuda:{loaded.ordinal}, found one on cuda:{found}")
        gpu = self._op.gpu_at(found)
        # The scratch is sized while tracing, when the device is not known.
        if gpu.multiprocessors != loaded.multiprocessors:
            raise IncompatibleBundleError(
                f"{self._op.name}: GPU {found} is not like GPU {loaded.ordinal}; load the bundle with device={found}"
            )
        return gpu

    def _trace(self, scalars: _Scalars, arrays: tuple[Any, ...]) -> tuple[jax.Array, ...]:
        named = dict(zip(self._inputs, arrays, strict=True)) | {name: value for name, value, _ in scalars}
        layout = self._op.lay_out(named, binding.bind(self._signature, named), {}, self._device)
        # A grid or an integer that is too large is refused now, and not from within the computation.
        self._op.launcher(layout, self._device)
        shapes = {self._inputs[at]: (arrays[at].shape, arrays[at].dtype) for at in self._donated} | layout.allocations
        call = buffer_callback(
            _Callback(self._op, self._gpu_of, layout, [*self._inputs, *shapes]),
            [jax.ShapeDtypeStruct(*shape) for shape in shapes.values()],
            input_output_aliases={at: position for position, at in enumerate(self._donated)},
            vmap_method="sequential",
            # XLA may record the launches in a CUDA graph, and replay them without Python.
            command_buffer_compatible=True,
        )
        results = dict(zip(shapes, call(*arrays), strict=True))
        return tuple([results[result.name] for result in self._signature.results])


class _Callback:
    """Launches the calls of one layout, on whichever thread and device XLA runs them."""

    def __init__(
        self, op: PlannedOp, gpu_of: Callable[[Any], driver.Device], layout: CallLayout, buffer_names: list[str]
    ) -> None:
        self._op, self._gpu_of, self._layout = op, gpu_of, layout
        positions = {name: position for position, name in enumerate(buffer_names)}
        self._positions = [positions[name] for name in layout.alignment_masks]
        self._floats = [layout.values[scalar.name] for scalar in layout.floats]
        # By thread and device. A `threading.local` is emptied each time that one of XLA's threads leaves Python.
        self._launchers: dict[tuple[int, int], Launcher] = {}

    def __call__(self, context: Any, results: list[Any], *inputs: Any) -> None:
        buffers, masks = (*inputs, *results), self._layout.alignment_masks
        addresses = [jax_buffers.address(buffers[position]) for position in self._positions]
        if any(map(operator.and_, addresses, masks.values())):
            self._op.refuse_alignment(masks, addresses, masks.values())
        self._launcher(buffers[0])(*addresses, *self._floats, jax_buffers.stream(context))
        self._layout.counter.calls += 1

    def _launcher(self, buffer: Any) -> Launcher:
        key = threading.get_ident(), jax_buffers.ordinal(buffer)
        if key not in self._launchers:
            self._launchers[key] = self._op.launcher(self._layout, self._gpu_of(buffer))
        return self._launchers[key]


def _static(name: str, value: Any) -> Any:
    if not np.isscalar(value):
        raise ArgumentError(
            f"{name}: expected a Python number, found a {type(value).__name__}; a kernel takes it from the host, "
            "so under jax.jit close over it or make it a static argument"
        )
    return value
