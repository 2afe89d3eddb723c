"""Faults that other paged attentions have shipped, each with a small input and the right answer."""

import functools
import math

import numpy as np
import pytest

import nojit
from nojit_aot.verify import parity
from support.backends import BACKENDS, Backend

NUM_PAGES, PAGE, DIM = 80, 16, 128
SHAPE = {"q_heads": 1, "kv_heads": 1, "head_dim": DIM, "page_size": PAGE, "softmax_scale": 1.0, "num_pages": NUM_PAGES}
BUCKETS = {"tokens": [40], "seqs": [4], "pages_per_seq": [64]}


def cases(name, sixteen_bits=True):
    """On sm90, float16 takes another loop than float32."""
    runs = [("cpu", "float32"), ("interpreter", "float32"), ("gpu", "float32"), ("gpu", "float16")][: 3 + sixteen_bits]
    return pytest.mark.parametrize(
        ("kind", "dtype"),
        [
            pytest.param(kind, dtype, marks=[pytest.mark.xdist_group(name), *[pytest.mark.gpu] * (kind == "gpu")])
            for kind, dtype in runs
        ],
    )


@functools.cache
def attention(kind, dtype, **keys):
    return Backend(kind, "ragged_paged_attention", BUCKETS, against_jit=False, dtype=dtype, **SHAPE, **keys)


