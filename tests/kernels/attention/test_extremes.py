"""Sizes past what 32 bits, one block of a scan or a grid's second dimension can hold."""

import numpy as np
import pytest

import nojit
from nojit_aot.verify import parity
from nojit_kernels.attention.testing.batches import ragged_batch
from support import interpreter
from support.backends import BACKENDS, Backend
from support.bundles import OP_NAME, build_bundle, gpu_target, write_spec

KERNEL = "ragged_paged_attention"
SMALL = {"dtype": "float16", "q_heads": 2, "kv_heads": 1, "head_dim": 64, "page_size": 4, "softmax_scale": 0.125}
LAST_PAGE = 65536


def write_to_the_last_page(spec, bundle):
    """The output, and each page that is no longer zero with its count of sevens. The cache is 4 GiB."""
    import torch

    arguments = ragged_batch(spec.params, [1], [1], np.random.default_rng(0))
    arguments["keys"][:], arguments["values"][:], arguments["block_tables"][:] = 0, 7, LAST_PAGE
    shape = (LAST_PAGE + 1, 16, *spec.params.slot_shape)
    if spec.target.platform == "cpu":
        op = nojit.load(bundle, target="cpu")[OP_NAME]
        out, cache = map(np.asarray, op(**arguments | {"kv_cache": np.zeros(shape, "bfloat16")}))
        bits = cache.view(np.int16)
    else:
        from nojit.tensors import to_numpy, to_torch

        tensors = {name: to_torch(array, "cuda" if bundle else "cpu") for name, array in arguments.items()}
        zeros = torch.zeros(shape, dtype=torch.int16, device="cuda") if bundle else np.zeros(shape, np.int16)
        tensors["kv_cache"] = torch.as_tensor(zeros).view(torch.bfloat16)
        if bundle:
            out, cache = nojit.load(bundle)[OP_NAME](**tensors)
        else:
            out, cache = interpreter.run_on_tensors(spec, next(spec.variants()).bucket, tensors)
        out, bits = to_numpy(out), to_numpy(cache).view(np.int16)
    pages = np.flatnonzero(bits.reshape(len(bits), -1).view(np.uint64).max(axis=1))
    return out.astype(np.float32), {int(page): int((bits[page].view("bfloat16") == 7).sum()) for page in pages}


@pytest.mark.xdist_group("large-memory")
@pytest.mark.parametrize("kind", BACKENDS)
def test_offsets_past_2_to_the_31(kind, tmp_path):
    target = {"cpu": "cpu", "interpreter": "cuda:sm80"}.get(kind) or gpu_target()
    keys = SMALL | {"dtype": "bfloat16", "q_heads": 8, "kv_heads": 8, "head_dim": 128, "page_size": 16}
    buckets = {"tokens": 1, "seqs": 1, "pages_per_seq": 1}
    spec = write_spec(tmp_path, target, KERNEL, buckets, num_pages=LAST_PAGE + 1, **keys)
    if kind == "interpreter":
        out, changed = interpreter.call(write_to_the_last_page, spec, None)
    else:
        out, changed = write_to_the_last_page(spec, build_bundle(tmp_path, spec))
    assert (out == 7).all()
    assert changed == {LAST_PAGE: 8 * 128}


@pytest.mark.parametrize("kind", BACKENDS[1:])
def test_sequences_in_several_blocks_of_the_scan(kind):
    backend = Backend(kind, KERNEL, {"tokens": 512, "seqs": 1024, "pages_per_seq": 512}, **SMALL)
    q_lens, kv_lens = np.zeros(700, int), np.zeros(700, int)
    for seq, lengths in {3: (1, 900), 255: (30, 40), 256: (1, 5), 300: (2, 1500), 600: (40, 1100), 699: (1, 9)}.items():
        q_lens[seq], kv_lens[seq] = lengths
    backend.check(ragged_batch(backend.params, q_lens, kv_lens, np.random.default_rng(0)))


@pytest.mark.gpu
def test_65536_sequences():
    count = 65536
    backend = Backend("gpu", KERNEL, {"tokens": count, "seqs": count, "pages_per_seq": 1}, **SMALL)
    arguments = ragged_batch(backend.params, [1] * count, [1] * count, np.random.default_rng(0))
    out, _ = backend.run(arguments)
    np.testing.assert_array_equal(out, arguments["values"].repeat(2, axis=1))  # each sees only itself


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_long_contexts_and_many_query_tiles(dtype):
    keys = SMALL | {"dtype": dtype, "q_heads": 16, "page_size": 16}
    backend = Backend("gpu", KERNEL, {"tokens": 4096, "seqs": 512, "pages_per_seq": 8192}, **keys)
    q_lens, kv_lens = [1, 5, *[9] * 300, 600], [131072, 40000, *range(9, 309), 1500]
    backend.check(ragged_batch(backend.params, q_lens, kv_lens, np.random.default_rng(0)))


@pytest.mark.parametrize("kind", BACKENDS[1:])
def test_nonsense_in_the_index_arrays_stays_within_the_sequences_pages(kind):
    backend = Backend(kind, KERNEL, {"tokens": 64, "seqs": 8, "pages_per_seq": 64}, **SMALL)
    rng = np.random.default_rng(0)
    arguments = ragged_batch(backend.params, [1, 40], [9, 200], rng, {"seqs": 6, "num_pages": 80})
    arguments["block_tables"] = rng.integers(0, 40, arguments["block_tables"].shape, np.int32)
    arguments["query_start_loc"] = np.int32([-5, 2**31 - 1, 0, 41, -(2**31), 30, 7])
    arguments["kv_lens"] = np.int32([2**31 - 1, -1, 3, -(2**31), 150, 100])
    arguments["distribution"] = np.int32([9, -9, 2**31 - 1])
    run = backend.run if kind == "interpreter" else parity.artifact_runner(backend.spec, backend.op)
    assert run(arguments)[1][40:].tobytes() == arguments["kv_cache"][40:].tobytes()
