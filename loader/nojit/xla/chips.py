"""The TPU generations, as JAX and libtpu name them."""

import math
from typing import NamedTuple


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

    def device_count(self, topology: str) -> int:
        return math.prod(extents(topology)) * self.devices_per_chip


CHIPS = {
    "v4": Chip(("TPU v4",), "v4", ("2x2x1",), cores_per_device=2),
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), "v5e", ("1x1", "2x2", "2x4")),
    "v5p": Chip(("TPU v5", "TPU v5p"), "v5", ("2x2x1",), cores_per_device=2),
    "v6e": Chip(("TPU v6 lite", "TPU v6e"), "v6e", ("1x1", "2x2", "2x4")),
    "7x": Chip(("TPU7x",), "tpu7x", ("1x1x1", "2x2x1"), devices_per_chip=2),
}


def extents(topology: str) -> tuple[int, ...]:
    """Return the number of chips along each of three axes: "2x4" gives (2, 4, 1)."""
    return (*map(int, topology.split("x")), 1)[:3]


def chip_of(device_kind: str) -> str:
    return next((name for name, chip in CHIPS.items() if device_kind in chip.kinds), device_kind)
