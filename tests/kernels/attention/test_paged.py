"""`paged_attention` on every back end."""

import functools
import math

import numpy as np
import pytest

import nojit
from nojit_aot.errors import ManifestError
from nojit_aot.verify import parity
from nojit_kernels.attention.testing.batches import paged_batch
from support.backends import BACKENDS, Backend, grouped
from support.bundles import write_spec

KERNEL = "paged_attention"
NUM_PAGES = 500
SHAPE = {"dtype": "bfloat16", "q_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16, "softmax_scale": 0.09}
BUCKETS = {"seqs": 8, "pages_per_seq": 320}
OPTIONS = {
    "64-alibi": {"dtype": "float32", "q_heads": 2, "head_dim": 64, "alibi": True},
    "80-odd": {"dtype": "float16", "q_heads": 9, "kv_heads": 3, "head_dim": 80, "page_size": 12, "return_lse": True},
    "96-window-2": {"dtype": "float16", "kv_heads": 1, "head_dim": 96, "sliding_window": 2},
    "112-group-7": {"q_heads": 7, "kv_heads": 1, "head_dim": 112, "page_size": 8, "x": 4},
    "128-uint32": {"index_dtype": "uint32"},
    "192-window": {"q_heads": 2, "head_dim": 192, "page_size": 32, "sliding_window": 700, "x": 16},
    "256-alibi-cap": {"q_heads": 2, "kv_heads": 1, "head_dim": 256, "logits_soft_cap": 2.0, "alibi": True},
}
every_backend = pytest.mark.parametrize("kind", BACKENDS)


def on(*cases):
    return pytest.mark.parametrize("case", [grouped(f"paged-{case}", case) for case in cases])


@functools.cache
def attention(kind, case):
    against_jit = kind == "gpu" or case == "128-uint32"
    return Backend(kind, KERNEL, BUCKETS, against_jit=against_jit, num_pages=NUM_PAGES, **SHAPE | OPTIONS[case])


def batch(backend, kv_lens, **sizes):
    return paged_batch(backend.params, kv_lens, np.random.default_rng(0), {"num_pages": NUM_PAGES, **sizes})


def uniform(backend, values):
    """One sequence whose query of 0 weighs all keys alike. What it does not see holds NaN."""
    arguments = batch(backend, [len(values)])
    arguments["q"][:] = 0
    pages, slots = np.divmod(np.arange(len(values)), backend.params.page_size)
    seen = np.s_[arguments["block_tables"][0, pages], :, :, slots]
    arguments["v_cache"][seen] = 0 * arguments["v_cache"][seen].astype(float) + np.reshape(values, (-1, 1, 1))
    return arguments


@every_backend
@on(*OPTIONS)
def test_short_long_and_empty_contexts(kind, case):
    backend = attention(kind, case)
    backend.check(batch(backend, [2100, 1, 128, 0, 301, 771], seqs=7))


@every_backend
@on("128-uint32")
def test_edges_of_the_bucket(kind, case):
    backend, rng = attention(kind, case), np.random.default_rng(1)
    for sizes in parity.edge_sizes(backend.spec, next(backend.spec.variants()), rng):
        backend.check(backend.spec.op.example(backend.params, sizes | {"num_pages": NUM_PAGES}, rng))


@every_backend
@on("128-uint32")
@pytest.mark.parametrize("sizes", [{}, {"seqs": 2}, {"seqs": 2, "pages_per_seq": 1}])
def test_empty_batches(kind, case, sizes):
    backend = attention(kind, case)
    (out,) = backend.check(batch(backend, [], **sizes))
    assert out.shape == (sizes.get("seqs", 0), 8, 128)


@every_backend
@on("128-uint32")
@pytest.mark.parametrize("length", [1, 7, 9, 21])
def test_nan_in_unused_slots_even_within_16_bytes_of_a_live_value(kind, case, length):
    backend = attention(kind, case)
    (out,) = backend.run(uniform(backend, range(1, length + 1)))
    np.testing.assert_array_equal(out.astype(float), (length + 1) / 2)


@every_backend
@on("96-window-2")
def test_freed_pages_and_slots_behind_the_window(kind, case):
    backend = attention(kind, case)
    arguments = uniform(backend, range(1, 21))
    arguments["block_tables"][0, 0] = -1
    np.testing.assert_array_equal(backend.run(arguments)[0], 19.5)


@every_backend
@on("64-alibi")
@pytest.mark.parametrize("length", [40, 513, 4097])
def test_alibi_counts_from_the_query_however_the_keys_are_split(kind, case, length):
    backend = attention(kind, case)
    (out,) = backend.run(uniform(backend, [0] * (length - 1) + [1]) | {"alibi_slopes": np.float32([0.5, 0])})
    np.testing.assert_allclose(out[0, 0], 1 - math.exp(-0.5), rtol=1e-5)
    np.testing.assert_allclose(out[0, 1], 1 / length, rtol=1e-5)


@every_backend
@on("128-uint32")
@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("block_tables", (0, 1), NUM_PAGES, r"block_tables\[0, 1\] is 500; expected 0 to 499"),
        ("block_tables", (0, 1), 2**32 - 1, r"block_tables\[0, 1\] is 4294967295; expected 0 to 499"),
        ("context_lens", 0, 33, r"context_lens\[0\] is 33; expected 1 to 32"),
        ("context_lens", 0, 2**32 - 1, r"context_lens\[0\] is 4294967295; expected 1 to 32"),
    ],
)
def test_a_wild_index_harms_no_other_sequence_and_the_checked_mode_names_it(kind, case, name, index, value, message):
    backend = attention(kind, case)
    arguments = batch(backend, [20, 5])
    (expected,) = backend.check(arguments)
    arguments[name][index] = value
    np.testing.assert_array_equal(backend.run(arguments)[0][1], expected[1])
    if kind != "interpreter":
        with pytest.raises(nojit.ArgumentError, match=message):
            parity.artifact_runner(backend.spec, backend.checked_op)(arguments)


