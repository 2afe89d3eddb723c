"""Write the text of a model's manifest."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from nojit_aot import AttentionLayer, ModelAttention, ModelError, VllmLayer, VllmLimits, manifest_lines
from nojit_kernels.attention.models.families import describe

PAGE_SIZE, TPU_PAGE_SIZE = 16, 128
# The longest sequence on `tpu` and `cpu`, where every call pays for the page table's width.
STATIC_CONTEXT = 16_384


def write_manifest(
    name: str,
    source: ModelAttention | dict[str, Any],
    targets: Sequence[str],
    ranks: int,
    dtype: str | None,
    kv_dtype: str | None,
    engine: str | None = None,
    batch_invariant: bool = False,
) -> str:
    """Return the manifest for the model `name`, for one of `ranks` tensor-parallel ranks.

    `source` is the model's traced attention, or else its `config.json`. `dtype` replaces the model's own, and
    `kv_dtype` asks for an fp8 cache. `engine` is "vllm" for ops that read its cache.
    """
    model = source if isinstance(source, ModelAttention) else describe(source)
    where = f"each of {ranks} tensor-parallel ranks" if ranks > 1 else "one device"
    parts = [f"# {name} on {where}{', in vLLM' if engine else ''}.\n{manifest_lines({'targets': list(targets)})}"]
    # vLLM serves a float32 checkpoint in bfloat16.
    dtype = dtype or (None if engine and model.dtype == "float32" else model.dtype) or "bfloat16"
    context = model.context or STATIC_CONTEXT
    # Layers that differ in their KV heads alone may be the same on a rank, and then need one op.
    counts = Counter(_on_a_rank(layer, ranks) for layer in model.layers)
    for op, layer in _name_ops(list(counts)).items():
        if engine:
            tables = VllmLayer(layer, dtype, kv_dtype, batch_invariant).manifest_table(op, VllmLimits(context))
        else:
            keys = {
                "kernel": "ragged_paged_attention",
                "dtype": dtype,
                "kv_dtype": kv_dtype,
                "quantize_on_write": bool(kv_dtype) or None,
                **layer._asdict(),
                "attention_sink": layer.attention_sink or None,
                "batch_invariant": batch_invariant or None,
                "page_size": PAGE_SIZE,
                "num_pages": 4096,
            }
            tables = "\n".join([f"[ops.{op}]\n{manifest_lines(keys)}", *_sizes(f"ops.{op}", context)])
        parts.append(f"# For {counts[layer]} of its {len(model.layers)} attention layers.\n{tables}")
    return "\n".join(parts)


def _name_ops(layers: Sequence[AttentionLayer]) -> dict[str, AttentionLayer]:
    """Name a table for each distinct layer: `attention`, then `attention_2`, and likewise `sliding_attention`."""
    full = [layer for layer in layers if not layer.sliding_window]
    sliding = [layer for layer in layers if layer.sliding_window]
    groups = {"attention": full, "sliding_attention": sliding} if full else {"attention": sliding}
    return {
        f"{name}_{number}" if number > 1 else name: layer
        for name, group in groups.items()
        for number, layer in enumerate(group, 1)
    }


def _on_a_rank(layer: AttentionLayer, ranks: int) -> AttentionLayer:
    """Return one rank's part of `layer`. With more ranks than KV heads, each rank has a copy of one."""

    def splits(count: int) -> bool:
        return layer.q_heads % count == 0 and (layer.kv_heads % count == 0 or count % layer.kv_heads == 0)

    if not splits(ranks):
        choices = ", ".join(str(count) for count in range(1, min(layer.q_heads, 256) + 1) if splits(count))
        raise ModelError(f"--tp: {layer.q_heads} query and {layer.kv_heads} KV heads split {choices} ways, not {ranks}")
    return layer._replace(q_heads=layer.q_heads // ranks, kv_heads=max(layer.kv_heads // ranks, 1))


def _sizes(op: str, context: int) -> list[str]:
    static_context = min(context, STATIC_CONTEXT)
    pages = math.ceil(static_context / PAGE_SIZE)
    buckets = {"tokens": [16, 64, 256, 2048], "seqs": [8, 256], "pages_per_seq": [pages]}
    overrides: dict[str, tuple[str, dict[str, Any]]] = {
        "cuda": (
            "Buckets that are tiled alike share their cubins, so wide bounds cost little here.",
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
    tables = [f"# {why}\n[{op}.on.{on}]\n{manifest_lines(keys)}" for on, (why, keys) in overrides.items()]
    return [f"[{op}.buckets]\n{manifest_lines(buckets)}", *tables]
