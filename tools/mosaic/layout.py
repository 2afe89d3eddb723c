"""Mosaic's layout passes, which decide whether each vector operation can be mapped to a chip's registers.

`jax.export` does not run them, so it accepts kernels that libtpu would refuse.
"""

import base64
import json
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

from nojit.xla.chips import CHIPS
from tools.mosaic.dialect import DESERIALIZE, transform

ROOT = Path(__file__).parents[2]
OLD_PYTHON = ROOT / ".venv-mosaic/bin/python"
# One chip of each generation that the old passes know.
CHECKED_CHIPS = ("v4", "v5e", "v6e")

_OLD_IR_VERSION = 8


@dataclass(frozen=True)
class Layout:
    """Why a kernel was refused, or else its vector-register operations by name, for each loop over tiles."""

    error: str | None = None
    # For each path through the loop.
    per_tile: list[list[dict[str, int]]] = field(default_factory=list)
    # Those of the loop around it, which runs once for each block of queries.
    per_block: list[dict[str, int]] = field(default_factory=list)


def export_for(chip: str, function: Any, *arguments: Any) -> jax.export.Exported:
    device = AbstractDevice(CHIPS[chip].kinds[0], CHIPS[chip].cores_per_device, "tpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        return jax.export.export(jax.jit(function), platforms=["tpu"])(*arguments)


def kernels_in(exported: jax.export.Exported) -> list[bytes]:
    """Return the Pallas kernels of `exported`. Each is serialized IR in the JSON configuration of a custom call."""
    return [base64.b64decode(body) for body in re.findall(r"\\22body\\22: ?\\22([^\\]+)", exported.mlir_module())]


def lay_out(kernels: list[bytes], chip: str, old_python: Path = OLD_PYTHON) -> list[Layout]:
    info = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(chip), 1)
    downgrade = [DESERIALIZE, f"mosaic-serde{{serialize=true target-version={_OLD_IR_VERSION}}}"]
    texts = [str(transform(kernel, downgrade)) for kernel in kernels]
    request = json.dumps({"kernels": texts, "generation": info.generation, "mxu_size": info.mxu_column_size})
    command = [old_python, "-m", "tools.mosaic.passes"]
    run = subprocess.run(command, input=request, cwd=ROOT, capture_output=True, text=True, check=False)
    if run.returncode:  # a pass may abort instead of reporting
        return [Layout(error=f"the passes ended with status {run.returncode}: {run.stderr[-1000:]}")]
    return [Layout(**json.loads(line)) for line in run.stdout.splitlines()]
