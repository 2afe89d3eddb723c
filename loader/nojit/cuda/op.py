"""A CUDA op as users call it: hand each call to the code for its framework, which is imported on first use."""

import functools
import importlib
import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from nojit.cuda.planned_op import PlannedOp
from nojit.cuda.stages import PlannedStages
from nojit.errors import ArgumentError
from nojit.format.index import OpEntry


class _LatestCall(threading.local):
    """This thread's latest guarded call. A model's layers repeat one call, so it is tried before any look-up."""

    def __init__(self) -> None:
        self.run: Callable[..., Any] = lambda args, kwargs, profiled: None


class CudaOp(PlannedOp):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._latest = _LatestCall()
        # Once the op has met torch tensors, this is `TorchCaller.call`.
        self._call_slowly: Callable[..., Any] = self._dispatch
        if stage := self._entry.stage:
            self._stages = PlannedStages(self, self._entry, stage, self._stats, self.options.check, self._open_stage)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self._latest.run(args, kwargs, False)
        return self._call_slowly(args, kwargs) if results is None else results

    def preload(self) -> None:
        for kernel in self._entry.kernels():
            self.device.function(kernel, self._cubins[kernel.cubin])
        for framework in ("jax", "torch"):
            if sys.modules.get(framework) is not None:
                importlib.import_module(f"nojit.cuda.{framework}_calls")

    def _open_stage(self, name: str, entry: OpEntry) -> "CudaOp":
        # The step checks the values itself.
        return CudaOp(name, entry, self._cubins, self._fingerprint, self.device, self.options._replace(check=False))

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = (*args, *kwargs.values())
        if _any_is("torch", "Tensor", given):
            from nojit.cuda.torch_calls import TorchCaller

            self._call_slowly = TorchCaller(self, self._latest, self._dispatch).call
            return self._call_slowly(args, kwargs)
        if _any_is("jax", "Array", given):
            return self._call_jax(*args, **kwargs)
        found = ", ".join(dict.fromkeys(type(value).__name__ for value in given)) or "no argument"
        raise ArgumentError(f"{self.name}: expected torch tensors or JAX arrays on the GPU, found {found}")

    @functools.cached_property
    def _call_jax(self) -> Callable[..., Any]:
        from nojit.cuda.jax_calls import JaxCaller

        return JaxCaller(self)


def _any_is(framework: str, kind: str, given: Sequence[Any]) -> bool:
    """A caller that has not imported a framework has none of its arrays."""
    array_type = getattr(sys.modules.get(framework), kind, ())
    return any(map(isinstance, given, itertools.repeat(array_type)))
