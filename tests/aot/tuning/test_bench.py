"""The side that needs a GPU: over the fake driver, on batches in main memory, and once on the real thing."""

import contextlib
import types

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from nojit import binding
from nojit.format.index import Variant
from nojit.rules import check_values
from nojit.tensors import to_torch
from nojit_aot.backends.cuda import jit
from nojit_aot.build.builder import Builder
from nojit_aot.cli import main
from nojit_aot.manifest import read_manifest
from nojit_aot.tuning import batches, bench, timing
from nojit_aot.tuning.bench import batches_of
from nojit_aot.tuning.search import program_of
from nojit_kernels.attention.step_logs import Step
from nojit_kernels.attention.testing import workloads
from support.bundles import gpu_target, write_spec
from support.fake_gpu import FakeDriver, on_gpu

pytestmark = pytest.mark.xdist_group("tuning")

KEYS = {"dtype": "bfloat16", "q_heads": 2, "kv_heads": 1, "head_dim": 16, "page_size": 16, "softmax_scale": 0.1}
BUCKET = {"rows": 64}


def fake_bench(project, monkeypatch):
    """Return a bench over the fake driver, the op's spec, and its programs with four warps and with eight."""
    gpu = FakeDriver().install(monkeypatch)
    (spec,) = read_manifest(project.manifest)
    with contextlib.closing(Builder(1, project.cache)) as builder:
        trials = [builder.bucket(spec, Variant(BUCKET, tuning=knobs)) for knobs in (None, {"warps": 8})]
        buckets = trials + [part for trial in trials for part in builder.parts(trial)]
        builder.runner.run(bucket.trace for bucket in buckets)
        builder.runner.run(builder.compiles(buckets))
        programs = [program_of(trial, builder) for trial in trials]

    def capture(calls, repeats, pool):
        """A launch takes a microsecond for each thread."""
        gpu.launches.clear()
        for call in calls:
            call()
        return repeats * sum(launch.threads for launch in gpu.launches)

    right = to_torch(spec.op.example(spec.params, {"rows": 17}, np.random.default_rng(0))["x"] * 2, "cpu")
    stale_memory = {"empty": lambda *args, **kwargs: on_gpu(right.clone()), "cuda": torch.cuda}
    monkeypatch.setattr(bench, "torch", types.SimpleNamespace(float32=None, uint8=torch.uint8, **stale_memory))
    monkeypatch.setattr(bench, "to_torch", lambda value, device: on_gpu(to_torch(value, "cpu")))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(timing, "_pool_keeper", lambda device: types.SimpleNamespace(pool=lambda: None))
    monkeypatch.setattr(timing, "capture", capture)
    monkeypatch.setattr(timing, "replay_us", float)
    return bench.Bench(), spec, programs


def test_the_bench_runs_programs_through_the_loader(project, monkeypatch):
    tested, spec, programs = fake_bench(project, monkeypatch)
    assert tested.prepare(spec, BUCKET) == (("{'rows': 17}", "{'rows': 64}"), ("{'rows': 40}", "{'rows': 64}"))
    # The fake driver runs nothing, so this program writes nothing.
    assert tested.check(spec, BUCKET, programs[0]) == "on {'rows': 17}, out against the reference: differs"
    assert tested.time(spec, BUCKET, programs, rounds=3) == [[[128] * 3] * 2, [[256] * 3] * 2]


def test_a_steps_layer_is_checked_and_timed_too(project, monkeypatch):
    project.declare(kernel="STAGED")
    tested, spec, programs = fake_bench(project, monkeypatch)
    tested.prepare(spec, BUCKET)
    verdicts = iter([[], ["wrong"]])
    monkeypatch.setattr(bench.parity, "inaccuracies", lambda *_: next(verdicts))
    assert tested.check(spec, BUCKET, programs[0]) == "on {'rows': 17} as a step, wrong"
    assert tested.time(spec, BUCKET, programs, rounds=1) == [[[128], [256]] * 2, [[256], [512]] * 2]


def test_the_jit_gets_the_buckets_tuning(project, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(multi_processor_count=1))
    (spec,) = read_manifest(project.manifest)
    spec.tunings[16,] = {"warps": 2}
    assert [jit.current_gpu(spec, {"rows": rows}).tuning for rows in (16, 64)] == [{"warps": 2}, {}]


def attention(folder, buckets, kernel="ragged_paged_attention", **keys):
    return write_spec(folder, "cuda:sm90", kernel, buckets, **KEYS | keys)


