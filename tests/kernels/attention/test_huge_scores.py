"""Any finite score is valid. A fused multiply-add must not turn the rounding of a huge one into inf or 0."""

import functools
import math

import numpy as np
import pytest

from nojit_kernels.attention.testing.batches import batch_for
from support.backends import BACKENDS, Backend, grouped

SHAPE = {"dtype": "bfloat16", "q_heads": 2, "kv_heads": 1, "head_dim": 128, "page_size": 16, "num_pages": 160}
SHAPE |= {"softmax_scale": 128**-0.5, "return_lse": True}
OPTIONS = {
    "bfloat16": {},
    "float16": {"dtype": "float16"},
    "float32-scale-1": {"dtype": "float32", "softmax_scale": 1.0},
    "sink": {"attention_sink": True, "softmax_scale": 1.0},
    "cap-50": {"dtype": "float16", "logits_soft_cap": 50.0},
    "cap-huge": {"logits_soft_cap": 3e9},
    "fp8": {"kv_dtype": "float8_e4m3fn"},
    "window-256": {"head_dim": 256, "sliding_window": 300},
    "alibi": {"dtype": "float16", "alibi": True},
}
# A decode in one tile, and a decode and a prefill whose keys are split.
Q_LENS, KV_LENS = [1, 1, 40], [2, 1200, 1200]
# Base-2 scores on both sides of 2^28, where the kernel changes its factor, and then up to the largest float32.
SCORES = [3e7, 1.7e8, 2e8, 3.7e8, 1.1e9, 3.3e10, 7e19, 1e37, 3e38]

pytestmark = pytest.mark.parametrize("kind", BACKENDS)


def on(*cases):
    return pytest.mark.parametrize("case", [grouped(f"huge-{case}", case) for case in cases])


@functools.cache
def attention(kind, case):
    kernel = "paged_attention" if case == "alibi" else "ragged_paged_attention_readonly"
    tokens = 64 if kind == "cpu" else 2048  # which on CUDA has the large KV tiles
    buckets = {"seqs": 4, "pages_per_seq": 80} | ({} if case == "alibi" else {"tokens": tokens})
    return Backend(kind, kernel, buckets, against_jit=False, **SHAPE | OPTIONS[case])


def with_score(backend, score):
    """Return arguments in which two keys in three have about this score, and the others a far lower one.

    Only one channel is not zero, so equal keys have equal scores in any order of summation.
    """
    params, rng = backend.params, np.random.default_rng(0)
    arguments = batch_for(params, Q_LENS, KV_LENS, rng, {"num_pages": SHAPE["num_pages"]})
    keys = arguments["k_cache"] if "k_cache" in arguments else arguments["k_pages"]
    first_channel = keys[:, 0, 0, :, 0] if "k_cache" in arguments else keys[:, :, 0, 0]
    key = 1.5 if params.cache_dtype.startswith("float8") else 49152.0
    product = score / params.softmax_scale
    # Where the queries' dtype cannot reach the score, the call's scale does.
    query = math.copysign(min(abs(product), 3e38 if params.dtype != "float16" else 3e9) / 49152, score)
    keys[:], arguments["q"][:] = 0, 0
    first_channel[:] = np.where(np.arange(16) % 3 == 1, key * (0.5 if score > 0 else 1.25), key)
    arguments["q"][:, :, 0] = query
    if "k_pages" in arguments:
        arguments["k_scale"] = max(product / (query * key), 1.0)
    return arguments


@on(*(case for case in OPTIONS if case not in ("alibi", "cap-huge")))
@pytest.mark.parametrize("score", [*SCORES, -2e8, -3.3e10, -2e38])
def test_the_largest_scores_share_all_the_weight(kind, case, score):
    backend = attention(kind, case)
    arguments = with_score(backend, score)
    if case == "sink":  # one that has no weight
        arguments["attention_sink"][:] = -np.inf, score / 2 if score > 0 else score * 1.5
    backend.check(arguments)


@on("cap-huge")
@pytest.mark.parametrize("score", [1e9, -1e9, 1e37])
def test_a_huge_soft_cap(kind, case, score):
    backend = attention(kind, case)
    backend.check(with_score(backend, score))


@on("sink")
@pytest.mark.parametrize("score", [1.0, 1.1e9, 1e37, -1e37])
def test_a_huge_sink_takes_all_the_weight(kind, case, score):
    backend = attention(kind, case)
    sinks = np.float32([3.3e38, abs(score) * 2 + 1e9])
    out, lse = backend.run(with_score(backend, score) | {"attention_sink": sinks})
    assert not out.astype(np.float32).any()
    np.testing.assert_allclose(lse, np.broadcast_to(sinks, lse.shape), rtol=1e-6)


@on("alibi")
@pytest.mark.parametrize("score", [3e7, 2e8, 2.6e8, -2.6e8])
@pytest.mark.parametrize("slope", [0, 1e9, -1e9, -1e35])
def test_alibi(kind, case, score, slope):
    backend = attention(kind, case)
    backend.check(with_score(backend, score) | {"alibi_slopes": np.float32([slope, 0])})


@on("bfloat16", "float16", "fp8")
@pytest.mark.parametrize("k_scale", [2.0**24, 1e8, 1e30])
def test_random_scores_choose_one_key(kind, case, k_scale):
    """Rows differ in size, and each row's largest score grows from tile to tile."""
    backend, rng = attention(kind, case), np.random.default_rng(0)
    arguments = batch_for(backend.params, Q_LENS, KV_LENS, rng, {"num_pages": SHAPE["num_pages"]})
    backend.check(arguments | {"k_scale": k_scale})
