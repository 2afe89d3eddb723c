"""Read a kernel's register use from its cubin."""

import re
import subprocess
import tempfile

from nojit_aot.backends.cuda import triton_private


def registers_and_spills(cubin: bytes) -> tuple[int, int]:
    """Return the registers and the spilled bytes of each thread of `cubin`. Triton uses the stack only to spill."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        report = subprocess.check_output([triton_private.cuobjdump(), "--dump-resource-usage", file.name], text=True)
    registers, stack = max((int(used), int(stack)) for used, stack in re.findall(r"REG:(\d+) STACK:(\d+)", report))
    return registers, stack
