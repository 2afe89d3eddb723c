import functools
import math
import re

import jax
import numpy as np
import pytest

from nojit_aot import Target
from nojit_aot.backends.xla.inline import XlaTracing
from nojit_kernels.attention.pallas.paged import paged_attention
from nojit_kernels.attention.pallas.ragged import ragged_paged_attention
from nojit_kernels.attention.pallas.readonly import ragged_paged_attention_readonly
from nojit_kernels.attention.pallas.tiles import Tile, Tiling
from nojit_kernels.attention.params import PagedParams, ReadonlyParams
from support.pallas_calls import CPU, assert_matches_reference, compiled, make_arguments, make_params

SIZES = {"tokens": 112, "seqs": 6, "pages_per_seq": 20, "num_pages": 130}
TILING = Tiling((Tile(1, 40, 1, 1), Tile(12, 20, 2, 112, slots=4)))
PARAMS = make_params(dtype="float32", page_size=7, head_dim=8, return_lse=True)

pytestmark = pytest.mark.xdist_group("pallas_cpu")


@pytest.fixture(scope="module", params=[0, 128], ids=["written first", "held"])
def call(request):
    return compiled(CPU, PARAMS, Tiling(TILING.tiles, held_tokens=request.param))


def random_lengths(rng):
    q_lens = rng.choice([0, 1, 1, 2, 12, 13, 16], rng.integers(6))
    q_lens[:1] *= rng.integers(1, 4)
    return [(int(q_len), int(q_len + rng.integers(90)) * int(rng.random() > 0.1)) for q_len in q_lens]


@pytest.mark.parametrize(("window", "cores"), [(None, 1), (None, 2), (1, 2), (45, 1), (30, 2)])
def test_random_batches_through_a_small_ring(window, cores):
    params = make_params(**vars(PARAMS) | {"sliding_window": window, "attention_sink": window == 45})
    call = compiled(CPU, params, Tiling(TILING.tiles, cores=cores))
    for seed in range(40):
        arguments = make_arguments(params, random_lengths(np.random.default_rng(seed)), SIZES, seed)
        assert_matches_reference(params, arguments, call(arguments))


@pytest.mark.parametrize(("window", "cores", "held"), [(None, 1, 128), (30, 1, 128), (9, 2, 0)])
def test_random_batches_with_blocks_of_several_parts(window, cores, held):
    params = make_params(**vars(PARAMS) | {"sliding_window": window})
    near, far = Tile(12, 20, 2, 112, slots=3, contexts=range(41)), Tile(5, 7, 2, 112, parts=3, contexts=range(41, 999))
    call = compiled(CPU, params, Tiling((TILING.tiles[0], near, far), cores=cores, held_tokens=held))
    for seed in range(40):
        arguments = make_arguments(params, random_lengths(np.random.default_rng(seed)), SIZES, seed)
        assert_matches_reference(params, arguments, call(arguments))


def test_rows_before_the_first_sequence_are_blank(call):
    arguments = make_arguments(PARAMS, [(30, 30), (1, 50), (5, 9)], SIZES)
    for name in ("kv_lens", "block_tables", "query_start_loc"):
        arguments[name] = np.roll(arguments[name], -1, axis=0)
    arguments["distribution"][:] = 0, 0, 2
    assert_matches_reference(PARAMS, arguments, call(arguments))


def test_nan_in_one_sequence_reaches_no_other(call):
    arguments = make_arguments(PARAMS, [(1, 120), (1, 3), (1, 2), (20, 100), (2, 2), (2, 3)], SIZES)
    clean, *_ = call(arguments)
    for seq in (0, 3):
        arguments["kv_cache"][arguments["block_tables"][seq, :14]] = np.nan
    out, *_ = call(arguments)
    others = np.r_[1:3, 23:112]
    assert np.isnan(out[0]).all()
    np.testing.assert_array_equal(out[others], clean[others])


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        *(("block_tables", (1, 4), page) for page in (130, -1, 2**31 - 1, -(2**31))),
        *(("kv_lens", 1, length) for length in (2**31 - 1, -5, 2)),
        *(("query_start_loc", 2, row) for row in (2**31 - 1, -1)),
    ],
)
def test_a_wild_index_writes_only_to_the_sequence_s_own_pages(call, name, index, value):
    arguments = make_arguments(PARAMS, [(1, 20), (9, 35)], SIZES)
    own = arguments["block_tables"][1, :5].copy()
    out, expected, _ = call(arguments)
    arguments[name][index] = value
    found, kv_cache, _ = call(arguments)
    np.testing.assert_array_equal(np.delete(kv_cache, own, axis=0), np.delete(expected, own, axis=0))
    np.testing.assert_array_equal(found[0], out[0])


@pytest.mark.parametrize("keys", [{}, {"dtype": "float16", "kv_dtype": "float8_e4m3fn", "quantize_on_write": True}])
def test_a_call_touches_the_cache_only_in_place(keys):
    params = make_params(**keys)
    arguments = make_arguments(params, [(1, 20), (9, 35)], SIZES)
    cache = jax.ShapeDtypeStruct((100_003, *arguments["kv_cache"].shape[1:]), params.cache_dtype)
    function = functools.partial(ragged_paged_attention, XlaTracing(Target("cpu"), SIZES), params)
    with jax.default_device(jax.devices("cpu")[0]):
        executable = jax.jit(function, donate_argnames="kv_cache").lower(**arguments | {"kv_cache": cache}).compile()
    cache_bytes, memory = math.prod(cache.shape) * cache.dtype.itemsize, executable.memory_analysis()
    assert memory.alias_size_in_bytes == cache_bytes
    assert memory.temp_size_in_bytes < cache_bytes / 100
    # A pass over the cache that works in place needs no memory, so look at what gives a value of its shape too.
    steps = set(re.findall(r"= \w+\[100003,\S+ ([\w-]+)\(", executable.as_text()))
    assert steps <= {"parameter", "get-tuple-element", "fusion", "bitcast-convert", "dynamic-update-slice"}
    for body in executable.as_text().split("\n\n"):
        if re.search(r"= \w+\[100003,\S+ bitcast-convert\(", body):
            assert re.search(r"dynamic-(update-)?slice\(", body), body


@pytest.mark.parametrize(
    ("op", "function", "caches"),
    [
        (ReadonlyParams, ragged_paged_attention_readonly, ("k_pages", "v_pages")),
        (PagedParams, paged_attention, ("k_cache", "v_cache")),
    ],
)
def test_a_call_only_slices_a_cache_that_it_reads(op, function, caches):
    params = make_params(op, q_heads=3, kv_heads=3, head_dim=80, page_size=12)
    sizes = SIZES | {"tokens": 1}
    arguments = make_arguments(params, [(1, 20)], sizes)
    arguments |= {name: jax.ShapeDtypeStruct((100_003, *arguments[name].shape[1:]), params.dtype) for name in caches}
    with jax.default_device(jax.devices("cpu")[0]):
        executable = (
            jax.jit(functools.partial(function, XlaTracing(Target("cpu"), sizes), params)).lower(**arguments).compile()
        )
    assert executable.memory_analysis().temp_size_in_bytes < math.prod(arguments[caches[0]].shape) / 100
