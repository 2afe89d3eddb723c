"""`ragged_paged_attention_readonly` on every back end."""

import functools
import itertools
import math

import numpy as np
import pytest

import nojit
from nojit_aot.verify import parity
from nojit_kernels.attention.testing.batches import readonly_batch
from support.backends import BACKENDS, Backend, grouped

KERNEL = "ragged_paged_attention_readonly"
NUM_PAGES = 1000
SHAPE = {"dtype": "bfloat16", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16, "softmax_scale": 0.09}
BUCKETS = {"tokens": 1024, "seqs": 16, "pages_per_seq": 256}
# With the cases of JAX's test below, each of the seven head sizes.
OPTIONS = {
    "64-sink": {"q_heads": 8, "kv_heads": 1, "head_dim": 64, "attention_sink": True, "return_lse": True},
    "80-odd": {"dtype": "float16", "q_heads": 9, "kv_heads": 3, "head_dim": 80, "page_size": 12},
    "96-fp8": {
        "q_heads": 2,
        "kv_heads": 2,
        "head_dim": 96,
        "kv_dtype": "float8_e4m3fn",
        "k_scale": 0.7,
        "v_scale": 1.3,
    },
    "112-window-4": {"dtype": "float32", "q_heads": 7, "kv_heads": 1, "head_dim": 112, "sliding_window": 4},
    "192-window": {"dtype": "float16", "q_heads": 2, "kv_heads": 2, "head_dim": 192, "sliding_window": 150},
    "256-cap": {"q_heads": 2, "kv_heads": 1, "head_dim": 256, "page_size": 64, "logits_soft_cap": 2.0},
}
every_backend = pytest.mark.parametrize("kind", BACKENDS)


def on(*cases):
    return pytest.mark.parametrize("case", [grouped(f"readonly-{case}", case) for case in cases])


@functools.cache
def attention(kind, case=None, **keys):
    keys = SHAPE | OPTIONS.get(case, {}) | keys
    against_jit = case is not None and (kind == "gpu" or case == "80-odd")
    return Backend(kind, KERNEL, BUCKETS, against_jit=against_jit, num_pages=NUM_PAGES, **keys)


def batch(backend, q_lens, kv_lens, **sizes):
    return readonly_batch(backend.params, q_lens, kv_lens, np.random.default_rng(0), {"num_pages": NUM_PAGES, **sizes})


def uniform(backend, q_len, values):
    """One sequence whose queries of 0 weigh all keys alike. What no query sees holds NaN."""
    arguments = batch(backend, [q_len], [len(values)])
    arguments["q"][:] = 0
    pages, slots = np.divmod(np.arange(len(values)), backend.params.page_size)
    seen = arguments["page_indices"][0, pages], slots
    arguments["v_pages"][seen] = 0 * arguments["v_pages"][seen].astype(float) + np.reshape(values, (-1, 1, 1))
    return arguments


def rows(backend, arguments):
    out = backend.run(arguments)[0].astype(np.float64)
    np.testing.assert_array_equal(out, np.broadcast_to(out[:, :1, :1], out.shape))
    return out[:, 0, 0]


@every_backend
@on(*OPTIONS)
def test_a_batch_of_every_kind_of_sequence(kind, case):
    backend = attention(kind, case)
    q_lens, kv_lens = [1, 1, 1, 3, 0, 2, 70, 19], [2100, 1, 128, 300, 9, 0, 70, 700]
    backend.check(batch(backend, q_lens, kv_lens, tokens=101, seqs=10))


@every_backend
@on("80-odd")
@pytest.mark.parametrize("sizes", [{}, {"tokens": 3}, {"seqs": 2}, {"tokens": 3, "seqs": 2, "pages_per_seq": 1}])
def test_empty_batches(kind, case, sizes):
    backend = attention(kind, case)
    (out,) = backend.check(batch(backend, [], [], **sizes))
    assert out.shape == (sizes.get("tokens", 0), 9, 80)


@every_backend
@on("80-odd")
def test_nan_in_unused_slots(kind, case):
    backend = attention(kind, case)
    assert rows(backend, uniform(backend, 1, [1])) == [1]


@every_backend
@on("112-window-4")
def test_a_window_holds_for_every_query_and_what_is_behind_it_may_be_nan(kind, case):
    backend, values = attention(kind, case), range(1, 21)
    assert rows(backend, uniform(backend, 20, values))[[0, 15, 16, 19]] == pytest.approx(
        [1, 14.5, 15.5, 18.5], rel=1e-6
    )
    decode = uniform(backend, 1, values)
    decode["page_indices"][0, 0] = -1
    assert rows(backend, decode) == pytest.approx([18.5], rel=1e-6)


