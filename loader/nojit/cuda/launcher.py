"""A launch plan with its sizes filled in. A call is then one `pack_into`, and one driver call for each kernel."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nojit.cuda import driver
from nojit.cuda.launch_config import ADDRESS_CODE, pointer_argument, retry_launch
from nojit.cuda.packing import BUFFER, CODES, Packing, grid_of
from nojit.cuda.unrolled import Unrolled
from nojit.errors import ArgumentError
from nojit.format.blobs import Blob
from nojit.format.expr import Formulas
from nojit.format.plan import Launch, Plan

_GRID_LIMITS = (2**31 - 1, 65535, 65535)

# Its parameters are those that `varying` names. It owns the memory that the driver reads, so it serves one thread.
Launcher = Callable[..., None]


class Launchers:
    """Makes the launchers of one launch plan on one GPU. Their code is generated once, so new sizes cost little."""

    def __init__(self, plan: Plan, varying: Sequence[str], gpu: driver.Device, cubins: Mapping[Blob, bytes]) -> None:
        self._launches = plan.launches
        self._grids = Formulas((size for launch in plan.launches for size in grid_of(launch)), of_call=True)
        # A launch whose grid is empty is left out, which is how a launch plan picks kernels by the call's sizes.
        self._template = functools.cache(
            lambda needed: _Template(itertools.compress(plan.launches, needed), varying, gpu, cubins)
        )

    def make(self, values: Mapping[str, Any]) -> Launcher:
        """Return the launcher for calls whose sizes, strides and integer scalars are `values`."""
        sizes = self._grids.evaluate(values)
        needed = [_has_work(launch, sizes[3 * at : 3 * at + 3]) for at, launch in enumerate(self._launches)]
        return self._template(tuple(needed)).fill(values)


def _has_work(launch: Launch, grid: list[int]) -> bool:
    if not all(0 <= size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)):
        raise ArgumentError(f"{launch.kernel.name} needs the grid {grid}, and CUDA allows {list(_GRID_LIMITS)}")
    return 0 not in grid


class _Template:
    """A launcher with blanks for its memory and for all that the sizes decide."""

    def __init__(
        self, launches: Iterable[Launch], varying: Sequence[str], gpu: driver.Device, cubins: Mapping[Blob, bytes]
    ) -> None:
        self._packing, self._gpu = Packing(launches, varying, gpu), gpu
        self._buffer_type = ctypes.c_uint64 * (self._packing.bytes // 8)
        self._code = Unrolled(*(f"varying_{position}" for position in range(len(varying))))
        self._write_packing()
        for place in self._packing.places:
            self._write_launch(gpu.function(place.kernel, cubins[place.kernel.cubin]), place.is_packed)

    def fill(self, values: Mapping[str, Any]) -> Launcher:
        buffer = self._buffer_type()
        address = ctypes.addressof(buffer)
        places = self._packing.places
        pointers = [pointer_argument(address + at) for place in places for at in (place.config, place.parameters)]
        return self._code.function(buffer, *self._packing.fill({**values, BUFFER: address}), *pointers)

    def _write_packing(self) -> None:
        code = self._code
        # Every field is aligned already, so native mode adds no padding.
        codes, packed, native = "@", [code.blank(), "0"], CODES | {"ptr": ADDRESS_CODE}
        for run in self._packing.runs:
            field, filled = self._packing.fields[run.fields.start], code.blank()
            inputs = ", ".join(f"varying_{position:d}" for position in field.varying)
            codes += native[field.type] if inputs else f"{run.packer.size}s"
            if not inputs:
                packed.append(filled)
            elif field.computed:
                packed.append(f"{filled}({inputs})")
            else:
                packed.append(f"{inputs} + {filled}" if field.value else inputs)
        code.add(f"{code.name(struct.Struct(codes).pack_into)}({', '.join(packed)})")

    def _write_launch(self, function: int, is_packed: bool) -> None:
        code = self._code
        config, listed, handle = code.blank(), code.blank(), code.name(pointer_argument(function))
        launch, retry = (
            code.name(driver.library().cuLaunchKernelEx),
            code.name(functools.partial(retry_launch, self._gpu)),
        )
        arguments = f"{config}, {handle}, " + (f"None, {listed}" if is_packed else f"{listed}, None")
        code.add(f"if status := {launch}({arguments}): {retry}(status, {arguments})")
