"""Write the text of a model's manifest."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from nojit_aot import ModelError
from nojit_kernels.attention.models.families import Attention, describe

PAGE_SIZE, TPU_PAGE_SIZE = 16, 128
# The longest sequence on `tpu` and `cpu`, where every call pays for the page table's width.
STATIC_CONTEXT = 16_384


def write_manifest(
    name: str, config: dict[str, Any], targets: Sequence[str], ranks: int, dtype: str | None, kv_dtype: str | None
) -> str:
    """Return the manifest for the model `name` with this `config`, for one of `ranks` tensor-parallel ranks.

    `dtype` replaces the model's own, and `kv_dtype` asks for an fp8 cache.
    """
    model = describe(config)
    q_heads, kv_heads = _heads_of_a_rank(model, ranks)
    where = f"each of {ranks} tensor-parallel ranks" if ranks > 1 else "one device"
    parts = [f"# {name} on {where}.\n{_lines({'targets': list(targets)})}"]
    for window, layers in sorted(model.layers.items(), key=lambda item: item[0] or 0):
        op = "ops.sliding_attention" if window and len(model.layers) > 1 else "ops.attention"
        keys = {
            "kernel": "ragged_paged_attention",
            "dtype": dtype or model.dtype or "bfloat16",
            "kv_dtype": kv_dtype,
            "quantize_on_write": bool(kv_dtype) or None,
            "q_heads": q_heads,
            "kv_heads": kv_heads,
            "head_dim": model.head_dim,
            "page_size": PAGE_SIZE,
            "num_pages": 4096,
            "softmax_scale": model.scale,
            "sliding_window": window,
            "logits_soft_cap": model.soft_cap,
            "attention_sink": model.sinks or None,
        }
        parts.append(f"# For {layers} of its {sum(model.layers.values())} layers.\n[{op}]\n{_lines(keys)}")
        parts += _sizes(op, model.context or STATIC_CONTEXT)
    return "\n".join(parts)


def _heads_of_a_rank(model: Attention, ranks: int) -> tuple[int, int]:
    """Return one rank's query and KV heads. With more ranks than KV heads, each rank has a copy of one."""

    def splits(count: int) -> bool:
        return model.q_heads % count == 0 and (model.kv_heads % count == 0 or count % model.kv_heads == 0)

    if not splits(ranks):
        choices = ", ".join(str(count) for count in range(1, min(model.q_heads, 256) + 1) if splits(count))
        raise ModelError(f"--tp: {model.q_heads} query and {model.kv_heads} KV heads split {choices} ways, not {ranks}")
    return model.q_heads // ranks, max(model.kv_heads // ranks, 1)


def _sizes(op: str, context: int) -> list[str]:
    static_context = min(context, STATIC_CONTEXT)
    pages = math.ceil(static_context / PAGE_SIZE)
    buckets = {"tokens": [16, 64, 256, 2048], "seqs": [8, 256], "pages_per_seq": [pages]}
    overrides: dict[str, tuple[str, dict[str, Any]]] = {
        "cuda": (
            "Buckets that share a schedule share their cubins, so wide bounds cost nothing here.",
            {
                "buckets.tokens": [16, 64, 256, 2048, 16384],
                "buckets.pages_per_seq": sorted({pages, math.ceil(context / PAGE_SIZE)}),
            },
        ),
        "tpu": (
            "The page table must fit scalar memory.",
            {
                "page_size": TPU_PAGE_SIZE,
                "num_pages": [1024, 4096],
                "buckets.pages_per_seq": [math.ceil(static_context / TPU_PAGE_SIZE)],
            },
        ),
        "cpu": ("Each layer has a cache of this size, in main memory.", {"num_pages": 512}),
    }
    tables = [f"# {why}\n[{op}.on.{on}]\n{_lines(keys)}" for on, (why, keys) in overrides.items()]
    return [f"[{op}.buckets]\n{_lines(buckets)}", *tables]


def _lines(keys: Mapping[str, Any]) -> str:
    # These values are spelt the same in JSON and TOML.
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None)
