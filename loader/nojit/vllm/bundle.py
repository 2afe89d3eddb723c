"""The bundle that a vLLM worker serves from, and the limits that it must cover."""

import functools
import os
from typing import Any

from nojit.bundle import Bundle, load
from nojit.errors import ArgumentError
from nojit.vllm import BUNDLE_VARIABLE
from nojit.vllm.coverage import Limits


@functools.cache
def served_bundle() -> Bundle:
    """Load the bundle that `$NOJIT_BUNDLE` names, once in a process. A worker has chosen its GPU by then."""
    if not (path := os.environ.get(BUNDLE_VARIABLE)):
        raise ArgumentError(
            f"set {BUNDLE_VARIABLE} to a bundle's folder or wheel; `nojit init MODEL --engine vllm` writes its manifest"
        )
    return load(path)


def server_limits(config: Any) -> Limits:
    """Return the largest batch of the server whose `VllmConfig` this is."""
    tokens, seqs = config.scheduler_config.max_num_batched_tokens, config.scheduler_config.max_num_seqs
    if config.speculative_config:  # some drafters add rows of their own to the model's batch
        tokens = config.speculative_config.speculator_config.max_num_target_forward_tokens(tokens, seqs)
    tokens = max(tokens, config.compilation_config.max_cudagraph_capture_size or 0)
    return Limits(config.model_config.max_model_len, tokens, seqs)
