"""What to check: a sweep over the attention ops' shapes, and the largest bucket of each op in shapes/."""

import itertools
from collections.abc import Iterator
from typing import Any

from nojit.format.index import Variant
from nojit_aot.authoring.targets import Target
from nojit_aot.manifest import read_manifests
from nojit_aot.spec import OpSpec
from tools.mosaic.layout import ROOT

_DTYPES = (
    {"dtype": "float32"},
    {"dtype": "bfloat16"},
    {"dtype": "float16"},
    {"dtype": "bfloat16", "kv_dtype": "float8_e4m3fn"},
    {"dtype": "float32", "kv_dtype": "float8_e5m2", "quantize_on_write": True},
)
_HEADS = ((9, 3), (28, 4), (8, 1))
# The cases cycle through these. Their lengths are coprime, so the combinations vary.
_HEAD_DIMS = (64, 80, 96, 112, 128, 192, 256)
_PAGE_SIZES = (16, 24, 32, 48, 64, 100, 128, 200, 256, 17, 255)
_OPTIONS = (
    {},
    {"sliding_window": 300, "logits_soft_cap": 50.0},
    {"attention_sink": True, "return_lse": True},
    {"num_queries_per_block": 20, "num_kv_pages_per_block": 3, "return_lse": True},
)
_WINDOW = {"sliding_window": 300, "logits_soft_cap": 50.0}
_FP8 = {"kv_dtype": "float8_e4m3fn"}
# These are (dtype, q_heads, kv_heads, head_dim, page_size, more keys). First, new tokens that the kernel interleaves:
_HELD = (
    ("float32", 8, 1, 256, 100, _WINDOW),
    ("bfloat16", 8, 2, 256, 16, {"attention_sink": True}),
    ("float16", 16, 16, 128, 17, {}),
    ("bfloat16", 28, 4, 128, 32, _FP8 | {"return_lse": True}),
)
# The other two ops share that kernel, so these cover each way in which their caches are fetched and loaded.
_READONLY = (
    ("bfloat16", 28, 4, 128, 17, {"attention_sink": True}),
    ("float32", 8, 1, 256, 100, _WINDOW),
    ("float16", 16, 16, 256, 16, {"return_lse": True}),
    ("bfloat16", 8, 8, 128, 32, _FP8),
    ("bfloat16", 8, 1, 128, 48, _WINDOW | {"num_kv_pages_per_block": 3}),
    ("float16", 8, 1, 256, 16, {}),
    ("bfloat16", 8, 1, 128, 32, _FP8 | _WINDOW),
    ("bfloat16", 9, 3, 80, 24, {}),
    ("bfloat16", 8, 2, 128, 16, {"causal": False}),
    ("bfloat16", 8, 2, 128, 16, _WINDOW | {"batch_invariant": True}),
)
_PAGED = (
    ("bfloat16", 28, 4, 128, 128, {"x": 128, "alibi": True}),
    ("float32", 8, 1, 256, 256, _WINDOW | {"x": 128}),
    ("float16", 9, 3, 192, 128, _WINDOW | {"index_dtype": "uint32"}),
    ("bfloat16", 9, 3, 80, 256, _WINDOW | {"return_lse": True}),
    ("bfloat16", 8, 1, 64, 16, {"alibi": True}),
    ("float16", 28, 4, 112, 32, _WINDOW),
    ("float32", 9, 3, 96, 8, {}),
    ("bfloat16", 8, 2, 128, 128, _FP8 | {"x": 128}),
    ("bfloat16", 8, 2, 128, 16, _FP8),
)
_DECODE_BUCKET = {"seqs": (8,), "pages_per_seq": (32,)}
_BUCKET = {"tokens": (36,), **_DECODE_BUCKET}
# Without a window, its context outgrows the ring, so its blocks have several parts.
_LONG_BUCKET = {"tokens": (300,), "seqs": (8,), "pages_per_seq": (4096,)}


def cases(chips: tuple[str, ...]) -> Iterator[tuple[OpSpec, Variant]]:
    targets = [Target("tpu", chip) for chip in chips]
    for spec in (*_sweep(targets), *read_manifests([ROOT / "shapes"], targets)):
        *_, largest = spec.variants()
        yield spec, largest


def _sweep(targets: list[Target]) -> Iterator[OpSpec]:
    crossed = itertools.product(targets, _DTYPES, _HEADS)
    cycled = zip(*map(itertools.cycle, (_HEAD_DIMS, _PAGE_SIZES, _OPTIONS)), strict=True)
    for (target, dtypes, (q_heads, kv_heads)), (head_dim, page_size, options) in zip(crossed, cycled, strict=False):
        keys = {**dtypes, "q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
        yield _spec("ragged_paged_attention", target, keys | options, _BUCKET)
    others = (
        ("ragged_paged_attention", _HELD, _LONG_BUCKET),
        ("ragged_paged_attention_readonly", _READONLY, _BUCKET),
        ("paged_attention", _PAGED, _DECODE_BUCKET),
    )
    for target, (kernel, shapes, bucket) in itertools.product(targets, others):
        for *shape, options in shapes:
            keys = dict(zip(("dtype", "q_heads", "kv_heads", "head_dim", "page_size"), shape, strict=True))
            yield _spec(kernel, target, keys | options, bucket)


def _spec(kernel: str, target: Target, keys: dict[str, Any], bucket: dict[str, tuple[int, ...]]) -> OpSpec:
    name = " ".join([kernel, *(f"{key}={value}" for key, value in keys.items())])
    keys = keys | {"softmax_scale": keys["head_dim"] ** -0.5}
    return OpSpec(name, target, kernel, keys, bucket, {"num_pages": (64,)}, origins={})
