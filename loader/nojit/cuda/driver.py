"""The few calls of the CUDA driver API that running a cubin takes. Importing this calls none of them."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from nojit.errors import DeviceError
from nojit.format.plan import Kernel

# From cuda.h.
_MULTIPROCESSOR_COUNT, _COMPUTE_MODE = 16, 20
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
_FUNCTION_MAX_DYNAMIC_SHARED_BYTES, _FUNCTION_NON_PORTABLE_CLUSTER_SIZE = 8, 14
_PREFER_SHARED, _PORTABLE_CLUSTER_SIZE, _POINTER_ON_DEVICE = 1, 8, 3
_DEFAULT_SHARED_BYTES = 48 * 1024
_INVALID_VALUE, _NOT_INITIALIZED, _STUB_LIBRARY, _NO_DEVICE = 1, 3, 34, 100


class NoGpuError(DeviceError):
    """This process has no GPU, as opposed to one whose driver fails."""


@functools.cache
def library() -> Any:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise NoGpuError(f"no NVIDIA driver was found ({error})") from None
    if status := cuda.cuInit(0):
        fault = failure(cuda, "cuInit", status)
        raise NoGpuError(*fault.args) if status in (_STUB_LIBRARY, _NO_DEVICE) else fault
    return cuda


def failure(cuda: Any, action: str, status: int) -> DeviceError:
    text = c_char_p()
    cuda.cuGetErrorString(status, byref(text))
    hint = "; CUDA cannot be used after a fork, so load in the child, or start it by spawn" * (
        status == _NOT_INITIALIZED
    )
    return DeviceError(f"{action} failed with CUDA error {status}: {(text.value or b'unknown').decode()}{hint}")


def call(name: str, *args: Any) -> None:
    if status := getattr(library(), name)(*args):
        raise failure(library(), name, status)


def query(name: str, kind: type[c_int | c_size_t | c_void_p], *args: Any) -> int:
    """The result of a call whose first parameter receives it."""
    result = kind()
    call(name, byref(result), *args)
    return result.value or 0


def version() -> tuple[int, int]:
    """The newest CUDA release that the driver supports."""
    return divmod(query("cuDriverGetVersion", c_int) // 10, 100)


def device_pointer(address: int) -> int:
    """Return the address at which kernels see the memory at `address`, which may be pinned host memory."""
    found = c_void_p()
    if status := library().cuPointerGetAttribute(byref(found), _POINTER_ON_DEVICE, c_void_p(address)):
        if status == _INVALID_VALUE:
            raise ValueError("a pointer argument cannot be accessed from the GPU (is it a CPU tensor?)")  # as in Triton
        raise failure(library(), "cuPointerGetAttribute", status)
    return found.value or 0


def current_ordinal() -> int:
    """The device of this thread's context, or the first."""
    return query("cuCtxGetDevice", c_int) if query("cuCtxGetCurrent", c_void_p) else 0


class Device:
    """One GPU, and the kernels loaded into its primary context, which torch and JAX also use."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._handle = query("cuDeviceGet", c_int, ordinal)
        self.capability = self.attribute(_CAPABILITY_MAJOR), self.attribute(_CAPABILITY_MINOR)
        self.multiprocessors = self.attribute(_MULTIPROCESSOR_COUNT)
        self.shared_bytes = self.attribute(_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self._functions: dict[Kernel, int] = {}
        self._lock = threading.Lock()

    @functools.cached_property
    def context(self) -> int:
        return query("cuDevicePrimaryCtxRetain", c_void_p, self._handle)

    @contextlib.contextmanager
    def made_current(self) -> Iterator[None]:
        call("cuCtxPushCurrent_v2", c_void_p(self.context))
        try:
            yield
        finally:
            query("cuCtxPopCurrent_v2", c_void_p)

    def function(self, kernel: Kernel, cubin: bytes, prefer_shared: bool = False) -> int:
        """Load a cubin once, and return its CUfunction. It is never unloaded: a graph may outlive the bundle.

        With `prefer_shared`, a kernel that needs much shared memory gets it at the cost of L1, as under Triton.
        """
        with self._lock:
            if kernel not in self._functions:
                with self.made_current():
                    self._functions[kernel] = _load(kernel, cubin, prefer_shared)
            return self._functions[kernel]

    def is_exclusive(self) -> bool:
        """Tell whether the GPU's compute mode admits only one process."""
        return self.attribute(_COMPUTE_MODE) != 0

    def free_bytes(self) -> int:
        with self.made_current():
            return query("cuMemGetInfo_v2", c_size_t, byref(c_size_t()))

    def attribute(self, attribute: int) -> int:
        return query("cuDeviceGetAttribute", c_int, attribute, self._handle)


def _load(kernel: Kernel, cubin: bytes, prefer_shared: bool) -> int:
    module = query("cuModuleLoadData", c_void_p, cubin)
    function = query("cuModuleGetFunction", c_void_p, c_void_p(module), kernel.name.encode())
    if kernel.shared_bytes > _DEFAULT_SHARED_BYTES:
        call("cuFuncSetAttribute", c_void_p(function), _FUNCTION_MAX_DYNAMIC_SHARED_BYTES, kernel.shared_bytes)
        if prefer_shared:
            call("cuFuncSetCacheConfig", c_void_p(function), _PREFER_SHARED)
    if kernel.cluster_size > _PORTABLE_CLUSTER_SIZE:
        call("cuFuncSetAttribute", c_void_p(function), _FUNCTION_NON_PORTABLE_CLUSTER_SIZE, 1)
    return function


device = functools.cache(Device)
