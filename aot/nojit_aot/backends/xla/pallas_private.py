"""The builder's use of JAX's private interfaces."""

import contextlib
from collections.abc import Iterator

from jax._src.config import pallas_tpu_interpret_mode_context_manager as _forced_mode


@contextlib.contextmanager
def interpreting_pallas() -> Iterator[None]:
    """Trace every `pallas_call` with `interpret=True`, even in a function that has no such option.

    The public `pltpu.force_tpu_interpret_mode` chooses a simulator that runs in Python callbacks, which a bundle
    cannot hold. Its import is also slow.
    """
    previous = _forced_mode.swap_local(True)
    try:
        yield
    finally:
        _forced_mode.set_local(previous)
