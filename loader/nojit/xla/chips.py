"""The TPU generations, as JAX and libtpu name them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Extents = tuple[int, ...]

# In a slice of several hosts, each has these chips.
_HOST_OF_LARGE_SLICE = (2, 2, 1)
# The side of a whole pod of chips with two axes.
_POD_SIDE = 16


class Slice(NamedTuple):
    """The TPU chips that one JAX program runs on, in all of its processes."""

    chip: str
    extents: Extents
    hosts: int
    devices: int

    @property
    def topology(self) -> str:
        axes = CHIPS[self.chip].axes if self.chip in CHIPS else 3
        return "x".join(map(str, self.extents[:axes]))

    def __str__(self) -> str:
        return f"a {self.topology} slice (devices: {self.devices}, hosts: {self.hosts})"


class Chip(NamedTuple):
    # The values of a JAX device's `device_kind`.
    kinds: tuple[str, ...]
    # The name before the colon in libtpu's topologies.
    family: str
    # The slices that fit on one host, smallest first.
    slices: tuple[str, ...]
    # 2 is "megacore": both cores of a chip act as one device.
    cores_per_device: int = 1
    devices_per_chip: int = 1

    @property
    def axes(self) -> int:
        return len(self.slices[0].split("x"))

    @property
    def larger_slices(self) -> tuple[str, ...]:
        """The slices of several hosts. Chips with three axes also have any that is made of 4x4x4 cubes."""
        return ("2x2x2", "2x2x4", "2x4x4", "4x4x4") if self.axes == 3 else ("4x4", "4x8", "8x8", "8x16", "16x16")

    def device_count(self, topology: str) -> int:
        return math.prod(extents(topology)) * self.devices_per_chip

    def has_slice(self, whole: Extents) -> bool:
        """Tell whether Cloud TPU offers a slice of the extents `whole`."""
        if whole in map(extents, (*self.slices, *self.larger_slices)):
            return True
        return self.axes == 3 and list(whole) == sorted(whole) and _is_cubes(whole)

    def wraps(self, whole: Extents) -> tuple[bool, ...]:
        """Tell for each axis of a slice whether its ends are linked."""
        return tuple(_is_cubes(whole) if self.axes == 3 else extent == _POD_SIDE for extent in whole)

    def host_extents(self, whole: Extents) -> Extents:
        """Return the chips of one host, in a slice of the extents `whole`."""
        return whole if whole in map(extents, self.slices) else _HOST_OF_LARGE_SLICE


CHIPS = {
    "v4": Chip(("TPU v4",), "v4", ("2x2x1",), cores_per_device=2),
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), "v5e", ("1x1", "2x2", "2x4")),
    "v5p": Chip(("TPU v5", "TPU v5p"), "v5", ("2x2x1",), cores_per_device=2),
    "v6e": Chip(("TPU v6 lite", "TPU v6e"), "v6e", ("1x1", "2x2", "2x4")),
    "7x": Chip(("TPU7x",), "tpu7x", ("1x1x1", "2x2x1"), devices_per_chip=2),
}


def extents(topology: str) -> Extents:
    """Return the number of chips along each of three axes: "2x4" gives (2, 4, 1)."""
    return (*map(int, topology.split("x")), 1)[:3]


def _is_cubes(whole: Extents) -> bool:
    return all(extent % 4 == 0 for extent in whole)


def chip_of(device_kind: str) -> str:
    return next((name for name, chip in CHIPS.items() if device_kind in chip.kinds), device_kind)


def named_slice(name: str, topology: str) -> Slice:
    """Return the slice that a target is built for. Without a `topology`, that is the smallest of the chip `name`."""
    chip = CHIPS[name]
    whole = extents(topology := topology or chip.slices[0])
    return Slice(name, whole, math.prod(whole) // math.prod(chip.host_extents(whole)), chip.device_count(topology))


def slice_of(devices: Sequence[Any]) -> Slice:
    """Return the slice that these JAX `devices` make up."""
    whole = tuple(len(set(axis)) for axis in zip(*(device.coords for device in devices), strict=True))
    hosts = len({device.process_index for device in devices})
    return Slice(chip_of(devices[0].device_kind), whole, hosts, len(devices))
