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
# v2 and v3, an unnamed one, v4, v5p, v5e, v6e, 7x, 8i and 8t. Cloud network cards and disks have the same vendor.
_TPU_PCI_IDS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x0083", "0x007c"}
# The PCI class of processing accelerators, by which a later TPU is known.
_ACCELERATOR = "0x12"
# JAX gives libtpu this flag on a TPU host, and nowhere else.
_LAUNCH_BARRIER = "--xla_tpu_use_enhanced_launch_barrier"
# The x86 and Arm extensions that a compiler emits by itself, as Linux names them.
_INSTRUCTION_SETS = re.compile(
    r"(sse|ssse|avx|amx|apx|bmi|fma|asimd|sve).*|pni|abm|adx|f16c|gfni|movbe|popcnt|xop|atomics|bf16|fphp|i8mm|sha3"
)


def has_tpu() -> bool:
    def read(file: Path) -> str:
        return file.read_text().strip() if file.exists() else ""

    return any(
        read(folder / "device") in _TPU_PCI_IDS or read(folder / "class").startswith(_ACCELERATOR)
        for folder in PCI_DEVICES.glob("*")
        if read(folder / "vendor") == _GOOGLE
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


def libtpu_flags() -> str:
    """Return $LIBTPU_INIT_ARGS as it would be on a TPU host, once JAX has been imported."""
    flags = os.environ.get("LIBTPU_INIT_ARGS", "")
    return flags if _LAUNCH_BARRIER in flags else f"{flags} {_LAUNCH_BARRIER}=true".strip()
