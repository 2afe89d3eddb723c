"""Whether a GPU and its driver can run a target's cubins, decided before any is loaded."""

import re
from collections.abc import Iterable, Mapping

from nojit.cuda import driver
from nojit.format.plan import Kernel


def refusal(fingerprint: Mapping[str, str], kernels: Iterable[Kernel], device: driver.Device) -> str | None:
    arch = re.fullmatch(r"sm_(\d{1,2})(\d)(a?)", fingerprint.get("arch", ""))
    release = re.fullmatch(r"(\d{1,3})\.\d+", fingerprint.get("cuda", ""))
    if not (arch and release):
        return f"its fingerprint, {dict(fingerprint)}, names no architecture and CUDA release"
    built, found = (int(arch[1]), int(arch[2])), device.capability
    # A cubin runs on later minor versions of its architecture, unless it uses that chip's own features ("a").
    if not (found == built if arch[3] else found[0] == built[0] and found >= built):
        return f"built for {arch[0]}, but GPU {device.ordinal} has compute capability {found[0]}.{found[1]}"
    # Within a major release, cubins run on every driver: CUDA's minor version compatibility.
    if (supported := driver.version())[0] < int(release[1]):
        return f"built with CUDA {release[0]}, but the driver supports {supported[0]}.{supported[1]}; upgrade it"
    for kernel in kernels:
        if kernel.shared_bytes > device.shared_bytes:
            return (
                f"{kernel.name} needs {kernel.shared_bytes} bytes of shared memory, "
                f"but GPU {device.ordinal} gives {device.shared_bytes}"
            )
    return None
