"""`examples/serve.py` on the real model's shape, in a process that can import no compiler."""

import json
import subprocess
import sys

import pytest

from nojit_aot.authoring.targets import parse_target
from nojit_aot.manifest import read_manifest
from support.bundles import build_bundle, gpu_target
from support.pages import ROOT

RUN = """
import runpy, sys
sys.modules.update({"triton": None, "nojit_aot": None, "nojit_kernels": None, "jax.experimental.pallas": None})
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_serves_a_log_and_refuses_one_that_no_bucket_holds(tmp_path, platform):
    (tmp_path / "llama3-8b.toml").write_text(
        (ROOT / "shapes/llama3-8b.toml").read_text().replace("[16, 64, 256, 2048", "[512").replace("[8, 256]", "[16]")
    )
    target = parse_target("cpu" if platform == "cpu" else gpu_target())
    bundle = build_bundle(tmp_path, *read_manifest(tmp_path / "llama3-8b.toml", [target]))

    def serve(*options):
        command = [sys.executable, "-c", RUN, ROOT / "examples/serve.py", bundle, *options]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    served = serve()
    assert served.returncode == 0, served.stderr
    assert served.stdout.count(" ms in the bucket ") == 12
    assert 0 < float(served.stdout.split()[-1]) < 1e-2

    (tmp_path / "large.jsonl").write_text(json.dumps({"q_lens": [1] * 17, "kv_lens": [5] * 17}))
    refused = serve("--traffic", tmp_path / "large.jsonl")
    assert refused.returncode == 1
    assert "seqs = 17 is past the largest bucket, 16" in refused.stderr
