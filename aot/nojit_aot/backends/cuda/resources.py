"""What a cubin takes of a multiprocessor."""

import re
import subprocess
import tempfile

from nojit_aot.backends.cuda import triton_private


def registers_and_spills(cubin: bytes) -> tuple[int, int]:
    """For each thread. Triton puts nothing on the stack but the registers that it spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        report = subprocess.check_output([triton_private.cuobjdump(), "--dump-resource-usage", file.name], text=True)
    registers, stack = max((int(used), int(stack)) for used, stack in re.findall(r"REG:(\d+) STACK:(\d+)", report))
    return registers, stack
