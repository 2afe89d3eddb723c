"""Clean builds agree, and `nojit diff` explains those that do not."""

import json
import os
import shutil
import sys

import pytest

from support.bundles import rewrite_index


def artifacts(command, folder):
    records = json.loads(command("inspect", folder, "--json"))["artifacts"]
    return {(each["target"], each["bucket"]["rows"], each["kind"]): each["key"] for each in records}


def index_of(folder):
    return json.loads((folder / "index.json").read_text())


def test_a_clean_build_elsewhere_with_other_jobs_is_the_same(built_once, built, command):
    built.declare("cpu tpu:v6e cuda:sm90", rows=(64, 16))
    shutil.rmtree(built.out)
    assert built.build(cache=None, jobs=3).compiled == 4
    assert artifacts(command, built.out) == artifacts(command, built_once.out)
    for target in ("cuda:sm90", "tpu:v6e"):
        assert index_of(built.out)["targets"][target] == index_of(built_once.out)["targets"][target]
    assert command("diff", built_once.out, built.out, "--exit-code") == "No differences.\n"
    contents = b"".join(file.read_bytes() for file in built.out.rglob("*") if file.is_file())
    assert os.fsencode(built.root) not in contents
    assert os.fsencode(sys.prefix) not in contents


def test_diff_blames_the_code_when_nothing_else_changed(built_once, built, command):
    built.edit("gpu.py", "_scale[(1,)]", "_scale[(1, 1 + (x.shape[0] < 0))]")
    built.edit("host.py", "x * params", "x - params")
    built.declare("cuda:sm90 cpu", rows=(16,)).build()
    assert command("diff", built_once.out, built.out, "--exit-code", status=1).splitlines() == [
        "target tpu:v6e removed",
        "cpu: toy/scale:",
        "  buckets: rows [16, 64] -> [16]",
        "  exported module changed in 1 of 1 buckets, because of the kernel's code",
        "  executable changed in 1 of 1 buckets, because of the kernel's code",
        "cuda:sm90: toy/scale:",
        "  buckets: rows [16, 64] -> [16]",
        "  launch plan changed in 1 of 1 buckets, because of the kernel's code",
    ]


def test_diff_names_a_changed_key_and_a_changed_setting(built_once, built, command, monkeypatch):
    monkeypatch.setenv("PTXAS_OPTIONS", "-O1")
    built.declare("cuda:sm90", rows=(16,), scale="factor = 3").build()
    output = command("diff", built_once.out, built.out)
    assert "cuda:sm90: toolchain: $PTXAS_OPTIONS unset -> " in output
    assert "  key factor 2 -> 3\n" in output
    assert "  cubins changed in 1 of 1 buckets, because of the changes above\n" in output
    assert "-O1" not in (built.out / "index.json").read_text()


def _older_jaxlib(cpu):
    cpu["fingerprint"]["jaxlib"] = "0.1"


def _renamed(cpu):
    cpu["ops"]["toy/new"] = cpu["ops"].pop("toy/scale")


def _lowered_only(cpu):
    for variant in cpu["ops"]["toy/scale"]["variants"]:
        del variant["executable"]


def _other_bytes(cpu):
    cpu["ops"]["toy/scale"]["variants"][0]["executable"]["sha256"] = "0" * 64


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            _older_jaxlib,
            "-> '0.1'\ncpu: toy/scale:\n  executable changed in 2 of 2 buckets, because of the toolchain\n",
        ),
        (_renamed, "cpu: op toy/scale removed\ncpu: op toy/new added\n"),
        (_lowered_only, "cpu: toy/scale:\n  executables removed, because of --lower-only\n"),
        (_other_bytes, "No differences.\n"),
    ],
)
def test_diff_of_executables(built_once, built, command, change, expected):
    index = index_of(built.out)
    change(index["targets"]["cpu"])
    rewrite_index(built.out, index)
    assert command("diff", built_once.out, built.out).endswith(expected)
