"""The search, with real compiles and a scripted bench."""

import functools
import json

import numpy as np
import pytest
from click.testing import CliRunner

from nojit_aot.cli import main
from nojit_aot.errors import TuningError
from nojit_aot.spec.tunings import read_tunings
from nojit_aot.tuning import comparison, search
from nojit_aot.tuning.speedup import estimate_speedup
from support.fake_gpu import FakeDriver

pytestmark = pytest.mark.xdist_group("tuning")

BEST = [{"block": 16, "warps": 2}, {"block": 16, "warps": 8}, {"block": 16, "warps": 8}]


def kept(project):
    return [entry.knobs for entry in read_tunings(project.file)["cuda:sm90"]["double"].values()]


def test_each_bucket_gets_its_winners_combined(tuned_once):
    assert kept(tuned_once) == BEST
    assert [(each.tuning.default_us, each.tuning.tuned_us) for each in tuned_once.buckets] == [
        (100, 60),
        *[(100, 75)] * 2,
    ]
    assert sum('"rows=' in line and '"stamp"' in line for line in tuned_once.file.read_text().splitlines()) == 3


def test_each_manifest_of_a_folder_gets_its_own_file(project):
    other = project.manifest.read_text().replace("double", "twice").replace("16, 64, ", "")
    (project.root / "other.toml").write_text(other)
    project.tune()
    assert kept(project) == BEST
    assert read_tunings(project.file)["cuda:sm90"].keys() == {"double"}
    (ops,) = read_tunings(project.root / "other.tunings.json").values()
    assert {op: list(entries) for op, entries in ops.items()} == {"twice": ["rows=128"]}


def test_a_candidate_that_does_not_compile_is_skipped_with_its_reason(tuned_once):
    assert all(bucket.skipped.keys() == {"block=3"} for bucket in tuned_once.buckets)
    assert "power of 2" in tuned_once.buckets[0].skipped["block=3"]


def test_a_candidate_whose_layer_does_not_compile_is_skipped_so_that_the_build_works(project):
    project.declare(rows=[128], kernel="STAGED")
    (bucket,) = project.tune()
    assert "power of 2" in bucket.skipped["block=16"]
    assert project.build().variants[0].tuning == {"warps": 8}


def test_buckets_share_their_checks_and_times(tuned_once):
    """The two larger buckets have the same batches, and the idle knob gives the default's program."""
    programs = [line.split(maxsplit=2)[2] for line in tuned_once.asked("check")]
    assert len(programs) == len(set(programs)) == 6
    assert len(tuned_once.asked(f"time {search.SCREENING_ROUNDS}")) == 2 * 4
    assert len(tuned_once.asked(f"time {search.CONFIRMATION_ROUNDS}")) == 2 * 3


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ({"us warps=8": 99.5}, {}),
        ({f"time {search.SCREENING_ROUNDS} warps=8": 50}, {}),
        ({"us warps=8 block=16": 120, "us warps=8": 80, "us block=16": 90}, {"warps": 8}),
    ],
    ids=["within the noise", "a lucky screening", "winners that clash"],
)
def test_only_a_confirmed_win_is_kept(project, script, expected):
    project.declare(rows=[128])
    project.tune(script)
    assert kept(project) == [expected]


@pytest.mark.parametrize(
    ("stage", "action", "reason"),
    [
        ("check", "wrong", "out differs"),
        ("check", "crash", "crashed"),
        ("check", "hang", "did not end"),
        ("time", "fault", "illegal memory access"),
    ],
)
def test_a_fast_candidate_that_misbehaves_is_skipped(project, monkeypatch, stage, action, reason):
    if action == "hang":
        monkeypatch.setattr(comparison, "TIMEOUT_S", 1.5)
    project.declare(rows=[64, 128])
    buckets = project.tune({f"{stage} warps=8": action, "us warps=8": 10, "us block=16": 90})
    assert kept(project) == [{"block": 16}] * 2
    assert all(reason in bucket.skipped["warps=8"] for bucket in buckets)
    assert stage == "time" or not any("warps=8" in line for line in project.asked("time"))


