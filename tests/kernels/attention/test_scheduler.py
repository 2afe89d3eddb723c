"""The device's schedule for a GPU of full size, under Triton's interpreter, against its twin in NumPy."""

import collections
import itertools
from unittest import mock

import numpy as np
import pytest
import torch

from nojit_aot import decode
from nojit_aot.authoring.targets import CUDA_ARCHS
from nojit_aot.backends.cuda.jit import TorchGpu
from nojit_kernels.attention.params import PagedParams, ReadonlyParams
from nojit_kernels.attention.testing import scheduler as twin
from nojit_kernels.attention.testing.prefixes import number_pages
from nojit_kernels.attention.triton import capacity, host, tiling, work
from support import interpreter

SHAPE = {"dtype": "bfloat16", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16, "softmax_scale": 0.09}
BUCKET = {"tokens": 16384, "seqs": 512, "pages_per_seq": 8192}
PROGRAMS, SHARED = 132, work.SHARED.value

Scheduled = collections.namedtuple("Scheduled", "schedule twin rows capacity_rows")


def on_device(params, q_lens, kv_lens, tables, step):
    """Run only the scheduler. With no `q_lens`, the batch is the classic op's."""
    scratch = []

    class Gpu(TorchGpu):
        def empty(self, shape, dtype):
            scratch.append(torch.full(shape, -1, dtype=torch.int32) if dtype == "int32" else torch.empty(0))
            return scratch[-1]

    bucket = {axis: bound for axis, bound in BUCKET.items() if q_lens or axis != "tokens"}
    gpu = Gpu(CUDA_ARCHS["sm80"], bucket, PROGRAMS // 2, torch.device("cpu"))
    config, tokens = host.configure(params, gpu, step), sum(q_lens or [len(kv_lens)])
    indices = {"kv_lens": kv_lens, "block_tables": tables}
    indices |= {"query_start_loc": np.cumsum([0, *q_lens]), "num_seqs": [len(q_lens)]} if q_lens else {}
    batch = host._batch(
        gpu, params, {name: torch.tensor(it, dtype=torch.int32) for name, it in indices.items()}, tokens
    )
    spans = twin.whole_spans(config, q_lens or [min(kv_len, 1) for kv_len in kv_lens], kv_lens)
    if step:
        shapes = capacity.step_shapes(params, tokens, *tables.shape).values()
        state = host._Step(*(gpu.empty(shape, "int32") for shape in shapes))
        with mock.patch.object(host.scheduler, "describe_tokens"):
            host._schedule(gpu, params, config, batch, state)
        limits, words, order = host._step_capacity(gpu, params, config, state), state.work, state.tokens[:, 2].tolist()
        spans = twin.share_prefixes(config, spans, tables, limits.sharing_tokens, limits.shared_rows)
        rows, limits = limits.partial_rows, limits.scheduler
    else:
        empty = torch.empty(tokens, 1)
        layer = host._Layer(empty, None, None, host.CacheArguments(empty, empty, ()), None, None, empty, None, 1, 1, 0)
        two_programs = collections.defaultdict(lambda prepare=host.prepare: prepare[(2,)])
        with mock.patch.multiple(host, prepare=two_programs, attend_triton=mock.MagicMock()):
            host._prepare_and_attend(gpu, params, config, batch, layer)
        limits = capacity.batch_capacity(params, config.tile_sizes, host._programs(gpu, config), tokens, len(kv_lens))
        rows, words, order = limits.partial_rows, scratch[0], None
    found, used = read_schedule(words.flatten().tolist(), order, params.kv_heads)
    return Scheduled(found, twin.schedule(config, limits, spans), used, rows)


def read_schedule(words, sorted_tokens, heads):
    """Return the schedule in the twin's terms, and the partial rows that it writes."""
    decode_end, prefill_end, _, _, first_prefill, decode_programs, *_ = words[: capacity.RECORD_WORDS]
    rows = []

    def chain(record):
        split = work.Split(*words[(record + 1) * capacity.RECORD_WORDS :][: len(work.Split._fields)])
        tokens = range(split.first_token, split.first_token + split.token_count)
        tokens = tuple(sorted_tokens[at] for at in tokens) if split.kind == SHARED else tuple(tokens)
        span = twin.Span(tokens, split.seq, split.first_position, split.kv_begin, split.kv_end, split.kind)
        if split.num_splits > 1 or split.kind != work.WHOLE.value:
            rows.extend(split.first_row + split.number * len(tokens) + at for at in range(len(tokens)))
        own = [twin.Split(span, split.number, split.num_splits)] if tokens else []
        return own + (chain(split.next_record) if split.next_record else [])

    prefills = [split for record in range(first_prefill // heads, prefill_end // heads) for split in chain(record)]
    return twin.Schedule([chain(record) for record in range(decode_end // heads)], prefills, decode_programs), rows


def scheduled(q_lens, kv_lens, prefixes=(), step=False, tables=None, **keys):
    """Return the device's schedule, having checked it against the twin's and its partial rows against the scratch."""
    params = decode(ReadonlyParams if q_lens else PagedParams, SHAPE | keys)
    if tables is None:
        tables = np.full((len(kv_lens), -(-max(kv_lens) // params.page_size)), -1)
        for row, pages in zip(tables, number_pages(kv_lens, prefixes, params.page_size), strict=True):
            row[: len(pages)] = pages
    found = interpreter.call(on_device, params, q_lens, kv_lens, tables, step)
    assert found.schedule._replace(prefills=sorted(found.schedule.prefills)) == found.twin._replace(
        prefills=sorted(found.twin.prefills)
    )
    assert len(set(found.rows) & set(range(found.capacity_rows))) == len(found.rows)
    return found.schedule


def splits_of(schedule):
    return [*schedule.prefills, *itertools.chain(*schedule.ranges)]


def keys_read(schedule):
    return sum(split.span.kv_end - split.span.kv_begin for split in splits_of(schedule))


def assert_covers(schedule, q_lens, kv_lens, window=None, causal=True):
    """Each token's splits must lie end to end over the keys that it sees."""
    ranges = collections.defaultdict(list)
    for split in splits_of(schedule):
        for token in split.span.tokens:
            ranges[token].append((split.span.kv_begin, split.span.kv_end))
    lengths = zip(q_lens, kv_lens, strict=True)
    ends = [kv_len - after * causal for q_len, kv_len in lengths for after in reversed(range(q_len))]
    assert sorted(ranges) == list(range(len(ends)))
    for token, end in enumerate(ends):
        own = sorted(ranges[token])
        assert own[0][0] <= (max(end - window, 0) if window else 0)
        assert own[-1][1] >= end
        assert all(before[1] == after[0] for before, after in itertools.pairwise(own))


@pytest.mark.parametrize("seed", range(12))
def test_a_single_call_covers_every_key_once(seed):
    rng = np.random.default_rng(seed)
    keys, heads = [{}, {}, {"sliding_window": 3000}, {"causal": False}][seed % 4], int(rng.choice([1, 8]))
    q_lens = [1] * rng.choice([0, 3, 300]) + np.exp2(rng.uniform(2, 9, rng.choice([1, 2, 6]))).astype(int).tolist()
    kv_lens = [q_len + int(2 ** rng.uniform(8, 11 if q_len == 1 else 16)) for q_len in q_lens]
    schedule = scheduled(q_lens, kv_lens, q_heads=4 * heads, kv_heads=heads, **keys)
    assert_covers(schedule, q_lens, kv_lens, keys.get("sliding_window"), keys.get("causal", True))


def random_tree(rng, seqs, longest_segment):
    """Each sequence follows an earlier one for some of its segments, and then branches off."""
    prefixes, ids = [], itertools.count()
    for _ in range(seqs):
        parent = prefixes[rng.integers(len(prefixes))] if prefixes else []
        kept = parent[: rng.integers(len(parent) + 2)]
        prefixes.append(kept + [(next(ids), int(rng.integers(1, longest_segment)))] * int(rng.integers(2)))
    return [prefixes[at] for at in rng.permutation(seqs)]


STEP_KEYS = [
    {},
    {"sliding_window": 2000},
    {"causal": False},
    {"page_size": 7},
    {"page_size": 528, "q_heads": 8, "kv_heads": 8},
    {"batch_invariant": True},
    {"batch_invariant": True, "sliding_window": 5000},
]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("keys", STEP_KEYS, ids=str)
def test_a_step_shares_a_random_tree_and_covers_every_key_once(keys, seed):
    rng = np.random.default_rng([seed, len(str(keys))])
    prefixes = random_tree(rng, 24, 2500)
    q_lens = [int(rng.choice([0, 1, 1, 1, 1, 1, 3, 8, 40 + 300 * seed])) for _ in prefixes]
    kv_lens = [
        sum(tokens for _, tokens in it) + q + int(rng.integers(60)) for it, q in zip(prefixes, q_lens, strict=True)
    ]
    schedule = scheduled(q_lens, kv_lens, prefixes, step=True, **keys)
    assert_covers(schedule, q_lens, kv_lens, keys.get("sliding_window"), keys.get("causal", True))
    assert any(split.span.kind == SHARED for split in splits_of(schedule))


def test_each_level_of_a_tree_is_read_once():
    prefixes = [[(0, 512), (1 + seq % 2, 2048), (3 + seq % 4, 1024)] for seq in range(12)]
    schedule = scheduled([1] * 12, [3584 + 10] * 12, prefixes, step=True)
    assert keys_read(schedule) == 512 + 2 * 2048 + 4 * 1024 + 12 * 10


def test_a_prefix_that_does_not_pay_is_read_by_those_below_it():
    prefixes = [[(0, 64), (1, 1024)]] * 2 + [[(0, 64)]]
    assert keys_read(scheduled([1] * 3, [1100, 1100, 100], prefixes, step=True)) == 1088 + 2 * 12 + 100


def test_a_chain_deeper_than_the_partial_rows_allow_is_shared_in_part():
    prefixes = [[(level, 256) for level in range(depth + 1)] for depth in range(40)]
    kv_lens = [256 * len(prefix) + 5 for prefix in prefixes]
    schedule = scheduled([1] * 40, kv_lens, prefixes, step=True)
    assert_covers(schedule, [1] * 40, kv_lens)
    assert 256 * 40 < keys_read(schedule) < sum(kv_lens)


def test_equal_pages_behind_a_different_one_are_not_shared():
    tables = np.tile(np.arange(128), (2, 1))
    tables[1, 40] = 999
    assert keys_read(scheduled([1, 1], [2048, 2048], step=True, tables=tables)) == 640 + 2 * (2048 - 640)


def test_entries_past_a_length_or_behind_a_window_are_not_compared():
    tables = np.tile(np.arange(256), (2, 1))
    assert keys_read(scheduled([1, 1], [4096, 1025], step=True, tables=tables)) == 4096 + 1
    tables[0, :128] = 0
    assert keys_read(scheduled([1, 1], [4096] * 2, step=True, tables=tables, sliding_window=2048)) < 2048 + 3 * 64


@pytest.mark.parametrize(("queries", "keys"), [(16, 32768), (32, 32768), (128, 16384), (256, 8192), (192, 32768)])
def test_a_chunk_over_a_long_context_fills_whole_waves(queries, keys):
    items = len(scheduled([queries], [keys]).prefills) * SHAPE["kv_heads"]
    assert -items % PROGRAMS < 0.1 * items


def test_decodes_do_not_push_a_chunk_into_another_wave():
    schedule = scheduled([1] * 24 + [512], [1500] * 24 + [16384])
    items = len(schedule.prefills) * SHAPE["kv_heads"]
    assert -items % (PROGRAMS - schedule.decode_programs) < 0.1 * items


def test_a_split_is_chosen_for_a_sequence_past_the_first_block():
    assert len(scheduled([0] * 300 + [16], [0] * 300 + [32768]).prefills) == PROGRAMS // SHAPE["kv_heads"]


def test_alibi_shares_nothing():
    prefixes = [[(0, 1024)]] * 4
    assert keys_read(scheduled([], [1030] * 4, prefixes, step=True)) == 1024 + 4 * 6
    assert keys_read(scheduled([], [1030] * 4, prefixes, step=True, alibi=True)) == 4 * 1030


def test_the_classic_ops_padding_takes_no_programs():
    assert scheduled([], [1024] + [0] * 7).ranges == scheduled([], [1024]).ranges


@pytest.mark.parametrize("arch", CUDA_ARCHS.values())
@pytest.mark.parametrize("keys", [{}, {"q_heads": 8, "kv_heads": 8}, {"q_heads": 128, "kv_heads": 1}, *STEP_KEYS[-2:]])
def test_a_steps_arrays_hold_the_schedule_of_any_gpu_and_tuning(arch, keys):
    for dtype, head_dim, tokens in itertools.product(["bfloat16", "float32"], [64, 256], [1, 40, 16384]):
        params = decode(ReadonlyParams, SHAPE | keys | {"dtype": dtype, "head_dim": head_dim})
        bucket, sizes = BUCKET | {"tokens": tokens}, (tokens, 512, 8192)
        tuning = {knob: max(values) for knob, values in tiling.knobs(params, arch, bucket).items()}
        gpu = TorchGpu(arch, bucket, arch.multiprocessors, torch.device("cpu"), tuning | {"stages": 1})
        config = host.configure(params, gpu, step=True)
        needed = capacity.step_capacity(params, config.tile_sizes, host._programs(gpu, config), *sizes)
        words = (1 + needed.scheduler.records) * capacity.RECORD_WORDS + needed.partial_rows
        assert words <= capacity.step_shapes(params, *sizes)["step_work"][0]
