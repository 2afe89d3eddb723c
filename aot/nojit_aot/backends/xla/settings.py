"""Refuse a function that relies on a process-wide JAX setting which a build does not apply.

A build traces with the default precision, and in 64-bit mode only for 64-bit arrays. Its modules thus do not depend on
which of a package's ops a worker imported first.
"""

import contextlib
import warnings
from collections.abc import Iterator

import jax

from nojit.format.index import Variant
from nojit_aot.backends.xla.chip_error import rounds_products
from nojit_aot.backends.xla.trace import bucket_jaxpr
from nojit_aot.errors import BuildError
from nojit_aot.spec import OpSpec

_TRUNCATED = "Explicitly requested dtype"
# The settings under which a TPU rounds a product's operands to bfloat16, as it does in a build.
_DEFAULT_PRECISIONS = (None, "default", "bfloat16")


@contextlib.contextmanager
def refusing_truncation() -> Iterator[None]:
    """Raise if the block asks for a 64-bit type that `jax.jit` would give it in this process, and gets a 32-bit one."""
    with warnings.catch_warnings():
        if jax.enable_x64.value:
            warnings.filterwarnings("error", _TRUNCATED)
        try:
            yield
        except UserWarning as warning:
            if not str(warning).startswith(_TRUNCATED):
                raise
            # Keep the traceback, so that the build quotes the op's line.
            raise ValueError(
                "a build does not apply jax_enable_x64, so this 64-bit type would be truncated; "
                "put `with jax.enable_x64(True):` around that part of the function"
            ).with_traceback(warning.__traceback__) from None


def check_matmul_precision(spec: OpSpec, variant: Variant) -> None:
    """Raise if the op's products would be less precise on its target than `jax.jit` makes them in this process."""
    setting = jax.default_matmul_precision.value
    is_raised = spec.target.platform == "tpu" and setting not in _DEFAULT_PRECISIONS
    if is_raised and rounds_products(bucket_jaxpr(spec, variant)):
        raise BuildError(
            "a build does not apply jax_default_matmul_precision, so a TPU would round this op's float32 products "
            f'to bfloat16; put `with jax.default_matmul_precision("{setting}"):` inside the function'
        )
