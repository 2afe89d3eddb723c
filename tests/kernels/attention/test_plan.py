"""The device's plan for a GPU of full size, and the sharing of merges. Both run under Triton's interpreter."""

import collections
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from nojit.tensors import to_numpy, to_torch
from nojit_aot.authoring.targets import CUDA_ARCHS
from nojit_aot.backends.cuda.jit import TorchGpu
from nojit_kernels.attention.testing.batches import ragged_batch
from nojit_kernels.attention.triton import host, queues
from nojit_kernels.attention.triton.merge import Partials, share_merge
from support import interpreter
from support.backends import BACKENDS, Backend
from support.bundles import write_spec

SHAPE = {"dtype": "bfloat16", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16, "softmax_scale": 0.09}
BUCKETS = {"tokens": 16384, "seqs": 512, "pages_per_seq": 8192}
PROGRAMS = 132

Plan = collections.namedtuple("Plan", "narrow wide starters rows counters")


def plan_of(spec, q_lens, kv_lens):
    """Only the planners run. With no `q_lens`, the batch is the classic op's."""
    scratch = []

    class Gpu(TorchGpu):
        def empty(self, shape, dtype):
            scratch.append(super().empty(shape, dtype))
            return scratch[-1]

    gpu = Gpu(CUDA_ARCHS["sm80"], next(spec.variants()).bucket, PROGRAMS // 2, torch.device("cpu"))
    config, rows = host.configure(spec.params, gpu), torch.empty(sum(q_lens or [len(kv_lens)]), 1)
    starts = [torch.tensor(each, dtype=torch.int32) for each in (np.cumsum([0, *q_lens]), [len(q_lens)]) if q_lens]
    batch = host._IndexArrays(torch.tensor(kv_lens, dtype=torch.int32), torch.empty(len(kv_lens), 8192), *starts)
    planners = collections.defaultdict(lambda prepare=host.prepare: prepare[(host.PLANNERS.value,)])
    with mock.patch.multiple(host, prepare=planners, attend_triton=mock.MagicMock()):
        host._launch(gpu, config, rows, host._Cache(rows, rows, ()), batch, out=rows)

    work, sums, _, counters = scratch
    (narrow_end, wide_end, _, _, first_wide, starters, *_), *records = work.tolist()
    pieces, heads = [queues.Piece(*record[: len(queues.Piece._fields)]) for record in records], config.kv_heads
    narrow = [[piece] for piece in pieces[: narrow_end // heads]]
    for run in narrow:
        while run[-1].successor:
            run.append(pieces[run[-1].successor])
    return Plan(narrow, pieces[first_wide // heads : wide_end // heads], starters, len(sums), len(counters))


@pytest.fixture
def planned(tmp_path):
    def plan(q_lens, kv_lens, **keys):
        kernel = "ragged_paged_attention_readonly" if q_lens else "paged_attention"
        buckets = {axis: bound for axis, bound in BUCKETS.items() if q_lens or axis != "tokens"}
        return interpreter.call(
            plan_of, write_spec(tmp_path, "cuda:sm80", kernel, buckets, **SHAPE | keys), q_lens, kv_lens
        )

    return plan


@pytest.mark.parametrize("seed", range(16))
def test_pieces_cover_every_key_once_and_fit_the_scratch(planned, seed):
    rng = np.random.default_rng(seed)
    window, heads = rng.choice([None, None, 3000]), int(rng.choice([1, 8]))
    q_lens = [1] * rng.choice([0, 3, 300]) + np.exp2(rng.uniform(2, 9, rng.choice([1, 2, 6]))).astype(int).tolist()
    kv_lens = [q_len + int(2 ** rng.uniform(8, 11 if q_len == 1 else 16)) for q_len in q_lens]
    plan = planned(q_lens, kv_lens, q_heads=4 * heads, kv_heads=heads, **({"sliding_window": window} if window else {}))

    tiles = collections.defaultdict(list)
    for piece in itertools.chain(plan.wide, *plan.narrow):
        if piece.token_count:
            tiles[piece.first_token, piece.token_count].append(piece)
    assert sorted(first + at for first, count in tiles for at in range(count)) == list(range(sum(q_lens)))
    rows, counters = [], []
    for (_, count), pieces in tiles.items():
        first, *_ = pieces = sorted(pieces, key=lambda piece: piece.kv_begin)
        assert [(piece.split, piece.splits) for piece in pieces] == [(at, len(pieces)) for at in range(len(pieces))]
        assert first.kv_begin <= (max(first.first_position - window + 1, 0) if window else 0)
        ends = [*(piece.kv_begin for piece in pieces[1:]), first.first_position + count]
        assert [piece.kv_end for piece in pieces] == ends
        if len(pieces) > 1:
            rows += range(first.first_row, first.first_row + count * len(pieces))
            counters.append(first.counter)
    for used, room in (rows, plan.rows), (counters, plan.counters):
        assert len(set(used) & set(range(room))) == len(used)


@pytest.mark.parametrize(("queries", "keys"), [(16, 32768), (32, 32768), (128, 16384), (256, 8192), (192, 32768)])
def test_a_chunk_over_a_long_context_fills_whole_waves(planned, queries, keys):
    items = len(planned([queries], [keys]).wide) * SHAPE["kv_heads"]
    assert -items % PROGRAMS < 0.1 * items


def test_decodes_do_not_push_a_chunk_into_another_wave(planned):
    plan = planned([1] * 24 + [512], [1500] * 24 + [16384])
    items = len(plan.wide) * SHAPE["kv_heads"]
    assert -items % (PROGRAMS - plan.starters) < 0.1 * items


def test_a_split_is_chosen_for_a_sequence_past_the_first_block(planned):
    assert len(planned([0] * 300 + [16], [0] * 300 + [32768]).wide) == PROGRAMS // SHAPE["kv_heads"]


def test_the_classic_ops_padding_takes_no_programs(planned):
    assert planned([], [1024] + [0] * 7).narrow == planned([], [1024]).narrow


@pytest.mark.parametrize("kind", BACKENDS[1:])
def test_split_chunks_merge_to_the_reference(kind):
    keys = SHAPE | {"q_heads": 4, "kv_heads": 1, "head_dim": 64, "attention_sink": True, "return_lse": True}
    backend = Backend(kind, "ragged_paged_attention", BUCKETS, **keys)
    backend.check(ragged_batch(backend.params, [1, 21, 9], [300, 6001, 2500], np.random.default_rng(0)))


@triton.jit
def arrive(counters, offers, splits):
    own, piece = offers + tl.program_id(0), mock.Mock(counter=0, splits=splits)
    tl.store(own, share_merge(Partials(None, None, counters), piece, 0, 0, tl.load(own), mock.Mock(kv_heads=1)))


def slices_merged(offers, before):
    """The pieces `before` are done, and still wait. The others run in turn, so one that waits does so in vain."""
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
def test_the_last_piece_merges_all_that_no_other_still_promises(offers, before, expected):
    assert interpreter.call(slices_merged, offers, before) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    "keys", [{}, {"head_dim": 256, "return_lse": True}, {"head_dim": 64}, {"kv_dtype": "float8_e4m3fn"}], ids=str
)
def test_shared_merges_give_the_same_bits_on_a_crowded_gpu(keys):
    """Two streams leave some pieces without a multiprocessor, so that others give up waiting for them."""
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
