"""An op whose buckets are XLA executables."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from nojit.binding import Shape
from nojit.errors import ArgumentError, naming_errors
from nojit.format.blobs import Blob
from nojit.format.index import OpEntry
from nojit.format.schema import suggest
from nojit.format.signature import Array
from nojit.op import LoadedOp
from nojit.step import HeldStages
from nojit.xla import convention, tracing
from nojit.xla.artifacts import Artifacts
from nojit.xla.dispatch import Callee, Dispatcher
from nojit.xla.forks import check_not_forked
from nojit.xla.jax_private import is_tracing
from nojit.xla.padding import Fit
from nojit.xla.placement import place
from nojit.xla.tensors import call_with_tensors
from nojit.xla.trees import Nesting, fill, named_leaves

_is_profiling = jax.profiler.TraceAnnotation.is_enabled


class XlaOp(LoadedOp):
    """Takes any pytrees whose paths match its arrays' names. A donated tree keeps its container types."""

    def __init__(
        self, name: str, entry: OpEntry, blobs: Mapping[Blob, bytes], devices: Sequence[Any], check: bool
    ) -> None:
        super().__init__(name, entry)
        signature = entry.signature
        items = (*convention.parameters(signature), *signature.results)
        devices = convention.arrange(signature, devices)
        shardings = convention.shardings(signature, items, devices)
        self.shardings = {item.name: sharding for item, sharding in zip(items, shardings, strict=True)}
        self._artifacts = Artifacts(name, entry, blobs, devices)
        callee = Callee(
            entry, self.shardings, self._artifacts, self._choose, self._stats, self._call_with_tensors, check
        )
        self._nested, self._flat = (Dispatcher(callee, Nesting(signature, flat)) for flat in (False, True))
        self._needs_x64 = convention.needs_x64(signature)
        if entry.stage:
            self._stages = HeldStages(self, entry.stage, self._hold)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._nested, args, kwargs)

    @property
    def flat(self) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._call(self._flat, args, kwargs)

    def preload(self) -> None:
        check_not_forked()
        self._artifacts.load_all()

    def place(self, name: str, tree: Any) -> Any:
        """Put `tree`, the argument called `name`, on the op's devices, so that no call has to copy it."""
        check_not_forked()
        placed = {}
        with naming_errors(self.name), convention.precision(self.signature):
            for path, leaf in named_leaves({name: tree}):
                if path not in self.shardings:
                    raise ArgumentError(f"there is no argument {path!r}; {suggest(path, self.shardings)}")
                placed[path] = place(path, leaf, self.shardings[path])
        return fill(name, tree, placed)

    def _hold(self, array: Array, given: Any, shape: Shape, padded_shape: Shape) -> Any:
        """Pad and place an array of a step, so that no layer has to."""
        return given if is_tracing() else self.place(array.name, Fit(array, shape, padded_shape).pad(given))

    def _call(self, dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check_not_forked()
        try:
            if not (self._needs_x64 or is_tracing() or _is_profiling()):
                return dispatcher.call(args, kwargs)
            return self._call_in_context(dispatcher, args, kwargs)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}: {error}") from None

    def _call_in_context(self, dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with convention.precision(self.signature) if self._needs_x64 else contextlib.nullcontext():
            if is_tracing():
                with jax.named_scope(self.name):
                    inline = functools.partial(tracing.call_module, self.signature, self._artifacts, self._choose)
                    return dispatcher.nesting.through_leaves(inline, args, kwargs)
            with jax.profiler.TraceAnnotation(self.name):
                return dispatcher.call(args, kwargs)

    def _call_with_tensors(self, named: dict[str, Any]) -> list[Any]:
        def run(arrays: dict[str, Any]) -> list[Any]:
            results = self._flat.call((), arrays)
            return list(results) if isinstance(results, tuple) else [results]

        return call_with_tensors(self.signature, named, run)
