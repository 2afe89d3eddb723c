"""`make artifacts` with and without libtpu, against stand-ins for pip and nojit."""

import os
import shutil
import subprocess

import pytest

from support.pages import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

TOOLS = {"python": 'case "$*" in *"[tpu]"*) exit $PIP_TPU;; esac', "nojit": 'echo "nojit $*"; exit ${NOJIT_STATUS:-0}'}


@pytest.fixture
def make(tmp_path):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for name, script in TOOLS.items():
        (tool := tmp_path / ".venv/bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        tool.chmod(0o755)

    def run(*arguments, **environment):
        environment["PATH"] = os.environ["PATH"]
        return subprocess.run(["make", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("goal", ["artifacts", "artifacts-all"])
@pytest.mark.parametrize(
    ("has_libtpu", "ci", "arguments", "outcome", "notice"),
    [
        (True, "", [], "compiles", ""),
        (True, "true", [], "compiles", ""),
        (False, "", [], "lowers", "lowered only"),
        (False, "true", [], "fails", "Set LOWER_ONLY=1"),
        (False, "true", ["LOWER_ONLY=0"], "fails", "Set LOWER_ONLY=1"),
        (False, "true", ["LOWER_ONLY=1"], "lowers", ""),
        (True, "", ["LOWER_ONLY=1"], "lowers", ""),
    ],
)
def test_a_pipeline_never_lowers_unawares(make, goal, has_libtpu, ci, arguments, outcome, notice):
    done = make(goal, *arguments, PIP_TPU=str(int(not has_libtpu)), CI=ci)
    assert (done.returncode != 0) == (outcome == "fails") == ("nojit build" not in done.stdout)
    assert ("--lower-only" in done.stdout) == (outcome == "lowers")
    assert notice in done.stderr


def test_a_failed_build_fails_make(make):
    assert make("artifacts", PIP_TPU="0", NOJIT_STATUS="1").returncode != 0
