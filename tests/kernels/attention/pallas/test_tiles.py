import functools
import itertools
import math
import os
import pkgutil
import re
import subprocess
import sys

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from nojit_aot import TPU_CHIPS, SchemaError, Target
from nojit_aot.backends.xla.inline import XlaTracing
from nojit_kernels.attention import paged, readonly
from nojit_kernels.attention.pallas.ragged import ragged_paged_attention, tiling_for
from nojit_kernels.attention.pallas.tiles import Tile, Tiling
from nojit_kernels.attention.ragged import OP
from support.pallas_calls import make_arguments, make_params
from tools.mosaic.dialect import DESERIALIZE, operations, transform
from tools.mosaic.layout import export_for, kernels_in
from tools.traffic import bytes_moved

V6E = Target("tpu", "v6e")
SIZES = {"tokens": 2048, "seqs": 64, "pages_per_seq": 512}
LLAMA = {"q_heads": 32, "kv_heads": 8}


@pytest.mark.parametrize(
    ("keys", "sizes", "key", "advice"),
    [
        ({}, {"seqs": 256, "pages_per_seq": 1024}, "buckets.pages_per_seq", "scalar memory; use at most 893"),
        ({}, {"seqs": 100_000, "pages_per_seq": 1}, "buckets.seqs", "scalar memory"),
        ({"num_kv_pages_per_block": 512}, {}, "num_kv_pages_per_block", "lower it"),
        ({"num_queries_per_block": 2048}, {}, "num_queries_per_block", "lower it"),
        ({"num_queries_per_block": 2048, "num_kv_pages_per_block": 16}, {}, "num_queries_per_block", "lower it"),
        ({"vmem_limit_bytes": 1 << 20}, {}, "vmem_limit_bytes", "raise it"),
        ({"vmem_limit_bytes": 1 << 25}, {}, "vmem_limit_bytes", "at most the chip's 16777216"),
        ({"q_heads": 128, "kv_heads": 128, "dtype": "float32"}, {}, "kv_heads", "shard"),
    ],
)
def test_what_a_chip_cannot_hold_is_refused_with_the_key(keys, sizes, key, advice):
    params = make_params(**LLAMA | keys)
    with pytest.raises(SchemaError, match=advice) as refusal:
        OP.check(params, Target("tpu", "v4"), SIZES | sizes)
    assert refusal.value.key == key
    OP.check(params, Target("cpu"), SIZES | sizes)


def test_the_width_that_a_refusal_advises_fits():
    OP.check(make_params(**LLAMA), V6E, SIZES | {"seqs": 256, "pages_per_seq": 893})