def assert_valid(spec, bucket, tensors):
    values = binding.bind(spec.signature, tensors)
    check_values(spec.signature, values, lambda name: tensors[name].numpy())
    assert all(values[axis] <= bound for axis, bound in bucket.items())
    return values


@pytest.mark.parametrize(
    ("buckets", "keys"),
    [
        ({"tokens": [1, 5, 12, 300], "seqs": [1, 3, 40], "pages_per_seq": [1, 200]}, {"attention_sink": True}),
        ({"tokens": [16, 9000], "seqs": [8], "pages_per_seq": [512]}, {"kv_dtype": "float8_e5m2", "sliding_window": 9}),
        ({"tokens": [5, 300], "seqs": [40], "pages_per_seq": [200]}, {"kernel": "ragged_paged_attention_readonly"}),
        ({"seqs": [1, 3, 40], "pages_per_seq": [200]}, {"kernel": "paged_attention", "alibi": True}),
    ],
)
def test_attentions_batches_are_valid_and_fit_their_bucket(tmp_path, monkeypatch, buckets, keys):
    monkeypatch.setattr(workloads, "CACHE_BYTES", 1 << 20)
    monkeypatch.setattr(batches, "MOST_INPUT_SETS", 2)
    spec, seen = attention(tmp_path, buckets, **keys), set()
    for variant in spec.variants():
        checked, timed = batches_of(spec, variant.bucket, [])
        for name in checked.keys() - seen:
            assert_valid(spec, variant.bucket, {key: to_torch(each, "cpu") for key, each in checked[name]().items()})
        seen |= checked.keys()
        for make in timed.values():
            assert_valid(spec, variant.bucket, make("cpu")[-1])


def test_attention_is_timed_on_decodes_prefills_and_mixes_or_on_a_log(tmp_path):
    spec = attention(tmp_path, {"tokens": [16, 64], "seqs": [2, 256], "pages_per_seq": [1024]})

    def timed(tokens, seqs, steps):
        return list(batches_of(spec, {"tokens": tokens, "seqs": seqs, "pages_per_seq": 1024}, steps).timed)

    own = ["64 x 1 of 1536", "17 x 1 of 4096", "1 x 64 of 1024", "48 x 1 of 1536 + 1 x 16 of 2064"]
    assert timed(64, 256, []) == own
    log = [Step([1, 0, 1], [7, 0, 9]), Step([3], [5]), Step([1], [99999]), Step([], []), Step([2], [0])]
    assert timed(16, 256, log * 3) == ["1 x 1 of 7 + 1 x 1 of 9", "1 x 3 of 5"]
    assert timed(16, 2, log * 3) == ["1 x 3 of 5", *timed(16, 2, [])]
    assert timed(64, 256, log) == own


def test_a_log_of_short_prompts_does_not_displace_the_long_chunk(tmp_path):
    spec = attention(tmp_path, {"tokens": [256, 2048], "seqs": [8], "pages_per_seq": [512]})
    timed = batches_of(spec, {"tokens": 2048, "seqs": 8, "pages_per_seq": 512}, [Step([300], [300])] * 9).timed
    assert list(timed) == ["1 x 300 of 300", "1 x 1024 of 8192"]


def test_classic_attention_is_timed_on_decodes_alone(tmp_path):
    spec = attention(tmp_path, {"seqs": [2, 8], "pages_per_seq": [1024]}, "paged_attention")
    log = [Step([1, 1, 1], [7, 7, 7]), Step([1, 1, 3], [5, 5, 5])]
    timed = batches_of(spec, {"seqs": 8, "pages_per_seq": 1024}, log).timed
    assert list(timed) == ["3 x 1 of 7", "8 x 1 of 1536", "3 x 1 of 4096"]


@pytest.mark.gpu
def test_tune_build_and_verify_on_the_gpu(project, monkeypatch, caplog):
    monkeypatch.setenv("KNOBBED_KNOBS", '{"block": [8, 64], "factor": [2, 3]}')
    monkeypatch.setenv("NOJIT_CACHE", str(project.cache))
    project.declare(rows=[65536])

    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.output

    output = run("tune", project.manifest, "--jobs", 3)
    assert "1 of 1 buckets are tuned" in output
    assert "skipped factor=3: on {'rows': 1}, out against the reference: differs" in output
    run("build", project.manifest, "--target", gpu_target(), "--out", project.root / "out")
    assert "stale" not in caplog.text
    run("verify", project.root / "out", "--target", gpu_target())
