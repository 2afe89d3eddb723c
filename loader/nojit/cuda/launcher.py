"""A plan with its sizes filled in. A launch is then one `pack_into` and one driver call for each kernel."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_void_p
from typing import Any

from nojit.blobs import Blob
from nojit.cuda import driver
from nojit.cuda.packing import BUFFER, CODES, Packing
from nojit.cuda.unrolled import Unrolled
from nojit.plan import Plan

# From cuda.h.
_INVALID_CONTEXT, _INVALID_HANDLE = 201, 400

# It takes what its `varying` names. It owns the memory that the driver reads, so it serves one thread.
Launcher = Callable[..., None]


class Launchers:
    """Makes one plan's launchers on one GPU. Their code is written once, so that new sizes cost little."""

    def __init__(self, plan: Plan, varying: Sequence[str], gpu: driver.Device, cubins: Mapping[Blob, bytes]) -> None:
        self._packing, self._gpu = Packing(plan, varying), gpu
        self._buffer_type = ctypes.c_uint64 * (self._packing.bytes // 8)
        self._code = Unrolled(*(f"varying_{position}" for position in range(len(varying))))
        self._write_packing()
        for place in self._packing.places:
            self._write_launch(c_void_p(gpu.function(place.kernel, cubins[place.kernel.cubin])))

    def make(self, values: Mapping[str, Any]) -> Launcher:
        buffer = self._buffer_type()
        address = ctypes.addressof(buffer)
        runs, has_work = self._packing.fill({**values, BUFFER: address})
        launches: list[Any] = []
        for place, is_needed in zip(self._packing.places, has_work, strict=True):
            launches += is_needed, c_void_p(address + place.config), c_void_p(address + place.extra)
        return self._code.function(buffer, *runs, *launches)

    def _write_packing(self) -> None:
        code = self._code
        codes, packed = "=", [code.blank(), "0"]
        for run in self._packing.runs:
            field, filled = self._packing.fields[run.fields.start], code.blank()
            if run.varying is None:
                codes += f"{run.packer.size}s"
                packed.append(filled)
            else:
                codes += CODES[field.type]
                packed.append(f"varying_{run.varying:d}" + (f" + {filled}" if field.value else ""))
        code.add(f"{code.name(struct.Struct(codes).pack_into)}({', '.join(packed)})")

    def _write_launch(self, function: c_void_p) -> None:
        code = self._code
        is_needed, config, extra = code.blank(), code.blank(), code.blank()
        launch, retry = code.name(driver.library().cuLaunchKernelEx), code.name(self._retry)
        arguments = f"{config}, {code.name(function)}, None, {extra}"
        code.add(f"if {is_needed} and (status := {launch}({arguments})): {retry}(status, {arguments})")

    def _retry(self, status: int, *arguments: c_void_p | None) -> None:
        """A new thread has no context. That is rare, so it is cheaper to be refused than to ask at every call."""
        if status not in (_INVALID_CONTEXT, _INVALID_HANDLE):
            raise driver.failure(driver.library(), "cuLaunchKernelEx", status)
        with self._gpu.made_current():
            driver.call("cuLaunchKernelEx", *arguments)
