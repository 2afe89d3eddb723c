"""An attention back end for vLLM: `NOJIT_BUNDLE=artifacts vllm serve MODEL --attention-backend CUSTOM`."""

import os

BUNDLE_VARIABLE = "NOJIT_BUNDLE"


def register() -> None:
    """Offer the back end as `CUSTOM`. vLLM calls this in each process, and imports the rest only if it is chosen."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # There is one such name for all plug-ins, so another may keep it unless the user has named a bundle.
    if os.environ.get(BUNDLE_VARIABLE) or not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, "nojit.vllm.backend.NojitBackend")
