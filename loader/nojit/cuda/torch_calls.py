"""Call a CUDA op on torch tensors: check a new kind of call in full, and then remember it behind a call guard."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from nojit import binding
from nojit.cuda import driver, torch_private
from nojit.cuda.guards import GuardedCall, GuardedCalls, guard_call
from nojit.cuda.planned_op import PlannedOp
from nojit.errors import ArgumentError, IncompatibleBundleError, naming_errors


class TorchCaller:
    def __init__(self, op: PlannedOp, latest: Any, without_tensors: Callable[..., Any]) -> None:
        """`latest.run` is set to each guarded call, for the op to try first. `without_tensors` serves other calls."""
        try:
            self._torch = torch_private.cuda_calls()
        except AttributeError:
            raise IncompatibleBundleError(
                f'{op.name} needs a build of torch with CUDA, found {torch.__version__}; or load with target="cpu"'
            ) from None
        self._op, self._latest, self._without_tensors, self._guarded = op, latest, without_tensors, GuardedCalls()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._guarded.find(args, kwargs)
        if call is not None and (results := self._run(call, args, kwargs)) is not None:
            return results
        if not any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            return self._without_tensors(args, kwargs)
        # Either a new kind of call, or one to refuse. A guard also rejects tensors that differ in what the look-up
        # ignores, such as `requires_grad`; they get a new guard.
        call = self._check_and_guard(args, kwargs)
        self._guarded.remember(args, kwargs, call)
        return self._run(call, args, kwargs)

    def _run(self, call: GuardedCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._op.options.check:
            self._check_values(args, kwargs)
        else:
            self._latest.run = call.run
        if self._torch.current_device() == call.device and not torch_private.is_profiling():
            return call.run(args, kwargs, True)
        recorded = torch.profiler.record_function(self._op.name) if torch_private.is_profiling() else None
        with torch.cuda.device(call.device), recorded or contextlib.nullcontext():
            return call.run(args, kwargs, True)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        signature = self._op.signature
        with naming_errors(self._op.name):
            named = binding.name_arguments(signature, args, kwargs, signature.outputs)
            for array in (*signature.inputs, *signature.outputs):
                if array.name in named and not isinstance(named[array.name], Tensor):
                    found = type(named[array.name]).__name__
                    raise ArgumentError(f"{array.name}: expected a torch tensor on the GPU, found a {found}")
            return named, binding.bind(signature, named)

    def _check_and_guard(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> GuardedCall:
        op, (named, values) = self._op, self._bind(args, kwargs)
        tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
        with naming_errors(op.name):
            gpu = self._gpu_of(tensors)
            layout = op.lay_out(named, values, {name: tensor.stride() for name, tensor in tensors.items()}, gpu)
            launcher = op.launcher(layout, gpu)
        addresses = [tensor.data_ptr() for tensor in tensors.values()]
        masks = [layout.alignment_masks[name] for name in tensors]
        if any(map(int.__and__, addresses, masks)):
            op.refuse_alignment(tensors, addresses, masks)
        return guard_call(op.signature, args, kwargs, layout, launcher, gpu.ordinal, self._torch)

    def _gpu_of(self, tensors: Mapping[str, Tensor]) -> driver.Device:
        device = next(iter(tensors.values())).device
        if self._op.options.device is not None or device.type != "cuda":
            device = torch.device("cuda", self._op.device.ordinal)
        for name, tensor in tensors.items():
            if tensor.device != device:
                raise ArgumentError(f"{name}: expected a tensor on {device}, found one on {tensor.device}")
        return self._op.gpu_at(device.index)

    def _check_values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        from nojit.rules import check_values  # imported late, because it imports NumPy

        # Nothing runs while a CUDA graph is captured, so the arrays do not yet hold the values of any replay.
        if not torch.cuda.is_current_stream_capturing():
            named, values = self._bind(args, kwargs)
            with naming_errors(self._op.name):
                check_values(self._op.signature, values, lambda name: named[name].cpu().numpy())