def test_a_run_that_is_out_of_time_is_resumed(project, monkeypatch):
    assert not any(bucket.tuning for bucket in project.tune(budget=0))
    assert not project.file.exists()

    def spend_the_budget(label, done, known):
        if "rows=16: screening" in label:
            patch.setattr(comparison.time, "monotonic", lambda: float("inf"))

    with monkeypatch.context() as patch:
        first = project.tune(budget=1000, progress=spend_the_budget)[0]
    assert first.tuning.finalists == ({"warps": 2}, BEST[0])
    assert project.build().variants[0].tuning is None

    project.tune()
    assert kept(project) == BEST
    assert not project.asked(f"time {search.SCREENING_ROUNDS} rows=16")
    project.tune()
    assert not project.asked("")


def test_only_what_is_stale_is_tuned_again_and_other_targets_are_kept(tuned):
    document = json.loads(tuned.file.read_text())
    ours = document["targets"]["cuda:sm90"]
    other = document["targets"]["cuda:sm80"] = json.loads(json.dumps(ours))
    ours["double"]["rows=64"]["stamp"]["program"] = "0"
    tuned.file.write_text(json.dumps(document))
    tuned.declare(rows=[16, 64])
    tuned.tune({})
    assert kept(tuned) == [BEST[0], {}]
    assert json.loads(tuned.file.read_text())["targets"]["cuda:sm80"] == other


def test_a_file_that_cannot_be_read_is_not_overwritten(project):
    project.file.write_text("<<<<<<< ours")
    with pytest.raises(TuningError, match="restore it or remove it"):
        project.tune()
    assert project.file.read_text() == "<<<<<<< ours"


def test_noise_and_a_loss_on_one_batch_are_not_wins():
    rng = np.random.default_rng(0)

    def samples(*times, spread):
        return [list(time * rng.lognormal(0, spread, search.CONFIRMATION_ROUNDS)) for time in times]

    def wins(*times, spread):
        return sum(
            estimate_speedup(samples(10, 900, spread=spread), samples(*times, spread=spread)).wins for _ in range(200)
        )

    assert wins(10, 900, spread=0.05) <= 6
    assert wins(9.7, 873, spread=0.005) == 200
    assert wins(5, 1000, spread=0.005) == 0


@pytest.fixture
def command(project, monkeypatch):
    FakeDriver().install(monkeypatch)
    monkeypatch.setattr(search, "tune", functools.partial(search.tune, bench="support.scripted_bench:Bench"))

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, ["tune", *map(str, (project.manifest, "--cache", project.cache, *arguments))])
        assert result.exit_code == status, result.output
        return " ".join(result.output.split())

    return run


def test_the_command_reports_each_bucket(project, command):
    project.script({"us warps=8": 80})
    assert "0 of 3 buckets are tuned for cuda:sm90" in (output := command("--budget", 0))
    assert "run it again" in output
    (log := project.root / "steps.jsonl").write_text('{"q_lens": [1], "kv_lens": [9]}')
    output = command("--traffic", log)
    for part in ("[3/3]", "rows=64 100.0 80.0 1.25x warps=8", "skipped block=3", "timed on its examples"):
        assert part in output


def test_the_command_refuses_what_it_cannot_tune(project, command, monkeypatch):
    project.script({"check warps=4 block=8": "wrong"})
    assert "rows=16 FAILED: the default fails: out differs" in command(status=1)
    assert not project.file.exists()
    (log := project.root / "steps.jsonl").write_text("\n")
    assert "expected steps, found none" in command("--traffic", log, status=1)
    project.declare(kernel="UNTUNABLE")
    assert "none of its ops has knobs" in command(status=1)
    FakeDriver(capabilities=[(7, 5)]).install(monkeypatch)
    assert "found compute capability 7.5" in command(status=1)
