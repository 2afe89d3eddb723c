"""Tell vLLM what the back end serves. What is not declared here, vLLM refuses at start-up."""

from typing import Any, ClassVar

import torch
import vllm
from vllm.v1.attention.backend import AttentionBackend

from nojit.vllm import coverage
from nojit.vllm.builder import NojitBuilder
from nojit.vllm.bundle import served_bundle
from nojit.vllm.layer import FP8_DTYPES, NojitImpl

# The cache's layout and the plug-in interface change between releases, and another might be misread with no error.
VLLM_RELEASE = "0.36"


class NojitBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [getattr(torch, name) for name in coverage.DTYPES]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", *coverage.DTYPES, *FP8_DTYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[NojitImpl]:
        return NojitImpl

    @staticmethod
    def get_builder_cls() -> type[NojitBuilder]:
        return NojitBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return coverage.page_sizes(served_bundle())

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """Ask for blocks of one page. Splitting them costs a launch in each step, and some layouts do not allow it."""
        return max(cls.get_supported_kernel_block_sizes())

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= 256

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, *args: Any, **kwargs: Any) -> list[str]:
        """Return the reasons why a layer cannot be served. A missing bundle raises here, before weights are loaded."""
        if not vllm.__version__.startswith(f"{VLLM_RELEASE}."):
            return [f"nojit supports vLLM {VLLM_RELEASE}, found {vllm.__version__}"]
        served_bundle()
        reasons: list[str] = super().validate_configuration(*args, **kwargs)
        return reasons
