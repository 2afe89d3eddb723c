"""With `batch_invariant`, a token's result has the same bits however it is batched."""

import functools

import numpy as np
import pytest

from nojit_kernels.attention.testing.batches import readonly_batch
from support.backends import BACKENDS, Backend, grouped

SHAPE = {"dtype": "bfloat16", "q_heads": 4, "kv_heads": 1, "head_dim": 128, "page_size": 16, "softmax_scale": 0.09}
OPS = {
    "plain": {},
    "window": {"sliding_window": 1100, "attention_sink": True, "logits_soft_cap": 20.0, "head_dim": 64},
    "fp8": {"kv_dtype": "float8_e4m3fn", "q_heads": 8},
    "float32": {"dtype": "float32", "head_dim": 32},
}
BUCKETS = {"tokens": [8, 256], "seqs": 16, "pages_per_seq": 256}
# The request's last tokens lie on both sides of a segment's end.
LENGTH, CHECKED, NUM_PAGES = 2051, 6, 500


@functools.cache
def backend_for(kind, name, invariant=True):
    keys = SHAPE | OPS[name] | {"batch_invariant": invariant, "return_lse": True, "num_pages": NUM_PAGES}
    return Backend(kind, "ragged_paged_attention_readonly", BUCKETS, against_jit=False, **keys)


class Request:
    """One sequence's queries, keys and values, to be placed in any batch."""

    def __init__(self, backend):
        params, rng = backend.params, np.random.default_rng(0)
        self.backend, self.sink = backend, rng.standard_normal(params.q_heads, np.float32)
        self.queries = rng.standard_normal((LENGTH, params.q_heads, params.head_dim), np.float32).astype(params.dtype)
        self.slots = rng.standard_normal((2, LENGTH, 1, params.head_dim), np.float32).astype(params.cache_dtype)

    def bits(self, q_len, kv_len, others=(), prefixes=(), seed=1):
        """Run it last in a batch of `others`, and return the bits of each of its positions among the last few."""
        (q_lens, kv_lens), seq = zip(*others, (q_len, kv_len), strict=True), len(others)
        rng, sizes = np.random.default_rng(seed), {"num_pages": NUM_PAGES}
        arguments = readonly_batch(self.backend.params, q_lens, kv_lens, rng, sizes, prefixes)
        pages, slots = np.divmod(np.arange(kv_len), 16)
        where = arguments["page_indices"][seq, pages], slots
        arguments["k_pages"][where], arguments["v_pages"][where] = self.slots[:, :kv_len]
        arguments["q"][-q_len:] = self.queries[kv_len - q_len : kv_len]
        arguments |= {"attention_sink": self.sink} if "attention_sink" in arguments else {}
        out, lse = self.backend.check(arguments)
        positions = range(max(kv_len - q_len, LENGTH - CHECKED), kv_len)
        return {(at, out[at - kv_len].tobytes() + lse[at - kv_len].tobytes()) for at in positions}

    def in_every_batching(self, is_slow):
        found = (
            self.bits(CHECKED, LENGTH) | self.bits(1, LENGTH) | self.bits(1, LENGTH - 4, [(1, 700), (9, 60)], seed=2)
        )
        found |= self.bits(
            1, LENGTH, [(2, 2100), (1, 1030)], [[(0, 1024), (1, 1024)], [(0, 1024)], [(0, 1024), (1, 1024)]]
        )
        # So many tiles that its segments are folded within `attend`.
        return found | self.bits(100 if is_slow else 250, LENGTH, [(3, 90)], seed=3)


@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.parametrize("name", [grouped(f"invariant-{name}", name) for name in OPS])
def test_a_token_has_the_same_bits_in_any_batch(kind, name):
    if kind == "interpreter" and name != "window":
        pytest.skip("one op is enough under the slow interpreter")
    assert len(Request(backend_for(kind, name)).in_every_batching(kind == "interpreter")) == CHECKED


@pytest.mark.parametrize("kind", BACKENDS[1:])
def test_without_the_key_the_bits_do_differ(kind):
    request = Request(backend_for(kind, "float32" if kind == "interpreter" else "plain", invariant=False))
    assert len(request.bits(CHECKED, LENGTH) | request.bits(1, LENGTH, [(1, 700)])) > CHECKED