@pytest.mark.parametrize("kind", [BACKENDS[0], BACKENDS[2]])
@on("128-uint32")
@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        *((name, lambda array: array.astype(np.float32), "bfloat16.*float32") for name in ("q", "k_cache", "v_cache")),
        *((name, lambda array: array.astype(np.int32), "uint32.*int32") for name in ("block_tables", "context_lens")),
        *(
            (name, lambda array: array[None], "expected")
            for name in ("q", "k_cache", "v_cache", "block_tables", "context_lens")
        ),
        ("q", lambda array: array[..., :64], "128.*64"),
        ("k_cache", lambda array: array[:, :, :8], "16.*8"),
        ("k_cache", lambda array: array[..., :4], "8.*4"),
        ("v_cache", lambda array: array[1:], "500.*499"),
        ("v_cache", lambda array: array[:, :1], "2.*1"),
        ("v_cache", lambda array: array[:, :, :64], "128.*64"),
        ("v_cache", lambda array: array[..., :8], "16.*8"),
        ("block_tables", lambda array: array[:2], "3.*2"),
        ("context_lens", lambda array: array[:2], "3.*2"),
    ],
)
def test_an_array_of_the_wrong_dtype_or_shape_is_named(kind, case, name, spoil, message):
    backend = attention(kind, case)
    arguments = batch(backend, [20, 5, 1])
    arguments[name] = spoil(arguments[name]).copy()
    with pytest.raises(nojit.ArgumentError, match=rf"\b{name}: .*{message}"):
        parity.artifact_runner(backend.spec, backend.op)(arguments)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dtype": "int32"}, "dtype: unknown dtype 'int32'"),
        ({"index_dtype": "int64"}, "index_dtype: unknown value 'int64'"),
        ({"head_dim": 100}, "head_dim: expected a multiple of 8 up to 256, found 100"),
        ({"x": 48}, "x: expected a divisor of head_dim = 128, found 48"),
        ({"max_context_len": 512}, "max_context_len: unknown key"),
    ],
)
def test_an_impossible_manifest_is_refused(tmp_path, keys, message):
    with pytest.raises(ManifestError, match=message):
        write_spec(tmp_path, "cuda:sm90", KERNEL, BUCKETS, **SHAPE | keys)


@pytest.mark.gpu
def test_65536_sequences():
    count, keys = 65536, SHAPE | {"q_heads": 2, "kv_heads": 1, "head_dim": 64, "page_size": 8}
    backend = Backend("gpu", KERNEL, {"seqs": count, "pages_per_seq": 1}, **keys)
    arguments = paged_batch(backend.params, [1] * count, np.random.default_rng(0))
    only_values = arguments["v_cache"][arguments["block_tables"][:, 0], :, :, 0]
    np.testing.assert_array_equal(backend.run(arguments)[0], only_values.repeat(2, axis=1))


@pytest.mark.gpu
@on("128-uint32")
def test_a_graph_captured_with_four_sequences_is_replayed_with_three(case):
    import torch

    from nojit.tensors import to_numpy, to_torch

    backend = attention("gpu", case)
    arguments, graph = batch(backend, [5, 900, 17, 33]), torch.cuda.CUDAGraph()
    tensors = {name: to_torch(array, "cuda") for name, array in arguments.items()}
    with torch.cuda.graph(graph):
        out = backend.op(**tensors)
    arguments["context_lens"][:] = 4, 300, 17, 0
    tensors["context_lens"].copy_(to_torch(arguments["context_lens"], "cuda"))
    out.fill_(torch.nan)
    graph.replay()
    assert parity.inaccuracies(backend.spec, (to_numpy(out),), parity.run_reference(backend.spec, arguments)) == []
