"""Whether a GPU and its driver can run a target's cubins, decided before any is loaded."""

import re
from collections.abc import Iterable, Mapping

from nojit.cuda import driver
from nojit.format.plan import Kernel


def oldest_driver(fingerprint: Mapping[str, str]) -> str | None:
    """Return the CUDA release that a driver must support. Within a major release, cubins run on every driver."""
    release = re.fullmatch(r"(\d{1,3})\.\d+", fingerprint.get("cuda", ""))
    return release and f"{release[1]}.0"


def refusal(fingerprint: Mapping[str, str], kernels: Iterable[Kernel], device: driver.Device) -> str | None:
    arch = re.fullmatch(r"sm_(\d{1,2})(\d)(a?)", fingerprint.get("arch", ""))
    if not (arch and (oldest := oldest_driver(fingerprint))):
        return f"its fingerprint, {dict(fingerprint)}, names no architecture and CUDA release"
    built, found = (int(arch[1]), int(arch[2])), device.capability
    # A cubin runs on later minor versions of its architecture, unless it uses that chip's own features ("a").
    if not (found == built if arch[3] else found[0] == built[0] and found >= built):
        return f"built for {arch[0]}, but GPU {device.ordinal} has compute capability {found[0]}.{found[1]}"
    if (supported := driver.version())[0] < float(oldest):
        return (
            f"built with CUDA {fingerprint['cuda']}, but the driver supports {supported[0]}.{supported[1]}; upgrade it"
        )
    for kernel in kernels:
        if kernel.shared_bytes > device.shared_bytes:
            return (
                f"{kernel.name} needs {kernel.shared_bytes} bytes of shared memory, "
                f"but GPU {device.ordinal} gives {device.shared_bytes}"
            )
    return None
