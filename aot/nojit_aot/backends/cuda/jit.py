"""The JIT path: an op's host function run on torch tensors, like any Triton program."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

from nojit import binding
from nojit.cuda.strides import bind_strides
from nojit.format.expr import evaluate
from nojit.format.plan import MULTIPROCESSORS
from nojit_aot.authoring.targets import CUDA_ARCHS, CudaArch
from nojit_aot.backends.cuda.jit_private import launch_as_built
from nojit_aot.backends.cuda.trace import trace
from nojit_aot.backends.cuda.triton_private import intercept_launches
from nojit_aot.spec import OpSpec


@dataclass(frozen=True)
class TorchGpu:
    """The `Gpu` of a JIT run."""

    arch: CudaArch
    bucket: Mapping[str, int]
    multiprocessors: int
    device: torch.device
    tuning: Mapping[str, int] = field(default_factory=dict)

    def empty(self, shape: Sequence[Any], dtype: Any) -> torch.Tensor:
        return torch.empty(shape, dtype=_torch_dtype(dtype), device=self.device)

    def zeros(self, shape: Sequence[Any], dtype: Any) -> torch.Tensor:
        return torch.zeros(shape, dtype=_torch_dtype(dtype), device=self.device)

    def view(self, array: torch.Tensor, dtype: Any) -> torch.Tensor:
        return array.view(_torch_dtype(dtype))


def _torch_dtype(dtype: Any) -> Any:
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def bind_jit(spec: OpSpec, gpu: TorchGpu, named: Mapping[str, Any]) -> Callable[[], tuple[torch.Tensor, ...]]:
    """Check the tensors `named`, and return a function that runs the op on them and adds no cost to Triton's."""
    signature, values = spec.signature, binding.bind(spec.signature, named)
    arguments: dict[str, Any] = {array.name: named.get(array.name) for array in (*signature.arrays, *signature.outputs)}
    arguments |= {scalar.name: values[scalar.name] for scalar in signature.scalars}
    for array in signature.inputs:
        if array.flat:
            arguments[array.name] = named[array.name].view(binding.shape_of(array, values))
    missing = [(array, binding.shape_of(array, values)) for array in signature.outputs if array.name not in named]
    triton.set_allocator(lambda size, align, stream: gpu.empty((size,), "uint8"))  # for descriptors made on the device
    host = functools.partial(spec.backend(), gpu, spec.params)

    def run() -> tuple[torch.Tensor, ...]:
        complete = arguments | {array.name: gpu.empty(shape, array.dtype) for array, shape in missing}
        host(**complete)
        return tuple([complete[result.name] for result in signature.results])

    return run


def jit_as_built(spec: OpSpec, gpu: TorchGpu) -> Callable[..., tuple[torch.Tensor, ...]]:
    """Return a function that runs the op on tensors given by name, with the build's hints and autotune configs.

    The JIT also learns from each call, as that a width is a multiple of 16. That can change the order of a sum.
    """
    traced = trace(spec, gpu.bucket)

    def run(**named: Any) -> tuple[torch.Tensor, ...]:
        values = binding.bind(spec.signature, named) | {MULTIPROCESSORS: gpu.multiprocessors}
        for array in spec.signature.inputs:
            shape, strides = binding.shape_of(array, values), named[array.name].stride()
            values |= bind_strides(array, shape, strides, written=False)
        for array in spec.signature.outputs:
            shape = binding.shape_of(array, values)
            values |= bind_strides(array, shape, binding.contiguous_strides(shape), written=False)
        kernels = (it.kernel for it in traced.launches if not it.clears and evaluate(it.condition, values))
        configs = iter(traced.configs)
        with intercept_launches(
            lambda *launch: launch_as_built(next(kernels, None), *launch),
            lambda tuner, *_: next(configs, tuner.configs[0]),
        ):
            return bind_jit(spec, gpu, named)()

    return run


def current_gpu(spec: OpSpec, bucket: Mapping[str, int]) -> TorchGpu:
    """Describe torch's current device for a run of `spec` at `bucket`."""
    arch, device = CUDA_ARCHS[spec.target.chip], torch.device("cuda", torch.cuda.current_device())
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return TorchGpu(arch, bucket, min(multiprocessors, arch.multiprocessors), device, spec.tuning(bucket))
