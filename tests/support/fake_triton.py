"""Make Triton believe in the fake GPU. It compiles for real, and its launches are only noted."""

import atexit
import os
import types
from typing import NamedTuple

import pytest
import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from support.fake_gpu import FakeDriver, on_gpu


class JitLaunch(NamedTuple):
    name: str
    grid: tuple
    cubin: bytes


class FakeTriton(FakeDriver):
    """`jit_launches` are Triton's own, and `launches` nojit's."""

    def install(self, monkeypatch, with_jit=True):
        """Without `with_jit`, Triton keeps its real driver module, which needs gcc and libcuda."""
        super().install(monkeypatch)
        self.jit_launches = []
        monkeypatch.setattr(torch.cuda, "current_device", self._device)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: self.capabilities[device])
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: self.stream + device, raising=False)
        monkeypatch.setattr(CudaDriver, "is_active", staticmethod(lambda: True))
        for name in ("_default", "_active"):
            monkeypatch.setattr(triton.runtime.driver, name, self._jit_driver() if with_jit else None)
        return self

    def _jit_driver(self):
        driver = CudaDriver.__new__(CudaDriver)
        super(CudaDriver, driver).__init__()
        driver.utils = types.SimpleNamespace(
            load_binary=lambda name, cubin, shared, device: (name, (name, cubin), 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": self.shared_bytes, "multiprocessor_count": 132},
        )
        driver.launcher_cls = lambda source, metadata: self._note_launch
        driver.get_benchmarker = lambda: self._benchmark
        return driver

    def _note_launch(self, x, y, z, stream, function, *others):
        name, cubin = function
        self.jit_launches.append(JitLaunch(name, (x, y, z), cubin))

    def _benchmark(self, call, quantiles):
        """The config whose grid is nearest to eight programs is the fastest."""
        call()
        return [abs(self.jit_launches.pop().grid[0] - 8)] * len(quantiles)


def install_for_process():
    """For a whole program, from a `sitecustomize`. With CC set, Triton would need that compiler to launch anything."""
    gpu = FakeTriton().install(pytest.MonkeyPatch(), with_jit="CC" not in os.environ)
    torch.Tensor.cuda = on_gpu
    torch.empty_like = lambda tensor, empty_like=torch.empty_like: on_gpu(empty_like(tensor))
    atexit.register(lambda: print(f"launched: {len(gpu.launches)} from the bundle, {len(gpu.jit_launches)} by the JIT"))
