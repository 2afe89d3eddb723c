"""The loader's use of JAX's private interfaces.

The public ones fall short: `deserialize_and_load` runs an executable only on the device ids that it was built with,
importing `jax.extend` takes as long as importing the loader, nothing sets up LAPACK without a compile, and a `Compiled`
cannot tell us when its arguments' types are new.
"""

import io
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import compiler, core, tree_util
from jax._src.interpreters import pxla
from jax.experimental import serialize_executable
from jaxlib import _jax, cpu_sparse, lapack

from nojit.errors import IncompatibleBundleError
from nojit.format.dtypes import XLA_ONLY_DTYPES

DeviceArray: Any = _jax.ArrayImpl
# An array's shape and dtype, its sharding, and whether it is committed. Its public properties run Python code.
device_array_traits = operator.attrgetter("aval", "_sharding", "_committed")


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
    # A TPU's program asserts the coordinates of its chips, so on other chips it would halt the core.
    if devices[0].platform == "tpu" and (ids := [device.id for device in devices]) != built_ids:
        raise IncompatibleBundleError(
            f"built for the TPU devices {built_ids}, and cannot move to {ids}; build for this machine's slice"
        )
    fields = _Unpickler(payload, dict(zip(built_ids, devices, strict=True))).load()
    # JAX 0.12 puts a version first, and the constants that the function closes over last.
    unloaded, arguments, no_kwargs, constants = fields[1:5] if len(fields) > 3 else (*fields, [])
    return jax.stages.Compiled(unloaded.load(), constants, in_tree.unflatten(arguments), out_tree, no_kwargs=no_kwargs)


def executable_types(compiled: jax.stages.Compiled) -> list[Any]:
    """Return the shape and dtype of each argument and result. `out_info` takes as long as a small load."""
    executable: Any = compiled._executable
    return [*jax.tree.leaves(compiled.args_info), *executable.out_avals]


def guarded_call(compiled: jax.stages.Compiled, check: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """Return a function that calls `compiled` with the leaves of its arguments, through JAX's C++ dispatch.

    `check` gets the arguments whenever their structure, dtypes, shapes or shardings are new. It must raise, or return
    their leaves in order.
    """
    executable: Any = compiled._executable
    if executable.xla_executable.client.platform == "cpu":
        # JAX 0.10 misreports the layout of a 4-bit array on a CPU, and would then refuse it.
        pairs = zip(executable._xla_in_layouts, executable.in_avals, strict=True)
        executable._xla_in_layouts = [None if kind.dtype.name in XLA_ONLY_DTYPES else layout for layout, kind in pairs]
    direct = executable.create_cpp_call(compiled._params)
    if direct is None:  # JAX runs a program with effects from Python
        return lambda *arguments: compiled(*check(*arguments))

    def on_miss(*arguments: Any) -> Any:
        return direct._cache_miss(*check(*arguments))

    keys, registry = pxla.JitGlobalCppCacheKeys(), tree_util.dispatch_registry
    call: Callable[..., Any] = _jax.pjit("nojit", None, on_miss, [], [], keys, registry, pxla.cc_shard_arg)
    return call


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
