"""vLLM's own layers, cache planner and metadata, driven on the CPU as its GPU worker drives them.

Two things stand in: the platform, and the CUDA kernel that writes the cache.
"""

# ruff: noqa: E402

import contextlib
import itertools
import json
import os

import torch
import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class HostPlatform(Platform):
    _enum, device_name, device_type, dispatch_key, dist_backend = PlatformEnum.OOT, "cpu", "cpu", "CPU", "gloo"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend, capability = selected_backend.get_class(), DeviceCapability(9, 0)
        if reasons := backend.validate_configuration(device_capability=capability, **attn_selector_config._asdict()):
            raise ValueError(reasons)
        return selected_backend.get_path()

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_if_supports_dtype(cls, dtype):
        pass


os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
# Before anything else of vLLM's is imported, since its modules ask for the platform as they load.
vllm.platforms.current_platform = HostPlatform()

from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.worker.gpu import attn_utils

CPU = torch.device("cpu")


def write_cache(key, value, k_pages, v_pages, slots, kv_cache_dtype, k_scale, v_scale):
    """What `reshape_and_cache_flash` does."""
    (rows,) = torch.nonzero(slots >= 0, as_tuple=True)
    for new, pages, scale in (key, k_pages, k_scale), (value, v_pages, v_scale):
        if kv_cache_dtype.startswith("fp8"):
            new = (new.float() / scale).to(torch.float8_e4m3fn).view(torch.uint8)
        pages[slots[rows] // pages.shape[1], slots[rows] % pages.shape[1]] = new[rows]


def configure(folder, model, **options):
    """The `VllmConfig` of a server for the `config.json` that is `model`."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model))
    options = {"attention_backend": "CUSTOM", "skip_tokenizer_init": True, "enforce_eager": True} | options
    return EngineArgs(str(folder), **options).create_engine_config()


@contextlib.contextmanager
def loading(config):
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        yield


class Worker:
    def __init__(self, config, layers):
        """`layers` has the arguments of each `Attention`."""
        self.config = config
        with loading(config):
            self.layers = [
                Attention(**layer, cache_config=config.cache_config, prefix=f"layers.{at}.attn")
                for at, layer in enumerate(layers)
            ]
            HostPlatform.update_block_size_for_backend(config)
            needs = attn_utils.get_kv_cache_layer_configs(config)
            layouts = get_supported_kv_cache_layouts(layer.attn_backend for layer in self.layers)
            resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], needs.values())
            _, (self.cache,) = plan_kv_cache(config, [needs], [2**30], get_global_kv_cache_groups(config, [needs]))
            self.groups, self.graphs, page_sizes = attn_utils.init_attn_backend(self.cache, config, CPU)
            context, groups = config.compilation_config.static_forward_context, itertools.chain(*self.groups)
            attn_utils.init_kv_cache(context, self.cache, CPU, page_sizes, config, attn_groups=list(groups))

    def prepare(self, kv_lens, q_lens, tables, tokens, **options):
        """The metadata and slots of a batch that is padded to `tokens`. `tables` has one for each group."""
        starts = torch.tensor([0, *itertools.accumulate(q_lens)], dtype=torch.int32)
        slots = torch.full((len(tables), tokens), -1)
        for group, table, group_slots in zip(self.cache.kv_cache_groups, tables, slots, strict=True):
            for row, kv_len, q_len, start in zip(table, kv_lens, q_lens, starts, strict=False):
                positions, size = torch.arange(kv_len - q_len, kv_len), group.block_size
                group_slots[start : start + q_len] = row[positions // size] * size + positions % size
        self.kv_lens = torch.tensor(kv_lens, dtype=torch.int32)
        metadata = attn_utils.build_attn_metadata(
            self.groups, len(kv_lens), sum(q_lens), starts, starts, max(q_lens), self.kv_lens, max(kv_lens), tables,
            slots, self.cache, **options,
        )  # fmt: skip
        return metadata, attn_utils.build_slot_mappings_by_layer(slots, self.cache)

    def forward(self, metadata, slots, inputs, wrap=lambda layer: layer):
        """Run each layer on its queries, keys and values."""
        with set_forward_context(metadata, self.config, slot_mapping=slots), torch.inference_mode():
            return [wrap(layer)(*arrays) for layer, arrays in zip(self.layers, inputs, strict=True)]
