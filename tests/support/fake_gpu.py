"""A stand-in for the CUDA driver that records what it is asked, and tensors in host memory that claim to be on it."""

import ctypes
import functools
import re
import struct
import threading
from typing import NamedTuple

import torch

from nojit.cuda import driver, torch_private


class Launch(NamedTuple):
    name: str
    context: int
    grid: tuple
    threads: int
    shared_bytes: int
    stream: int
    starts_early: bool
    parameters: bytes
    # By id, the first three integers of each launch attribute.
    attributes: dict


def address_of(argument):
    """What a C function would receive for a pointer argument."""
    return ctypes.cast(argument, ctypes.c_void_p).value


class FakeDriver:
    """Context `n + 1` is device n's. Methods have the driver's names and conventions."""

    def __init__(self, capabilities=((9, 0),), shared_bytes=232448, version=13000):
        self.capabilities, self.shared_bytes, self.version = capabilities, shared_bytes, version
        self.modules, self.functions, self.opt_ins, self.launches = [], [], [], []
        self.images, self.pinned = [], set()
        self.launch_status, self.stream, self.compute_mode, self.free_bytes = 0, 0, 0, 80 << 30
        self._thread = threading.local()

    def install(self, monkeypatch):
        calls = torch_private.CudaCalls(self._device, lambda device: self.stream + device, self._allocate)
        monkeypatch.setattr(driver, "library", lambda: self)
        monkeypatch.setattr(driver, "device", functools.cache(driver.Device))
        monkeypatch.setattr(torch_private, "cuda_calls", lambda: calls)
        monkeypatch.setattr(torch.cuda, "device", lambda index: driver.device(index).made_current())
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        return self

    @property
    def contexts(self):
        """This thread's stack. A new thread has none."""
        return vars(self._thread).setdefault("contexts", [])

    def _device(self):
        return self.contexts[-1] - 1 if self.contexts else 0

    def _allocate(self, shape, strides, dtype):
        return on_gpu(torch.empty_strided(shape, strides, dtype=dtype), self._device())

    def cuDriverGetVersion(self, result):
        result._obj.value = self.version

    def cuDeviceGet(self, result, ordinal):
        result._obj.value = ordinal
        return 0 if ordinal < len(self.capabilities) else 101

    def cuDeviceGetAttribute(self, result, attribute, device):
        major, minor = self.capabilities[device]
        known = {16: 132, 20: self.compute_mode, 75: major, 76: minor, 97: self.shared_bytes}
        result._obj.value = (known | {10: 32, 12: 65536, 13: 1980000, 36: 2619000, 37: 5120})[attribute]

    def cuDevicePrimaryCtxRetain(self, result, device):
        result._obj.value = device + 1

    def cuCtxGetCurrent(self, result):
        result._obj.value = self.contexts[-1] if self.contexts else None

    def cuCtxGetDevice(self, result):
        result._obj.value = self._device()

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context.value)

    def cuCtxPopCurrent_v2(self, result):
        result._obj.value = self.contexts.pop()

    def cuMemGetInfo_v2(self, free, total):
        free._obj.value = self.free_bytes
        return 0 if self.contexts else 201

    def cuModuleLoadData(self, result, image):
        self.modules.append((self.contexts[-1], image))
        result._obj.value = len(self.modules)

    def cuModuleGetFunction(self, result, module, name):
        context, image = self.modules[module.value - 1]
        self.functions.append((context, name.decode()))
        self.images.append(image)
        result._obj.value = len(self.functions)
        return 0 if name in image else 500

    def cuFuncSetAttribute(self, function, attribute, value):
        self.opt_ins.append((self.functions[function.value - 1][1], attribute, value))

    def cuFuncSetCacheConfig(self, function, preference):
        pass

    def cuPointerGetAttribute(self, result, attribute, address):
        result._obj.value = address.value
        return 0 if address.value in self.pinned else 1

    def cuTensorMapEncodeTiled(self, out, data_type, rank, address, sizes, strides, block, *others):
        """The map holds what it was made from."""
        fields = address.value, 0, data_type, *sizes[:rank], *strides[: rank - 1], *block[:rank]
        ctypes.memmove(out, struct.pack(f"{len(fields)}Q", *fields).ljust(128, b"\0"), 128)
        return 0 if out.value % 64 == 0 else 1

    def cuGetErrorString(self, status, result):
        result._obj.value = b"the fake driver says no"

    def cuLaunchKernelEx(self, config, function, separate_parameters, extra):
        context, name = self.functions[address_of(function) - 1]
        if self.contexts[-1:] != [context]:
            return 400
        *grid, threads, _, _, shared, stream, attributes, count = struct.unpack("7IPPI", ctypes.string_at(config, 52))
        if extra is None:
            sizes = parameter_sizes(self.images[address_of(function) - 1])
            addresses = (ctypes.c_void_p * len(sizes)).from_address(address_of(separate_parameters))
            parameters = list(map(ctypes.string_at, addresses, sizes))
        else:
            is_pointer, buffer, is_size, size, end = struct.unpack("5P", ctypes.string_at(extra, 40))
            assert (separate_parameters, is_pointer, is_size, end) == (None, 1, 2, 0)
            parameters = ctypes.string_at(buffer, ctypes.c_size_t.from_address(size).value)
        given = {
            id_: values for id_, *values in struct.iter_unpack("i4x3i52x", ctypes.string_at(attributes, 72 * count))
        }
        starts_early = given.get(6) == [1, 0, 0]
        self.launches.append(
            Launch(name, context, tuple(grid), threads, shared, stream, starts_early, parameters, given)
        )
        return self.launch_status


def parameter_sizes(cubin):
    """The bytes of each of a kernel's parameters, from the EIATTR_KPARAM_INFO records of its cubin."""
    records = (struct.unpack("<H2xI", found) for found in re.findall(rb"\x04\x17\x0c\0\0{4}(.{8})", cubin, re.DOTALL))
    return [bits >> 18 & 0x3FFF for _, bits in sorted(records)]


@functools.cache
def _tensor_type(index):
    members = {"device": torch.device("cuda", index), "is_cuda": True}
    members["__torch_function__"] = torch._C._disabled_torch_function_impl
    return type(f"OnGpu{index}", (torch.Tensor,), members)


def on_gpu(tensor, index=0):
    return tensor.as_subclass(_tensor_type(index))
