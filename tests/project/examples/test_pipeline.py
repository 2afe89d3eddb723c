"""The scripts of examples/pipeline, in a copy of it, with a stand-in for vLLM over the fake GPU."""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from support.pages import ROOT

PIPELINE = ROOT / "examples/pipeline"
NO_COMPILERS = {"CC": "/bin/false", "TRITON_PTXAS_PATH": "/bin/false", "TRITON_CACHE_DIR": "/proc/nowhere"}
PROGRAMS = {"python3": "", "nojit": "-m nojit_aot", "vllm": "-m support.fake_vllm"}


@pytest.fixture
def script(tmp_path):
    repository = shutil.copytree(PIPELINE, tmp_path / "repository")
    (tmp_path / "bin").mkdir()
    for name, arguments in PROGRAMS.items():
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "MAX_NUM_SEQS": "3"}
    environment |= {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    environment |= {"NOJIT_CACHE": str(tmp_path / "cache"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}

    def run(name, succeeds=True, **variables):
        with socket.create_server(("127.0.0.1", 0)) as free:
            variables["PORT"] = str(free.getsockname()[1])
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}
        done = subprocess.run(f"scripts/{name}", cwd=repository, env=environment | variables, check=False, **options)
        assert (done.returncode == 0) == succeeds, done.stdout
        return done.stdout

    return run


def test_from_record_to_serve(script, tmp_path):
    pytest.importorskip("torch")  # for the stand-in server's tensors
    repository = tmp_path / "repository"
    assert "shapes/server.toml has 1 kernels" in script("record.sh")
    assert "have the JIT's machine code" in script("build.sh")
    (wheel,) = repository.glob("dist/*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    shutil.rmtree(repository / "artifacts")
    image = NO_COMPILERS | {"BUNDLE_DIGEST": (repository / "dist/digest").read_text().strip()}
    assert re.search(r"launched: [1-9]\d+ from the bundle, 0 by the JIT", script("check.sh", **image))

    assert "BLOCK is 128, which was not built" in script("check.sh", succeeds=False, BLOCK="128", **image)
    refusal = script("check.sh", succeeds=False, BUNDLE_DIGEST="sha256:" + "0" * 64)
    assert "expected the digest" in refusal
    assert "The server stopped" in refusal


def test_the_workflows_and_the_image_name_scripts_that_can_be_run():
    files = [PIPELINE / "Dockerfile", *PIPELINE.glob(".github/workflows/*.yml")]
    named = {name for file in files for name in re.findall(r"scripts/[\w-]+\.sh", file.read_text())}
    assert len(named) == 5
    assert all(os.access(PIPELINE / name, os.X_OK) for name in named)
