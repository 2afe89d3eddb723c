"""`make artifacts` with and without libtpu, and `make test-gpu`, against stand-ins for pip, nojit and the driver."""

import os
import shutil
import subprocess
import sys

import pytest

from support.pages import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

PYTHON = f"""case "$*" in
*"[tpu]"*) echo "pip was asked for libtpu"; exit $PIP_TPU;;
*tools.targets*) PYTHONPATH="{os.pathsep.join([str(ROOT), *sys.path])}" exec "{sys.executable}" "$@";;
esac"""
TOOLS = {"python": PYTHON, "nojit": 'echo "nojit $*"; exit ${NOJIT_STATUS:-0}'}
TOOLS |= {"nvidia-smi": "exit ${SMI_STATUS:-0}", "pytest": f'exec "{sys.executable}" -m pytest "$@"'}


@pytest.fixture
def make(tmp_path):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "shapes").mkdir()
    shutil.copy(ROOT / "shapes/llama3-8b.toml", tmp_path / "shapes")
    for name, script in TOOLS.items():
        (tool := tmp_path / ".venv/bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        tool.chmod(0o755)

    def run(*arguments, **environment):
        environment["PATH"] = f"{tmp_path / '.venv/bin'}:{os.environ['PATH']}"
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


@pytest.mark.parametrize(("goal", "asks"), [("artifacts", False), ("artifacts-all", True)])
def test_libtpu_is_asked_for_only_if_a_target_is_a_tpu(make, tmp_path, goal, asks):
    """The manifest still has its table of overrides for TPUs."""
    manifest = tmp_path / "shapes/llama3-8b.toml"
    manifest.write_text(manifest.read_text().replace('"tpu:v6e", ', ""))
    done = make(goal, PIP_TPU="1", CI="true")
    assert ("asked for libtpu" in done.stdout) == (done.returncode != 0) == asks
    assert "--lower-only" not in done.stdout


def test_a_bad_manifest_is_reported_before_libtpu_is_asked_for(make):
    done = make("artifacts", "MANIFESTS=shapes/absent.toml", PIP_TPU="0")
    assert (done.returncode != 0, "libtpu" in done.stdout) == (True, False)
    assert done.stderr.startswith("Error: shapes/absent.toml")


def test_a_failed_build_fails_make(make):
    assert make("artifacts", PIP_TPU="0", NOJIT_STATUS="1").returncode != 0


def test_the_gpu_goal_fails_with_no_gpu_before_it_installs_cuda(make):
    done = make("test-gpu", SMI_STATUS="9")
    assert done.returncode != 0
    assert "needs an NVIDIA GPU" in done.stderr
    assert "cuda13" not in done.stdout


DRIVER = """
import os
from nojit import DeviceError
from nojit.cuda import driver

def library():
    if not os.environ["HAS_GPU"]:
        raise DeviceError("no driver here")

driver.library = library
"""


@pytest.mark.parametrize(
    ("has_gpu", "body", "passes", "message"),
    [
        (True, "pass", True, "1 passed"),
        (False, "pass", False, "--require-gpu: no driver here"),
        (True, "pytest.skip()", False, "no test that is marked gpu passed"),
        (True, "assert False", False, "1 failed"),
    ],
)
def test_the_gpu_goal_passes_only_if_a_gpu_test_ran_and_passed(make, tmp_path, has_gpu, body, passes, message):
    (tmp_path / "tests").mkdir()
    shutil.copy(ROOT / "tests/conftest.py", tmp_path / "tests")
    (tmp_path / "conftest.py").write_text(DRIVER)
    (tmp_path / "tests/test_it.py").write_text(
        f"import pytest\n@pytest.mark.gpu\ndef test_gpu(): {body}\ndef test_other(): assert False"
    )
    done = make("test-gpu", HAS_GPU="1" * has_gpu, PYTHONPATH=str(ROOT / "loader"), PYTEST_XDIST_AUTO_NUM_WORKERS="1")
    assert (done.returncode == 0) == passes
    assert message in done.stdout + done.stderr
