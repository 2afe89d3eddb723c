"""The bundle that a vLLM worker serves from."""

import functools
import os

from nojit.bundle import Bundle, load
from nojit.errors import ArgumentError
from nojit.vllm import BUNDLE_VARIABLE


@functools.cache
def served_bundle() -> Bundle:
    """Load the bundle that `$NOJIT_BUNDLE` names, once in a process. A worker has chosen its GPU by then."""
    if not (path := os.environ.get(BUNDLE_VARIABLE)):
        raise ArgumentError(
            f"set {BUNDLE_VARIABLE} to a bundle's folder or wheel; `nojit init MODEL --engine vllm` writes its manifest"
        )
    return load(path)
