"""A scheduled step against the reference, with shared prefixes, for each op and target."""

import functools

import numpy as np
import pytest

from nojit_kernels.attention.testing.batches import batch_for
from support.backends import BACKENDS, Backend, grouped

SHAPE = {"dtype": "bfloat16", "q_heads": 4, "kv_heads": 1, "head_dim": 64, "page_size": 16, "softmax_scale": 0.125}
RAGGED, READONLY, PAGED = "ragged_paged_attention", "ragged_paged_attention_readonly", "paged_attention"
FP8 = {"kv_dtype": "float8_e4m3fn", "k_scale": 0.5, "v_scale": 2.0}
OPS = {
    "llama": (RAGGED, {"q_heads": 8, "kv_heads": 2, "head_dim": 128, "softmax_scale": 0.09, "return_lse": True}),
    "window": (RAGGED, {"sliding_window": 600, "attention_sink": True, "logits_soft_cap": 20.0, "return_lse": True}),
    "fp8": (RAGGED, FP8 | {"quantize_on_write": True, "q_heads": 7, "page_size": 24}),
    "not-causal": (READONLY, {"causal": False, "head_dim": 256, "softmax_scale": 0.06, "dtype": "float16"}),
    "classic": (PAGED, {}),
    "classic-fp8": (PAGED, FP8 | {"return_lse": True}),
}
NAMES = [grouped(f"step-{name}", name) for name in OPS]
NUM_PAGES = 700


@functools.cache
def backend_for(kind, name, step=True):
    kernel, keys = OPS[name]
    buckets = {"seqs": 64, "pages_per_seq": 256} | ({} if kernel == PAGED else {"tokens": 128})
    return Backend(kind, kernel, buckets, step=step, against_jit=name == "llama", num_pages=NUM_PAGES, **SHAPE | keys)


def batch(backend, q_lens, kv_lens, prefixes=(), **sizes):
    sizes = {"tokens": sum(q_lens) + 3, "seqs": len(q_lens) + 2, "num_pages": NUM_PAGES} | sizes
    return batch_for(backend.params, q_lens, kv_lens, np.random.default_rng(0), sizes, prefixes)


@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.parametrize("name", NAMES)
def test_a_tree_of_prefixes_among_other_sequences(kind, name):
    backend, (system, first, second) = backend_for(kind, name), ((0, 384), (1, 624), (2, 480))
    prefixes = [[system, first], [], [system, second], [system, first], [system], [system, second], [system, first]]
    backend.check(batch(backend, [1, 1, 3, 2, 37, 1, 1, 0], [1030, 530, 880, 1026, 450, 881, 1029, 0], prefixes))


@pytest.mark.parametrize("kind", BACKENDS[2:])
@pytest.mark.parametrize("name", NAMES)
def test_more_sharing_tokens_than_a_tile_holds(kind, name):
    backend = backend_for(kind, name)
    q_lens = [1, 2, 1, 4] * 12
    backend.check(batch(backend, q_lens, [2412 + 2 * seq for seq in range(48)], [[(0, 2400)]] * 48))
    backend.check(batch(backend, [1, 90, 20], [4000, 3000, 2000]))


@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.parametrize("name", [NAMES[3], NAMES[5]])
def test_a_single_call_without_a_causal_mask_or_over_a_classic_fp8_cache(kind, name):
    backend = backend_for(kind, name, step=False)
    backend.check(batch(backend, [1, 3, 50, 0, 19], [300, 3, 50, 0, 1000]))


@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.parametrize("name", NAMES[:1])
def test_sequences_share_a_prefix_that_the_same_call_writes(kind, name):
    backend = backend_for(kind, name)
    arguments = batch(backend, [100, 1, 1, 1], [512, 513, 513, 520], [[(0, 512)]] * 4)
    pages = arguments["block_tables"][0, 412 // 16 : 32]
    arguments["kv_cache"][pages[0], 412 % 16 :] = arguments["kv_cache"][pages[1:]] = np.nan
    backend.check(arguments)


@pytest.mark.parametrize("kind", BACKENDS[1:])
@pytest.mark.parametrize("name", NAMES[:1])
@pytest.mark.parametrize("seed", range(2))
def test_any_index_values_leave_other_memory_alone(kind, name, seed):
    """The interpreter's scratch is full of -1 and NaN, and an access outside it would most likely crash."""
    backend, rng = backend_for(kind, name), np.random.default_rng(seed)
    arguments = batch(backend, [1, 2, 1, 30], [400, 400, 400, 90], [[(0, 384)]] * 3)
    arguments["query_start_loc"][:5] = rng.integers(-3, 9, 5)
    arguments["kv_lens"][3], arguments["distribution"][2] = rng.choice([-5, 2**31 - 1]), 6
    unused = np.setdiff1d(np.arange(NUM_PAGES), arguments["block_tables"])
    assert np.isnan(backend.run(arguments)[1][unused].astype(np.float32)).all()


@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.parametrize("name", NAMES[:1])
def test_a_batch_of_no_sequences_is_blank(kind, name):
    backend = backend_for(kind, name)
    out, _, lse = backend.check(batch(backend, [], [], pages_per_seq=4))
    assert not out.any()
    assert (lse == -np.inf).all()
