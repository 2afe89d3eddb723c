"""The loader's use of JAX's private interfaces.

The public ones fall short: `deserialize_and_load` runs an executable only on the device ids that it was built with,
importing `jax.extend` takes as long as importing the loader, and nothing sets up LAPACK without a compile.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import compiler, core
from jax.experimental import serialize_executable
from jaxlib import cpu_sparse, lapack


def is_tracing() -> bool:
    return not core.trace_state_clean()


def cpu_custom_calls() -> set[str]:
    """Return the names of the LAPACK and sparse routines in jaxlib."""
    return {name for library in (lapack, cpu_sparse) for name, *_ in library.registrations()["cpu"]}


def load_lapack() -> None:
    lapack._lapack.initialize()  # type: ignore[attr-defined]


def dump_executable(compiled: jax.stages.Compiled, devices: Sequence[Any]) -> bytes:
    return pickle.dumps(([device.id for device in devices], *serialize_executable.serialize(compiled)))


def load_executable(content: bytes, devices: Sequence[Any]) -> jax.stages.Compiled:
    """Load an executable onto `devices`. This unpickles `content`, so check it against its hash first."""
    built_ids, payload, in_tree, out_tree = pickle.loads(content)
    fields = _Unpickler(payload, dict(zip(built_ids, devices, strict=True))).load()
    # JAX 0.12 puts a version first, and the constants that the function closes over last.
    unloaded, arguments, no_kwargs, constants = fields[1:5] if len(fields) > 3 else (*fields, [])
    return jax.stages.Compiled(unloaded.load(), constants, in_tree.unflatten(arguments), out_tree, no_kwargs=no_kwargs)


class _Unpickler(serialize_executable._JaxPjrtUnpickler):
    def __init__(self, payload: bytes, devices_by_built_id: dict[int, Any]) -> None:
        devices = list(devices_by_built_id.values())
        super().__init__(io.BytesIO(payload), devices[0].client, devices)  # type: ignore[no-untyped-call]
        self.devices_by_id = devices_by_built_id

    def persistent_load(self, pid: Any) -> Any:
        ids = [device.id for device in self.devices_by_id.values()]
        if pid[0] != "exec" or ids == list(self.devices_by_id):
            return super().persistent_load(pid)  # type: ignore[no-untyped-call]
        # The executable holds its device assignment; options given here replace it, as for JAX's own disk cache.
        options = compiler.get_compile_options(num_replicas=1, num_partitions=len(ids), device_assignment=[ids])
        return self.backend.deserialize_executable(pid[1], self.execution_devices, options)
