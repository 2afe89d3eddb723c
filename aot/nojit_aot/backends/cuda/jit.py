"""The JIT path: an op's host function run on torch tensors, as any Triton program is."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

from nojit import binding
from nojit_aot.authoring.targets import CUDA_ARCHS, CudaArch
from nojit_aot.spec import OpSpec


@dataclass(frozen=True)
class TorchGpu:
    """The `Gpu` of a JIT run."""

    arch: CudaArch
    bucket: Mapping[str, int]
    multiprocessors: int
    device: torch.device
    tuning: Mapping[str, int] = field(default_factory=dict)

    def empty(self, shape: Sequence[Any], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def view(self, array: torch.Tensor, dtype: str) -> torch.Tensor:
        return array.view(getattr(torch, dtype))


def bind_jit(spec: OpSpec, gpu: TorchGpu, named: Mapping[str, Any]) -> Callable[[], tuple[torch.Tensor, ...]]:
    """A function that runs the op on these arguments. All checks are done first, so it costs what Triton costs."""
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


def current_gpu(spec: OpSpec, bucket: Mapping[str, int]) -> TorchGpu:
    arch, device = CUDA_ARCHS[spec.target.chip], torch.device("cuda", torch.cuda.current_device())
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return TorchGpu(arch, bucket, min(multiprocessors, arch.multiprocessors), device, spec.tuning(bucket))
