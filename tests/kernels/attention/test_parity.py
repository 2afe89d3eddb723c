"""Every option on every back end: the artifact is the JIT's bits, and both meet the reference."""

import functools

import numpy as np
import pytest

from nojit_aot.verify import parity
from nojit_kernels.attention.testing.batches import ragged_batch
from support.backends import BACKENDS, Backend, grouped

SHAPE = {"dtype": "bfloat16", "q_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16, "softmax_scale": 0.09}
FP8 = {"kv_dtype": "float8_e4m3fn", "k_scale": 0.7, "v_scale": 1.3}
OPTIONS = {
    "float32-everything": {
        "dtype": "float32",
        "q_heads": 3,
        "kv_heads": 1,
        "head_dim": 96,
        "sliding_window": 700,
        "logits_soft_cap": 30.0,
        "attention_sink": True,
        "return_lse": True,
    },
    "float16-odd": {"dtype": "float16", "q_heads": 9, "kv_heads": 3, "head_dim": 80, "page_size": 12},
    "group-7": {"q_heads": 7, "kv_heads": 1, "head_dim": 112, "page_size": 64, "return_lse": True},
    "group-1": {"dtype": "float16", "q_heads": 2, "head_dim": 192, "sliding_window": 150},
    "window-cap-256": {"q_heads": 2, "kv_heads": 1, "head_dim": 256, "sliding_window": 33, "logits_soft_cap": 2.0},
    "sink-64": {"q_heads": 8, "kv_heads": 1, "head_dim": 64, "attention_sink": True, "return_lse": True},
    "group-24": {"q_heads": 24, "kv_heads": 1, "head_dim": 64, "page_size": 256},
    "e4m3-quantized-here": {**FP8, "q_heads": 6, "kv_heads": 3, "quantize_on_write": True, "q_scale": 0.5},
    "e5m2-float16": {**FP8, "dtype": "float16", "kv_dtype": "float8_e5m2", "kv_heads": 1, "head_dim": 64},
    "e4m3-cap-256": {**FP8, "q_heads": 2, "kv_heads": 1, "head_dim": 256, "logits_soft_cap": 50.0},
    "e5m2-cap": {**FP8, "kv_dtype": "float8_e5m2", "kv_heads": 1, "logits_soft_cap": 50.0},
}
CASES = [grouped(name, name) for name in OPTIONS]
PLAIN = [grouped("plain", "plain")]
NUM_PAGES = 600

pytestmark = pytest.mark.parametrize("kind", BACKENDS)


@functools.cache
def attention(kind, case):
    buckets = {"tokens": [8, 200] if case == "plain" else [200], "seqs": [12], "pages_per_seq": [256]}
    return Backend(kind, "ragged_paged_attention", buckets, num_pages=NUM_PAGES, **SHAPE | OPTIONS.get(case, {}))


def batch(backend, q_lens, kv_lens, **sizes):
    return ragged_batch(backend.params, q_lens, kv_lens, np.random.default_rng(0), {"num_pages": NUM_PAGES, **sizes})


@pytest.mark.parametrize("case", PLAIN)
def test_edges_of_each_bucket(kind, case):
    backend, rng = attention(kind, case), np.random.default_rng(1)
    for variant in backend.spec.variants():
        for sizes in parity.edge_sizes(backend.spec, variant, rng):
            backend.check(backend.spec.op.example(backend.params, sizes, rng))


@pytest.mark.parametrize("case", CASES + PLAIN)
def test_a_batch_of_every_kind_of_sequence(kind, case):
    """Long and short decodes, a draft, no queries, no keys, and prefills with no past and with a long one."""
    backend = attention(kind, case)
    q_lens, kv_lens = [1, 1, 1, 3, 0, 2, 70, 19], [2100, 1, 128, 300, 9, 0, 70, 1700]
    backend.check(batch(backend, q_lens, kv_lens, tokens=101, seqs=10))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", CASES + PLAIN)
def test_random_batches(kind, case, seed):
    backend, rng = attention(kind, case), np.random.default_rng(seed)
    sizes = {"tokens": int(rng.integers(9, 90)), "seqs": int(rng.integers(1, 9)), "pages_per_seq": 40}
    backend.check(backend.spec.op.example(backend.params, sizes | {"num_pages": NUM_PAGES}, rng))


@pytest.mark.parametrize("case", [*PLAIN, grouped("e4m3-quantized-here", "e4m3-quantized-here")])
def test_scales_of_the_call_replace_the_manifests(kind, case):
    backend = attention(kind, case)
    arguments = batch(backend, [1, 20], [50, 20])
    scaled = backend.check(arguments | {"k_scale": 0.004, "v_scale": 3.0, "q_scale": 0.003})
    assert scaled[0].tobytes() != backend.check(arguments)[0].tobytes()


@pytest.mark.parametrize("size", [2.0**-40, 2.0**5, 2.0**40])
@pytest.mark.parametrize("case", [grouped("e5m2-cap", "e5m2-cap")])
def test_queries_outside_the_range_of_float16(kind, case, size):
    """sm90 multiplies an fp8 cache in float16. Rows differ in size, one is zero, and the largest reach the cap."""
    backend = attention(kind, case)
    arguments = batch(backend, [1, 20], [300, 50])
    sizes = np.resize([size * 16, size, size * 2.0**-30, 0], (21, 1, 1))
    backend.check(arguments | {"queries": (arguments["queries"] * sizes).astype("bfloat16"), "k_scale": 1 / size})


@pytest.mark.parametrize("case", [grouped("e4m3-quantized-here", "e4m3-quantized-here")])
def test_scales_whose_product_rounds_to_zero(kind, case):
    backend = attention(kind, case)
    backend.check(batch(backend, [1, 20], [50, 20]) | {"k_scale": 2.0**-100, "q_scale": 2.0**-100})


@pytest.mark.parametrize("case", PLAIN)
def test_hints_and_the_tables_form_change_nothing(kind, case):
    backend = attention(kind, case)
    arguments = batch(backend, [1, 1, 9], [40, 7, 30])
    other = {"distribution": np.int32([0, 0, 3]), "block_tables": arguments["block_tables"].ravel()}
    backend.check(arguments)
    backend.check(arguments | other)


@pytest.mark.parametrize("sizes", [{}, {"tokens": 3}, {"seqs": 2}, {"tokens": 3, "seqs": 2, "pages_per_seq": 1}])
@pytest.mark.parametrize("case", PLAIN)
def test_empty_batches(kind, case, sizes):
    backend = attention(kind, case)
    out, _ = backend.check(batch(backend, [], [], **sizes))
    assert out.shape == (sizes.get("tokens", 0), 8, 128)


@pytest.mark.parametrize("case", PLAIN)
def test_rows_before_the_first_sequence_are_zero(kind, case):
    backend = attention(kind, case)
    arguments = batch(backend, [3, 2], [20, 9])
    arguments["query_start_loc"][0] = 2
    arguments["kv_lens"][0] = 18
    out, _ = backend.check(arguments)
    assert not out[:2].any()
