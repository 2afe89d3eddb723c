"""Set up the native routines that a `cpu` executable calls by name: LAPACK and JAX's sparse kernels.

JAX sets them up while it lowers a function, which a server never does. Without that, a LAPACK call is a segfault.
"""

import importlib
import re
from collections.abc import Callable

from nojit.errors import IncompatibleBundleError
from nojit.xla import jax_private

# A pattern that starts with a literal scans much faster than one with alternatives.
_LIBRARIES: dict[re.Pattern[bytes], Callable[[], object]] = {
    re.compile(rb"lapack_[sdcz][a-z0-9]+_ffi"): jax_private.load_lapack,
    re.compile(rb"cpu_csr_[a-z_]+?_ffi"): lambda: importlib.import_module("jax.experimental.sparse"),
}


def load_custom_calls(op_name: str, artifact: bytes) -> None:
    """Load the routines that `artifact`, an exported module or an executable, names. Raise if one is missing."""
    for pattern, load in _LIBRARIES.items():
        for name in sorted({name.decode() for name in pattern.findall(artifact)}):
            if name not in jax_private.cpu_custom_calls():
                raise IncompatibleBundleError(f"{op_name} calls {name}, which this jaxlib lacks; install the build's")
            try:
                load()
            except ImportError as error:  # JAX 0.10 takes LAPACK from SciPy
                raise IncompatibleBundleError(
                    f"{op_name} calls {name}, which cannot be loaded: {error}; install SciPy"
                ) from None
