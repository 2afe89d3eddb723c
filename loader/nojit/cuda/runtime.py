"""The loader's way in to CUDA."""

import functools
import re
from collections.abc import Mapping

from nojit.cuda import compatibility, driver
from nojit.errors import DeviceError
from nojit.format.blobs import Blob
from nojit.format.index import OpEntry, TargetEntry
from nojit.op import LoadedOp
from nojit.runtime import Options, Runtime

# An index, "cuda", "cuda:1", or a torch or JAX device, which print so.
_DEVICE = re.compile(r"cuda|(?:cuda:)?(\d{1,6})")


class CudaRuntime:
    def __init__(self, ordinal: int | None, options: Options) -> None:
        """With no `ordinal`, the GPU is this thread's current one."""
        self._ordinal, self._options = ordinal, options
        self._fingerprints: dict[str, dict[str, str]] = {}

    def refusal(self, target: str, entry: TargetEntry) -> str | None:
        self._fingerprints[target] = entry.fingerprint
        try:
            return compatibility.refusal(entry.fingerprint, entry.kernels(), self._device)
        except DeviceError as error:
            return str(error)

    def open(self, target: str, name: str, entry: OpEntry, blobs: Mapping[Blob, bytes]) -> LoadedOp:
        from nojit.cuda.op import CudaOp  # imported late, since recorded kernels do not need it

        return CudaOp(name, entry, blobs, self._fingerprints[target], self._device, self._options)

    def preload_recorded(self, entry: TargetEntry, blobs: Mapping[Blob, bytes]) -> None:
        """Put the cubins of all recorded kernels on the GPU, as their first launches would."""
        for kernel in (kernel for each in entry.recorded_kernels().values() for kernel in each.cubins):
            self._device.function(kernel, blobs[kernel.cubin], prefer_shared=True)

    @functools.cached_property
    def _device(self) -> driver.Device:
        return driver.device(driver.current_ordinal() if self._ordinal is None else self._ordinal)


def find_runtime(platform: str, options: Options) -> Runtime | str:
    if not (match := _DEVICE.fullmatch("cuda" if options.device is None else str(options.device))):
        return f"the device {options.device!r} is not an NVIDIA GPU"
    try:
        driver.library()
    except driver.NoGpuError as error:
        return str(error)
    except DeviceError:
        pass  # It refuses each target, so that a broken driver is reported and `cpu` does not serve instead.
    return CudaRuntime(None if match[1] is None else int(match[1]), options)