def test_checking_for_cuda_imports_no_jax():
    script = (
        "import sys; from nojit_aot import Target; from nojit_kernels.attention.ragged import OP;"
        "OP.check(None, Target('cuda', 'sm90'), {}); sys.exit('jax' in sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )


def test_long_chunks_take_larger_blocks_only_where_the_context_outgrows_vmem():
    short, long = (tiling_for(make_params(**LLAMA), V6E, SIZES | {"pages_per_seq": pages}) for pages in (512, 2048))
    assert [tile.queries for tile in short.tiles] == [1, 16, 256]
    assert [tile.block_queries for tile in long.tiles] == [1, 16, 256, 1024]
    ring = long.tiles[2]
    assert ring.contexts[-1] == ring.slots * ring.keys


@pytest.mark.parametrize(
    ("chip", "keys", "tokens", "held"),
    [
        ("v6e", {}, 2000, 2048),
        ("v6e", {}, 8192, 0),
        ("v5p", {}, 16, 0),
        ("v6e", {"head_dim": 64}, 16, 0),
        ("v6e", {"kv_heads": 1}, 16, 0),
        ("v6e", {"kv_dtype": "float8_e5m2"}, 16, 128),
        ("v6e", {"kv_dtype": "float8_e5m2", "quantize_on_write": True}, 16, 0),
    ],
)
def test_new_tokens_are_held_if_one_core_can_fetch_them_and_has_room(chip, keys, tokens, held):
    assert tiling_for(make_params(**LLAMA | keys), Target("tpu", chip), SIZES | {"tokens": tokens}).held_tokens == held


def test_the_overrides_are_honoured():
    keys = {"num_kv_pages_per_block": 3, "num_queries_per_block": 20, "vmem_limit_bytes": 30 << 20}
    tiling = tiling_for(make_params(**LLAMA | keys), V6E, SIZES)
    assert {tile.keys for tile in tiling.tiles} == {48}
    assert (tiling.tiles[-1].queries, tiling.vmem_limit_bytes) == (20, 30 << 20)
    usual, chunked = (tiling_for(make_params(**LLAMA, chunk_prefill_size=size), V6E, SIZES) for size in (None, 320))
    assert (usual.tiles[-1].queries, chunked.tiles[-1].queries) == (256, 160)


@pytest.mark.parametrize("target", [Target("cpu"), *(Target("tpu", chip) for chip in TPU_CHIPS)], ids=str)
def test_each_length_has_exactly_one_tile(target):
    choices = (1, 2, 16, 17, 300), (None, 1, 16, 17), (1, 7, 64), (8, 3000)
    for tokens, queries, group, pages in itertools.product(*choices):
        params = make_params(q_heads=group, kv_heads=1, num_queries_per_block=queries)
        tiles = tiling_for(params, target, SIZES | {"tokens": tokens, "pages_per_seq": pages}).tiles
        edges = [edge for tile in tiles if tile.contexts for edge in (tile.contexts[0], tile.contexts[-1])]
        for kv_len in {0, 2**30 - 1, *edges}:
            serving = [tile for tile in tiles if not tile.contexts or kv_len in tile.contexts]
            lengths = [length for tile in serving for length in range(tile.min_q_len, tile.max_q_len + 1)]
            assert lengths == [*range(1, tokens + 1)]
        assert all(tile.slots >= 2 and tile.queries >= 1 for tile in tiles)


@pytest.mark.parametrize(
    ("chip", "keys"),
    [
        ("v4", LLAMA | {"return_lse": True}),
        ("v5p", {"q_heads": 9, "kv_heads": 3, "head_dim": 192, "dtype": "float16"}),
        ("v6e", LLAMA | {"vmem_limit_bytes": 60 << 20}),
        ("7x", LLAMA | {"kv_dtype": "float8_e5m2", "vmem_limit_bytes": 8 << 20}),
    ],
)
def test_the_buffers_of_an_exported_kernel_fit_its_limit(chip, keys):
    params, target = make_params(**keys), Target("tpu", chip)
    sizes = SIZES | {"tokens": 300, "pages_per_seq": 2048}
    arguments = make_arguments(params, [(1, 1)], sizes)
    exported = export_for(
        chip, lambda given: ragged_paged_attention(XlaTracing(target, sizes), params, **given), arguments
    )
    tiling = tiling_for(params, target, sizes)
    limit, held = tiling.vmem_limit_bytes, tiling.held_tokens * arguments["kv_cache"][0, 0].nbytes
    capacity = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(chip), 1).vmem_capacity_bytes
    assert limit == keys.get("vmem_limit_bytes", capacity)
    assert str(limit) in exported.mlir_module()
    module = transform(kernels_in(exported)[-1], [DESERIALIZE])
    scopes = {}
    for op in operations(module.operation):
        if op.name == "memref.alloca":
            kind = op.result.type
            scopes.setdefault(op.parent, []).append(math.prod(kind.shape) * kind.element_type.width // 8)
    # The rest is for spills, which count against the limit.
    assert limit * 3 / 8 < held + max(map(sum, scopes.values())) < limit * 3 / 4


@pytest.mark.parametrize(
    ("op", "keys", "copied"),
    [
        (readonly.OP, LLAMA, 0),
        (readonly.OP, {"head_dim": 256, "page_size": 7}, 0),
        (readonly.OP, {"kv_heads": 1}, 0),
        (readonly.OP, {"head_dim": 64}, 2),
        (paged.OP, {"page_size": 128, "x": 128}, 0),
        (paged.OP, {"page_size": 128, "head_dim": 80}, 1),
        (paged.OP, {}, 2),
    ],
)
def test_a_tpu_reads_a_cache_in_place_if_it_is_whole_tiles(op, keys, copied):
    params, sizes = make_params(op.params, **keys), {"tokens": 1, "seqs": 2, "pages_per_seq": 16, "num_pages": 31}
    function = functools.partial(pkgutil.resolve_name(op.xla), XlaTracing(V6E, sizes), params)
    module = export_for("v6e", lambda given: function(**given), make_arguments(params, [(1, 1)], sizes)).mlir_module()
    (caches,) = re.findall(r"(%\w+), (%\w+)\) \{backend_config", module)
    # Only the axis of a single head may move.
    reshaped = dict(re.findall(r"(%\w+) = stablehlo.reshape (%\w+) : \(tensor<31x\d+x1x\d+x[a-z]", module))
    assert sum(not reshaped.get(cache, cache).startswith("%arg") for cache in caches) == copied


@pytest.mark.parametrize(("chip", "kernels"), [("v6e", 1), ("v5p", 2)])
def test_a_tpu_writes_the_cache_in_place(chip, kernels):
    params, sizes = make_params(return_lse=True), {"tokens": 1, "seqs": 2, "pages_per_seq": 16, "num_pages": 31}
    function = functools.partial(ragged_paged_attention, XlaTracing(Target("tpu", chip), sizes), params)
    exported = export_for(chip, lambda given: function(**given), make_arguments(params, [(1, 1)], sizes))
    assert len(kernels_in(exported)) == kernels
    pattern = r"output_tuple_indices = \[(\d*)\], operand_index = (\d+).* : \((.*)\) -> (.*) loc"
    ((result, operand, operands, results),) = re.findall(pattern, exported.mlir_module())
    assert "<31x" in operands.split(", ")[int(operand)]
    assert "<31x" in results.split(", ")[int(result or 0)]


def test_the_other_ops_refuse_what_a_chip_cannot_hold():
    for op in (readonly.OP, paged.OP):
        with pytest.raises(SchemaError, match="scalar memory"):
            op.check(make_params(op.params), V6E, SIZES | {"seqs": 256, "pages_per_seq": 1024})
    with pytest.raises(SchemaError, match=r"page_size: .* VMEM.* lower it"):
        paged.OP.check(make_params(paged.OP.params, **LLAMA, page_size=4096), Target("tpu", "v4"), SIZES)


@pytest.mark.parametrize("held", [0, 128])
def test_each_visible_token_is_fetched_once(held):
    params = make_params(q_heads=8, kv_heads=1, sliding_window=70)
    lengths = [(1, 500), (1, 3), (0, 40), (50, 300), (2, 0)]
    arguments = make_arguments(params, lengths, {"tokens": 64, "seqs": 8, "pages_per_seq": 40})
    with jax.default_device(jax.devices("cpu")[0]):
        tiling = Tiling((Tile(1, 32, 1, 1), Tile(8, 32, 2, 64, slots=4)), held_tokens=held)
        moved = bytes_moved(params, tiling, arguments)
    token, row = 2 * 128 * 2, 8 * 128 * 2
    seen = 70 + 3 + (70 + 49)
    read, written = seen * token + 54 * row, 64 * row
    if held:  # the two rows of the empty sequence come in with the others
        assert moved == {
            "VMEM to VMEM": 52 * token,
            "HBM to VMEM": read + 2 * token,
            "VMEM to HBM": written + 52 * token,
        }
    else:
        assert moved == {"HBM to HBM": 52 * token, "HBM to VMEM": read, "VMEM to HBM": written}


def test_the_parts_of_a_block_share_each_fetch():
    params = make_params(q_heads=8, kv_heads=1)
    arguments = make_arguments(params, [(24, 320)])
    with jax.default_device(jax.devices("cpu")[0]):
        moved = bytes_moved(params, Tiling((Tile(8, 32, 1, 64, parts=3),)), arguments)
    assert moved["HBM to VMEM"] == 320 * 2 * 128 * 2 + arguments["queries"].nbytes
