"""Detect this machine's hardware and libtpu, without loading JAX or libtpu."""

import hashlib
import os
import platform
import re
import sys
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
CPU_INFO = Path("/proc/cpuinfo")

_GOOGLE = "0x1ae0"
# v4, v5p, v5e, v6e and 7x. The vendor id is not enough: cloud network cards and disks have it too.
_TPU_PCI_IDS = {"0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
# The x86 and Arm extensions that a compiler emits by itself, as Linux names them.
_INSTRUCTION_SETS = re.compile(
    r"(sse|ssse|avx|amx|apx|bmi|fma|asimd|sve).*|pni|abm|adx|f16c|gfni|movbe|popcnt|xop|atomics|bf16|fphp|i8mm|sha3"
)


def has_tpu() -> bool:
    return any(
        vendor.read_text().strip() == _GOOGLE and vendor.with_name("device").read_text().strip() in _TPU_PCI_IDS
        for vendor in PCI_DEVICES.glob("*/vendor")
    )


def machine() -> str:
    return f"{sys.platform} {platform.machine()}"


def cpu_features() -> set[str]:
    """Return the CPU's instruction sets, all of which XLA may use. Outside Linux, return the processor's name."""
    if not CPU_INFO.exists():
        return {platform.processor().replace(" ", "_")}
    with CPU_INFO.open() as lines:
        listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return set(filter(_INSTRUCTION_SETS.fullmatch, listed.split()))


def libtpu_version() -> str | None:
    """Identify the libtpu that JAX would load: TPU_LIBRARY_PATH by its hash, or else the package by its version."""
    from importlib import metadata  # slow to import, and only a TPU needs it

    package = next(
        (found for name in ("libtpu", "libtpu-nightly") for found in metadata.distributions(name=name)), None
    )
    chosen = Path(os.environ.get("TPU_LIBRARY_PATH", ""))
    # The package sets the variable to its own library when it is imported.
    if chosen.is_file() and not (
        package and chosen.parent.resolve() == Path(str(package.locate_file("libtpu"))).resolve()
    ):
        with chosen.open("rb") as library:
            return f"sha256:{hashlib.file_digest(library, 'sha256').hexdigest()}"
    return package.version if package else None
