"""The comparison that verify, tune and the tests share must notice one wrong token or head."""

import numpy as np
import pytest

from nojit_aot.authoring.targets import parse_target
from nojit_aot.manifest import read_manifest
from nojit_aot.verify import parity
from nojit_kernels.attention import accuracy, reference
from nojit_kernels.attention.testing.batches import ragged_batch
from nojit_kernels.common.exact import compare_bits
from support.backends import BACKENDS, Backend
from support.pages import ROOT
from support.pallas_calls import make_arguments, make_params

DTYPES = list(accuracy.TOLERANCES)


def exact_results(params, lengths, **sizes):
    out, _, *lse = reference.ragged_paged_attention(params, **make_arguments(params, lengths, sizes))
    return out, *lse


def assert_only_this_row_is_noticed(params, expected, token):
    found = expected.astype(params.dtype)
    assert accuracy.compare(params, "out", found, expected) is None
    found[token] = 0
    assert np.linalg.norm(found - expected) < accuracy.TOLERANCES[params.dtype] * np.linalg.norm(expected)
    assert f"token {token}, head 0" in accuracy.compare(params, "out", found, expected)


def test_a_zeroed_decode_over_131072_keys_among_prefills():
    params = make_params(dtype="float16", q_heads=2, kv_heads=1, head_dim=64, softmax_scale=0.125)
    lengths = [(1, 131072), (5, 40000), *((9, kv_len) for kv_len in range(9, 309)), (600, 1500)]
    assert_only_this_row_is_noticed(params, *exact_results(params, lengths), token=0)


def test_a_zeroed_decode_over_16384_keys_in_an_example_for_llama():
    spec = read_manifest(ROOT / "shapes/llama3-8b.toml", [parse_target("cuda:sm90")])[0]
    sizes = {"tokens": 256, "seqs": 8, "pages_per_seq": 1024}
    arguments = spec.op.arguments(spec.params, sizes, np.random.default_rng(0))
    assert arguments["kv_lens"][0] == 16384
    assert_only_this_row_is_noticed(spec.params, parity.run_reference(spec, arguments)[0], token=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_small_faults_in_one_head(dtype):
    params = make_params(dtype=dtype, return_lse=True)
    out, lse = exact_results(params, [(1, 3000), (300, 300)], tokens=302)
    tolerance = accuracy.TOLERANCES[dtype]
    faults = [
        ("out", (0, 3), out[0, 3] * (1 + 2 * tolerance)),
        ("out", (0, 3, 5), np.nan),
        ("out", (301, 1, 0), 1e-7),
        ("lse", (0, 3), lse[0, 3] + 10 * tolerance),
        ("lse", (0, 3), -np.inf),
        ("lse", (0, 3), np.nan),
        ("lse", (301, 1), -1e38),
    ]
    for name, index, value in faults:
        expected = out if name == "out" else lse
        found = expected.astype(dtype if name == "out" else "float32")
        assert accuracy.compare(params, name, found, expected) is None
        found[index] = value
        problem = accuracy.compare(params, name, found, expected)
        assert f"1 of 1208 (token, head) pairs are wrong; token {index[0]}, head {index[1]}" in problem


def test_large_scores_do_not_excuse_a_whole_batch():
    params = make_params(dtype="float32", softmax_scale=1.0)
    (out,) = exact_results(params, [(30, 30)])
    assert "the relative error is 2.0" in accuracy.compare(params, "out", np.float32(out * (1 + 2e-5)), out)


def test_a_result_that_only_broadcasts_to_the_reference_is_wrong():
    ones = np.ones((3, 4, 128), np.float32)
    assert "expected the shape" in accuracy.compare(make_params(), "out", ones[:1], ones)
    assert "found float32[1, 4, 128]" in compare_bits(None, "out", ones[:1], ones)
    assert "found int32" in compare_bits(None, "out", ones.view(np.int32), ones)


@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.parametrize(("dtype", "scale"), [*((dtype, 0.09) for dtype in DTYPES), ("float32", 1.0)])
def test_the_kernels_meet_the_bound_on_a_long_decode_beside_a_prefill(kind, dtype, scale):
    keys = {"q_heads": 4, "kv_heads": 1, "head_dim": 128, "page_size": 256, "num_pages": 70, "return_lse": True}
    buckets = {"tokens": 128, "seqs": 2, "pages_per_seq": 64}
    backend = Backend(
        kind, "ragged_paged_attention", buckets, against_jit=False, dtype=dtype, softmax_scale=scale, **keys
    )
    backend.check(ragged_batch(backend.params, [1, 100], [16384, 200], np.random.default_rng(0), {"num_pages": 70}))