def uniform(backend, sequences, value_at=lambda position: position + 1, written_from=0):
    """Queries of 0 weigh all keys alike. `sequences` are (q_len, kv_len, table); all other slots hold NaN."""
    params = backend.params
    cache = np.full((NUM_PAGES, PAGE, math.prod(params.slot_shape[:2]), DIM), np.nan, params.cache_dtype)
    tables, values = np.zeros((len(sequences), 64), np.int32), []
    for seq, (q_len, kv_len, table) in enumerate(sequences):
        tables[seq, : len(table)] = table
        for position in range(written_from, kv_len - q_len):
            cache[table[position // PAGE], position % PAGE, :2] = [[0], [value_at(position)]]
        values += [np.full((1, DIM), value_at(position)) for position in range(kv_len - q_len, kv_len)]
    return {
        "queries": np.zeros((len(values), 1, DIM), params.dtype),
        "keys": np.zeros((len(values), 1, DIM), params.new_kv_dtype),
        "values": np.array(values).astype(params.new_kv_dtype),
        "kv_cache": cache.reshape(NUM_PAGES, PAGE, *params.slot_shape),
        "kv_lens": np.int32([kv_len for _, kv_len, _ in sequences]),
        "block_tables": tables,
        "query_start_loc": np.cumsum([0, *(q_len for q_len, _, _ in sequences)], dtype=np.int32),
        "distribution": np.int32([0, 0, len(sequences)]),
    }


def rows(backend, arguments):
    out = backend.run(arguments)[0][:, 0].astype(np.float64)
    np.testing.assert_array_equal(out, np.broadcast_to(out[:, :1], out.shape))
    return out[:, 0]


def changed_pages(before, after):
    return [page for page in range(NUM_PAGES) if before[page].tobytes() != after[page].tobytes()]


@cases("plain")
def test_nan_in_unused_slots(kind, dtype):
    backend = attention(kind, dtype)
    assert rows(backend, uniform(backend, [(1, 1, [3])])) == pytest.approx([1], rel=1e-6)


@cases("plain")
def test_a_prefix_written_and_read_in_one_call(kind, dtype):
    backend = attention(kind, dtype)
    arguments = uniform(backend, [(32, 32, [1, 2]), (1, 33, [1, 2, 3])], written_from=32)
    assert rows(backend, arguments)[32] == pytest.approx(17, rel=1e-6)


@cases("plain")
def test_a_table_padded_with_a_live_page_keeps_the_new_token(kind, dtype):
    backend = attention(kind, dtype)
    cache = backend.check(uniform(backend, [(1, 3, [0] * 64)]))[1]
    assert cache[0, 2].reshape(2, DIM)[1, 0] == 3


@cases("plain")
def test_a_sequence_that_is_not_live_is_zero_and_writes_nothing(kind, dtype):
    backend = attention(kind, dtype)
    arguments = uniform(backend, [(1, 3, [page]) for page in range(4)]) | {"distribution": np.int32([3, 3, 3])}
    assert rows(backend, arguments) == pytest.approx([2, 2, 2, 0], rel=1e-6)
    assert changed_pages(arguments["kv_cache"], backend.run(arguments)[1]) == [0, 1, 2]


@cases("plain")
@pytest.mark.parametrize("page", [NUM_PAGES, -1, 2**31 - 1])
def test_a_page_id_out_of_range_writes_nowhere_else(kind, dtype, page):
    backend = attention(kind, dtype)
    arguments = uniform(backend, [(20, 20, [5, page]), (1, 2, [7])])
    out, cache = backend.run(arguments)
    assert changed_pages(arguments["kv_cache"], cache) == [5, 7]
    assert out[20, 0, 0] == pytest.approx(1.5, rel=1e-6)
    if kind != "interpreter":
        with pytest.raises(nojit.ArgumentError, match=rf"block_tables\[0, 1\] is {page}; expected 0 to 79"):
            parity.artifact_runner(backend.spec, backend.checked_op)(arguments)


@cases("window-2")
def test_freed_pages_behind_the_window(kind, dtype):
    backend = attention(kind, dtype, sliding_window=2)
    assert rows(backend, uniform(backend, [(1, 20, [0, 1])], written_from=18)) == pytest.approx([19.5], rel=1e-6)


@cases("window-4")
def test_a_window_holds_for_every_query_of_a_prefill(kind, dtype):
    backend = attention(kind, dtype, sliding_window=4)
    found = rows(backend, uniform(backend, [(20, 20, [0, 1])]))
    assert found[[0, 15, 16, 19]] == pytest.approx([1, 14.5, 15.5, 18.5], rel=1e-6)


@cases("sink")
def test_a_sink_counts_once_however_the_keys_are_split(kind, dtype):
    backend = attention(kind, dtype, attention_sink=True)
    arguments = uniform(backend, [(1, 1024, range(64))], value_at=lambda position: 1)
    assert rows(backend, arguments | {"attention_sink": np.float32([math.log(1024)])}) == pytest.approx([0.5], rel=1e-5)


@cases("fp8", sixteen_bits=False)
def test_fp8_scales_apply_once_each(kind, dtype):
    backend = attention(kind, dtype, kv_dtype="float8_e4m3fn", q_scale=0.5, k_scale=0.25, v_scale=2.0)
    arguments = uniform(backend, [(1, 2, [0])], value_at=lambda position: 1 - position)
    arguments["kv_cache"][0, 0, 0, 0, 0] = 1
    arguments["queries"][0, 0, 0] = 4
    assert rows(backend, arguments) == pytest.approx([2 * math.e / (math.e + 1)], rel=1e-5)


@pytest.mark.parametrize("kv_dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("scale", [1.0, 0.7, 49.0])
@pytest.mark.parametrize("kind", BACKENDS)
def test_writes_round_and_clip_as_the_dtype_does(kind, kv_dtype, scale):
    """Every fp8 value, the ties between them and their neighbours, and values past the largest."""
    backend = attention(kind, "float32", kv_dtype=kv_dtype, quantize_on_write=True)
    exact = np.arange(128, dtype=np.uint8).view(kv_dtype).astype(np.float32)
    exact = exact[np.isfinite(exact)]
    ties = (exact[1:] + exact[:-1]) / 2
    sizes = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e9, np.inf, 1e-30]])
    arguments = uniform(backend, [(9, 9, [0])])
    arguments["values"] = np.resize(np.concatenate([sizes, -sizes]), (9, 1, DIM)).astype(np.float32) * scale
    backend.check(arguments | {"v_scale": scale})
