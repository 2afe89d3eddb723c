"""What builds make of a file of tunings, with no GPU."""

import json

import pytest

from nojit.format.index import Index, Variant
from nojit_aot.backends.cuda.trace import trace
from nojit_aot.bundles.diff import changes
from nojit_aot.manifest import read_manifest
from nojit_aot.spec import OpSpec

pytestmark = pytest.mark.xdist_group("tuning")


def warps(op):
    return [op.plans[variant.plan].launches[0].kernel.threads // 32 for variant in op.variants]


def test_a_build_uses_the_tunings_and_records_them(tuned, caplog):
    op = tuned.build("after")
    assert warps(op) == [2, 8, 8]
    assert not caplog.records
    # As `nojit verify` finds the JIT's tuning.
    assert OpSpec.from_entry("m/double", "cuda:sm90", op).tuning({"rows": 16}) == {"block": 16, "warps": 2}

    tuned.file.unlink()
    assert warps(tuned.build("before")) == [4, 4, 4]
    found = list(changes(Index(tuned.root / "before"), Index(tuned.root / "after")))
    assert "  tuning at rows=16: block unset -> 16, warps unset -> 2" in found
    assert "  cubins changed in 3 of 3 buckets, because of the changes above" in found


@pytest.mark.parametrize(
    ("manifest", "variables", "report"),
    [
        ({"more": 'note = "other"'}, {}, "keys have changed"),
        ({"name": "renamed"}, {}, "the manifest has no op 'double'"),
        ({"kernel": "UNTUNABLE"}, {}, "stale tunings"),
        ({}, {"KNOBBED_KNOBS": '{"warps": [4, 2, 8], "block": [8]}'}, "knobs have changed"),
        ({}, {"KNOBBED_KNOBS": "not JSON"}, "JSONDecodeError"),
        ({}, {"KNOBBED_FACTOR": "2.5"}, "the kernel's source"),
    ],
)
def test_stale_tunings_are_reported_and_left_out(tuned, caplog, monkeypatch, manifest, variables, report):
    tuned.declare(**manifest)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    op = tuned.build()
    assert warps(op) == [4, 4, 4]
    assert not any(variant.tuning for variant in op.variants)
    assert report in caplog.text


def test_a_constant_that_a_kernel_ignores_costs_no_compile(project):
    (spec,) = read_manifest(project.manifest)
    default, idle, other = (
        trace(spec.tuned_as([Variant({"rows": 16}, tuning=knobs)]), {"rows": 16}).launches[0].kernel
        for knobs in ({}, {"idle": 1}, {"factor": 3.0})
    )
    assert default.key == idle.key != other.key
    assert default.compile().asm["cubin"] == idle.compile().asm["cubin"]


def test_buckets_that_remain_keep_their_tunings(tuned, caplog):
    tuned.declare(rows=[16, 32, 64])
    assert warps(tuned.build()) == [2, 4, 8]
    assert "not tuned yet. The default is built for 1 of 3 buckets, such as rows=32" in caplog.text
    assert "buckets that are gone, such as 'rows=128'" in caplog.text


@pytest.mark.parametrize("knobs", [{"warps": 8}, {"block": 3}, {"factor": 3}], ids=["unchecked", "broken", "wrong"])
def test_an_edited_tuning_is_left_out(tuned, caplog, knobs):
    document = json.loads(tuned.file.read_text())
    document["targets"]["cuda:sm90"]["double"]["rows=16"]["knobs"] = knobs
    tuned.file.write_text(json.dumps(document))
    op = tuned.build()
    assert (op.variants[0].tuning, warps(op)) == (None, [4, 8, 8])
    assert "1 of 3 buckets, such as rows=16" in caplog.text


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b"[" * 100_000, b'{"format": 2}', b'{"format": 1, "targets": {"cuda:sm90": []}}'], ids=len
)
def test_a_file_that_cannot_be_read_is_reported_and_ignored(project, caplog, content):
    project.file.write_bytes(content)
    assert warps(project.build()) == [4, 4, 4]
    assert "m.tunings.json" in caplog.text


def test_autotune_configs_are_tuned_with_no_tuner(project, caplog):
    project.declare(rows=[16, 64], kernel="AUTOTUNED")
    assert warps(project.build()) == [4, 4]
    buckets = project.tune()
    assert [bucket.tuning.knobs for bucket in buckets] == [{"double.config": 2}, {"double.config": 3}]
    assert warps(project.build()) == [2, 8]

    project.file.unlink()
    assert [bucket.tuning.knobs for bucket in project.tune({})] == [{"double.config": 1}] * 2
    assert warps(project.build()) == [4, 4]
    assert not caplog.records
