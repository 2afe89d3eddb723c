"""Build one bucket of an XLA target. This changes JAX's settings, so it belongs in a worker process."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from nojit.format.index import Variant
from nojit.format.signature import Signature
from nojit.xla import convention
from nojit.xla.fingerprint import take, without_libtpu
from nojit.xla.jax_private import cpu_custom_calls, dump_executable
from nojit_aot.authoring.targets import Target
from nojit_aot.backends.xla.devices import require_libtpu, use_only_the_cpu
from nojit_aot.backends.xla.settings import check_matmul_precision, refusing_truncation
from nojit_aot.backends.xla.trace import argument_types, bucket_function, tracing_for
from nojit_aot.errors import BuildError
from nojit_aot.spec import OpSpec


def fingerprint(target: Target, lower_only: bool) -> dict[str, str]:
    if target.platform == "cpu":
        return take(None)
    if lower_only:
        return without_libtpu(take(target.chip))
    require_libtpu(target)
    return take(target.chip)


def configure() -> None:
    """Set up JAX in this process for a reproducible build."""
    use_only_the_cpu()
    # Locations would put the build's paths into the artifacts.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # An executable that JAX has read from its own cache cannot always be serialized again.
    jax.config.update("jax_enable_compilation_cache", False)


def export_variant(spec: OpSpec, variant: Variant) -> bytes:
    """Return the op's function for `variant` as a serialized `jax.export` module."""
    spec.backend()  # its module may change JAX's settings
    with refusing_truncation(), tracing_for(spec):
        function, types = jax.jit(bucket_function(spec, variant)), argument_types(spec, variant)
        export = functools.partial(jax.export.export, function, platforms=[spec.target.platform])
        try:
            module = export()(*types)
        except ValueError as error:
            # JAX exports only the custom calls that later versions will keep. A `cpu` bundle pins jaxlib, so it may
            # use all of jaxlib's. Any other is refused again, by name: a server would not have it.
            if not (shipped := sorted(name for name in cpu_custom_calls() if name in str(error))):
                raise
            module = export(disabled_checks=list(map(jax.export.DisabledSafetyCheck.custom_call, shipped)))(*types)
    check_matmul_precision(spec, variant)
    return bytes(module.serialize())


def build_executable(export: bytes, signature: Signature, devices: Sequence[Any]) -> bytes:
    """Compile the module `export` for `devices`, and serialize the executable."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Some donated buffers were not usable")
        try:
            compiled = convention.compile_export(export, signature, devices)
        except UserWarning as warning:
            raise BuildError(f"an array that is updated in place would be copied on each call: {warning}") from None
    return dump_executable(compiled, devices)