@every_backend
@on("64-sink")
def test_a_sink_counts_once_however_the_keys_are_split(kind, case):
    backend = attention(kind, case)
    sinks = np.full(8, math.log(1024), np.float32)
    assert rows(backend, uniform(backend, 1, [1] * 1024) | {"attention_sink": sinks}) == [0.5]


@every_backend
@on("96-fp8")
def test_the_calls_fp8_scales_apply_once_each(kind, case):
    backend = attention(kind, case)
    arguments = uniform(backend, 1, [1, 0])
    arguments["k_pages"][arguments["page_indices"][0, 0], :2, :, 0] = [[1], [0]]
    arguments["q"][0, :, 0] = 4
    scales = {"q_scale": 0.5, "k_scale": 0.25 / SHAPE["softmax_scale"], "v_scale": 2.0}
    assert rows(backend, arguments | scales) == pytest.approx([2 * math.e / (math.e + 1)], rel=4e-3)


@every_backend
@on("80-odd")
@pytest.mark.parametrize("page", [NUM_PAGES, -1, 2**31 - 1])
def test_a_page_id_out_of_range_harms_no_other_sequence(kind, case, page):
    backend = attention(kind, case)
    arguments = batch(backend, [2, 1], [20, 5])
    (expected,) = backend.check(arguments)
    arguments["page_indices"][0, 1] = page
    np.testing.assert_array_equal(backend.run(arguments)[0][2], expected[2])


@on("80-odd")
@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("num_seqs", 0, 3, r"num_seqs\[0\] is 3; expected 0 to 2"),
        ("cu_q_lens", 2, 1, r"cu_q_lens\[2\] is 1; expected 2 to 3"),
        ("kv_lens", 0, 1, r"kv_lens\[0\] is 1; expected 2 to 24"),
        ("kv_lens", 1, 25, r"kv_lens\[1\] is 25; expected 1 to 24"),
        ("page_indices", (0, 1), NUM_PAGES, r"page_indices\[0, 1\] is 1000; expected 0 to 999"),
    ],
)
def test_the_checked_mode_names_a_wrong_value(case, name, index, value, message):
    backend = attention("cpu", case)
    arguments = batch(backend, [2, 1], [20, 5])
    backend.checked_op(**arguments)
    arguments[name][index] = value
    with pytest.raises(nojit.ArgumentError, match=message):
        backend.checked_op(**arguments)


# The cases of the test of JAX's ragged paged attention, as (q_lens, kv_lens).
CONTEXTS = [18, 129, 597, 122, 64, 322, 463, 181, 1107, 123, 31, 18, 1229, 229, 87, 1328]
FIXED = {
    "basic": ([192, 128, 64], [328, 180, 255]),
    "decode": ([1] * 16, CONTEXTS),
    "prefill": ([5, 15, 120, 100, 21, 32, 251, 40, 64, 99, 10, 5, 3, 120, 9, 2], CONTEXTS),
    "mixed": ([5, 1, 120, 1, 1, 32, 251, 1, 1, 99, 1, 5, 3, 117, 1, 1], CONTEXTS),
}
DTYPES = ("float32", "bfloat16")
# Sequences, heads, dtype, and the TPU's pages and queries for each block.
CROSSED = list(itertools.product((1, 5, 16), ((32, 8), (32, 16), (12, 2), (4, 4)), DTYPES, (4, 8), (32, 64)))
SAMPLE = [
    (1, (32, 8), "float32", 8, 64),
    (1, (32, 16), "bfloat16", 4, 64),
    (5, (12, 2), "float32", 8, 32),
    (16, (4, 4), "bfloat16", 4, 32),
]


@functools.cache
def normal_pages(kv_heads, dtype):
    return np.random.default_rng(0).standard_normal((2, NUM_PAGES, 16, kv_heads, 128), np.float32).astype(dtype)


