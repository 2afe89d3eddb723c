"""The devices that a build compiles for. It opens no accelerator, so it can run beside a server."""

import functools
import os
from typing import Any

import jax
from jax.experimental import topologies
from jax.extend.backend import clear_backends

from nojit.format.signature import Signature
from nojit.xla import host
from nojit.xla.chips import CHIPS, named_slice
from nojit.xla.convention import arrange
from nojit_aot.authoring.targets import Target
from nojit_aot.errors import BuildError


def use_only_the_cpu() -> None:
    """Keep this process from opening an accelerator. Call it before the first use of JAX."""
    jax.config.update("jax_platforms", "cpu")
    # Off a TPU host, libtpu would wait for the cloud's metadata server.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    # libtpu's lock file allows one process per machine. It guards the chips, which a compile does not open.
    os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"


def require_libtpu(target: Target) -> None:
    if host.libtpu_version() is None:
        raise BuildError(
            f'{target} needs libtpu, which is not installed; run pip install "nojit[build,tpu]", '
            "or pass --lower-only for the exported modules alone"
        )


def topology_arguments(target: Target) -> dict[str, Any]:
    """Return the arguments of JAX's `get_topology_desc` for a TPU `target`."""
    chip, built = CHIPS[target.chip], named_slice(target.chip, target.topology)
    return {
        "topology_name": f"{chip.family}:{built.topology}",
        "chip_config_name": "megacore" if chip.cores_per_device == 2 else "default",
        "chips_per_host_bounds": chip.host_extents(built.extents),
        "num_slices": 1,
        "wrap": chip.wraps(built.extents),
    }


def devices_for(target: Target, signature: Signature) -> list[Any]:
    """Return the devices of `target` that an op runs on, in the order of its mesh."""
    count = signature.shards
    return arrange(
        signature, _cpu_devices(count) if target.platform == "cpu" else _compile_only_devices(target)[:count]
    )


def _cpu_devices(count: int) -> list[Any]:
    if jax.local_device_count("cpu") < count:
        clear_backends()  # the count is read when the back end starts
        jax.config.update("jax_num_cpu_devices", count)
    return list(jax.local_devices(backend="cpu"))[:count]


@functools.cache
def _compile_only_devices(target: Target) -> list[Any]:
    require_libtpu(target)
    os.environ["LIBTPU_INIT_ARGS"] = host.libtpu_flags()  # so that it compiles as it would on a TPU host
    devices = topologies.get_topology_desc(platform="tpu", **topology_arguments(target)).devices
    return sorted(devices, key=lambda device: device.id)
