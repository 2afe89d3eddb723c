"""A length past the page table: tokens with no page write nothing and are zero, and all others are right."""

import functools

import numpy as np
import pytest

from nojit_kernels.attention.testing.batches import batch_for
from support.backends import BACKENDS, Backend, grouped

SHAPE = {"dtype": "float16", "q_heads": 4, "kv_heads": 2, "head_dim": 64, "page_size": 16, "softmax_scale": 0.125}
SHAPE |= {"num_pages": 24, "return_lse": True}
OPS = {
    "ragged": ("ragged_paged_attention", {}),
    "window": ("ragged_paged_attention", {"sliding_window": 5}),
    "readonly": ("ragged_paged_attention_readonly", {}),
    "paged": ("paged_attention", {"index_dtype": "uint32"}),
}
BUCKET_WIDTH = 3

pytestmark = pytest.mark.parametrize("kind", BACKENDS)


@functools.cache
def attention(kind, op):
    kernel, keys = OPS[op]
    buckets = {"seqs": 8, "pages_per_seq": BUCKET_WIDTH} | ({} if op == "paged" else {"tokens": 64})
    return Backend(kind, kernel, buckets, against_jit=False, **SHAPE, **keys)


def arguments_with_narrow_table(backend, q_lens, kv_lens, width):
    arguments = batch_for(backend.params, q_lens, kv_lens, np.random.default_rng(0), {"num_pages": 24})
    name = "page_indices" if "page_indices" in arguments else "block_tables"
    return arguments | {name: arguments[name][:, :width].copy()}


@pytest.mark.parametrize("width", [0, 2, BUCKET_WIDTH])
@pytest.mark.parametrize("op", [grouped(f"short-{op}", op) for op in OPS])
def test_tokens_past_the_table_are_dropped(kind, op, width):
    backend, room = attention(kind, op), max(width, 2) * 16
    q_lens = [1] * 5 if op == "paged" else [1, 20, 3, 1, 4]
    narrow = arguments_with_narrow_table(backend, q_lens, [room + 1, room + 7, 9, room, room + 20], width)
    out = backend.check(narrow)[0]
    has_page = (
        [False, False, True, True, False]
        if op == "paged"
        else [False, *[True] * 13, *[False] * 7, *[True] * 4, *[False] * 4]
    )
    assert out.any(axis=(1, 2)).tolist() == [width > 0 and each for each in has_page]


@pytest.mark.parametrize("op", [grouped("short-ragged", "ragged")])
@pytest.mark.parametrize(("q_len", "kv_len", "slots"), [(1, 33, []), (4, 34, [14, 15]), (4, 2**31 - 1, [])])
def test_only_slots_of_the_table_are_written(kind, op, q_len, kv_len, slots):
    backend = attention(kind, op)
    arguments = arguments_with_narrow_table(backend, [q_len], [32], 2)
    before = arguments["kv_cache"] = np.zeros_like(arguments["kv_cache"])
    _, after, _ = backend.run(arguments | {"kv_lens": np.int32([kv_len]), "block_tables": np.int32([[5, 6]])})
    assert np.argwhere((after != before).any(axis=(2, 3, 4))).tolist() == [[6, slot] for slot in slots]
    np.testing.assert_array_equal(after[6, slots, :, 0, :64], arguments["keys"][: len(slots)])
