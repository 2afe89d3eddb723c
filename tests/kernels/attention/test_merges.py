"""How a single call merges its KV splits: several programs may share one tile's rows."""

from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from nojit.tensors import to_numpy, to_torch
from nojit_kernels.attention.testing.batches import ragged_batch
from nojit_kernels.attention.triton.merge import Partials, share_merge
from support import interpreter
from support.backends import BACKENDS, Backend

SHAPE = {"dtype": "bfloat16", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16, "softmax_scale": 0.09}
BUCKETS = {"tokens": 16384, "seqs": 512, "pages_per_seq": 8192}


@pytest.mark.parametrize("kind", BACKENDS[1:])
def test_split_chunks_merge_to_the_reference(kind):
    keys = SHAPE | {"q_heads": 4, "kv_heads": 1, "head_dim": 64, "attention_sink": True, "return_lse": True}
    backend = Backend(kind, "ragged_paged_attention", BUCKETS, **keys)
    backend.check(ragged_batch(backend.params, [1, 21, 9], [300, 6001, 2500], np.random.default_rng(0)))


@triton.jit
def arrive(counters, offers, splits):
    own, split = offers + tl.program_id(0), mock.Mock(counter=0, num_splits=splits)
    tl.store(own, share_merge(Partials(None, None, counters, None), split, 0, 0, tl.load(own), mock.Mock(kv_heads=1)))


def slices_merged(offers, before):
    """The splits `before` are done, and still wait. The others run in turn, so one that waits does so in vain."""
    counters = torch.tensor([len(before) + (sum(before) << 16)], dtype=torch.int32)
    found = torch.tensor(offers, dtype=torch.int32)
    arrive[(len(offers),)](counters, found, len(before) + len(offers))
    return (found & 0b1111).tolist()


@pytest.mark.parametrize(
    ("offers", "before", "expected"),
    [
        ([0b0001, 0b0010, 0, 0b1000], [], [0, 0, 0, 0b1111]),
        ([0b0010, 0b1000], [0b0001, 0b0100], [0, 0b1010]),
        ([0], [0b0101, 0b1010], [0]),
    ],
)
def test_the_last_split_merges_all_that_no_other_still_promises(offers, before, expected):
    assert interpreter.call(slices_merged, offers, before) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    "keys", [{}, {"head_dim": 256, "return_lse": True}, {"head_dim": 64}, {"kv_dtype": "float8_e4m3fn"}], ids=str
)
def test_shared_merges_give_the_same_bits_on_a_crowded_gpu(keys):
    """Two streams leave some splits without a multiprocessor, so that others give up waiting for them."""
    backend = Backend("gpu", "ragged_paged_attention", BUCKETS, **SHAPE | {"q_heads": 8, "kv_heads": 2} | keys)
    rng, streams = np.random.default_rng(0), [torch.cuda.Stream(priority=-at) for at in range(2)]
    batches = ([7], [20000]), ([50], [30001]), ([1, 1, 130, 9], [700, 2000, 9000, 5000]), ([700], [9000])
    calls = [ragged_batch(backend.params, *lengths, rng) for lengths in batches]
    expected = [backend.check(arguments)[0].tobytes() for arguments in calls]
    calls = [{name: to_torch(array, "cuda") for name, array in arguments.items()} for arguments in calls]
    torch.cuda.synchronize()
    for stream in streams:
        with stream:
            torch.cuda._sleep(100_000_000)  # cycles, in which the calls queue up
    found = []
    for at in rng.integers(len(calls), size=300):
        with streams[len(found) % 2]:
            found.append((at, backend.op(**calls[at])[0]))
    torch.cuda.synchronize()
    assert [at for at, out in found if to_numpy(out).tobytes() != expected[at]] == []