def check_as_jax_does(kind, q_lens, kv_lens, heads, dtype, pages_per_block, queries_per_block):
    """Page ids repeat, and the lengths and offsets are padded with zeros."""
    tuning = {"num_kv_pages_per_block": pages_per_block, "num_queries_per_block": queries_per_block}
    backend = attention(kind, dtype=dtype, q_heads=heads[0], kv_heads=heads[1], vmem_limit_bytes=32 << 20, **tuning)
    rng, unused = np.random.default_rng(0), max(8 - len(q_lens), 0)
    k_pages, v_pages = normal_pages(heads[1], dtype)
    backend.check(
        {
            "q": rng.standard_normal((max(sum(q_lens), 512), heads[0], 128), np.float32).astype(dtype),
            "k_pages": k_pages,
            "v_pages": v_pages,
            "kv_lens": np.pad(np.int32(kv_lens), (0, unused)),
            "page_indices": rng.integers(
                NUM_PAGES, size=(len(q_lens) + unused, -(-max(kv_lens) // 16)), dtype=np.int32
            ),
            "cu_q_lens": np.pad(np.cumsum(q_lens, dtype=np.int32), (1, unused)),
            "num_seqs": np.int32([len(q_lens)]),
        }
    )


def source_case(kind, lengths, *keys):
    marks = [pytest.mark.xdist_group("-".join(map(str, ["readonly", *keys[0], *keys[1:]])))]
    name = "-".join(map(str, [kind, lengths, *keys[0], *keys[1:]]))
    return pytest.param(kind, lengths, keys, id=name, marks=marks + [pytest.mark.gpu] * (kind == "gpu"))


@pytest.mark.parametrize(
    ("kind", "name", "keys"),
    [
        *(
            source_case(kind, name, (32, 8), dtype, 8, 64)
            for kind in ("cpu", "gpu")
            for name in FIXED
            for dtype in DTYPES
        ),
        source_case("interpreter", "basic", (32, 8), "bfloat16", 8, 64),
    ],
)
def test_the_fixed_batches_of_jaxs_test(kind, name, keys):
    check_as_jax_does(kind, *FIXED[name], *keys)


@pytest.mark.parametrize(
    ("kind", "seqs", "keys"),
    [
        *(source_case("gpu", *case) for case in CROSSED),
        *(source_case(kind, *case) for kind in ("cpu", "interpreter") for case in SAMPLE),
    ],
)
def test_the_random_batches_of_jaxs_test(kind, seqs, keys):
    rng = np.random.default_rng(seqs)
    q_lens = rng.integers(1, 101, seqs)
    check_as_jax_does(kind, q_lens, q_lens + rng.integers(51, size=seqs), *keys)


@pytest.mark.gpu
def test_65536_sequences():
    count, keys = 65536, SHAPE | {"q_heads": 2, "kv_heads": 1, "head_dim": 64, "page_size": 4}
    backend = Backend("gpu", KERNEL, {"tokens": count, "seqs": count, "pages_per_seq": 1}, **keys)
    arguments = readonly_batch(backend.params, [1] * count, [1] * count, np.random.default_rng(0))
    only_values = arguments["v_pages"][arguments["page_indices"][:, 0], 0]
    np.testing.assert_array_equal(backend.run(arguments)[0], only_values.repeat(2, axis=1))


# Each is an order in memory of the axes [2, num_pages, page_size, kv_heads, head_dim].
SERVER_LAYOUTS = {
    "keys, then values": (0, 1, 2, 3, 4),
    "by page": (1, 0, 2, 3, 4),
    "by page, heads first": (1, 0, 3, 2, 4),
    "a head's key beside its value": (1, 3, 2, 0, 4),
}


@pytest.mark.gpu
@on("80-odd", "96-fp8", "192-window")
@pytest.mark.parametrize("layout", SERVER_LAYOUTS)
def test_views_of_a_servers_cache_under_padded_graph_replays(case, layout):
    import torch

    from nojit.tensors import to_numpy, to_torch

    backend, order = attention("gpu", case), SERVER_LAYOUTS[layout]
    sizes = {"tokens": 48, "seqs": 4, "pages_per_seq": 256}
    steps = [([1] * 4, [5, 900, 17, 33]), ([1] * 3, [6, 901, 18]), ([1, 40, 7], [2000, 300, 7]), ([], [])]
    batches = [batch(backend, *lengths, **sizes) for lengths in steps]

    def stored(arguments):
        return to_torch(np.stack([arguments["k_pages"], arguments["v_pages"]]).transpose(order).copy(), "cuda")

    cache, graph = stored(batches[0]), torch.cuda.CUDAGraph()
    others = {name: to_torch(array, "cuda") for name, array in batches[0].items() if not name.endswith("_pages")}
    k_pages, v_pages = cache.permute(*np.argsort(order).tolist())
    with torch.cuda.graph(graph):
        out = backend.op(**others, k_pages=k_pages, v_pages=v_pages)
    for arguments in batches:
        cache.copy_(stored(arguments))
        for name, tensor in others.items():
            tensor.copy_(to_torch(arguments[name], "cuda"))
        out.fill_(torch.nan)
        graph.replay()
        assert parity.inaccuracies(backend.spec, (to_numpy(out),), parity.run_reference(backend.spec, arguments)) == []
