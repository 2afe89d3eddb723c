"""Files that the release wrote still open whole. They must never be written again by later code."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import triton

import nojit
from nojit.format.index import Index
from nojit_aot.buckets.logs import read_logs
from nojit_aot.build import build
from nojit_aot.bundles.diff import changes
from nojit_aot.manifest import read_manifest
from support.fake_gpu import FakeDriver, on_gpu

RELEASE = Path(__file__).with_name("0.1.0")


def test_its_bundle_loads_and_launches_its_tuned_cubin(monkeypatch):
    gpu = FakeDriver().install(monkeypatch)
    nojit.load(RELEASE / "bundle")["gpu/double"](on_gpu(torch.zeros(40, 32)))
    assert [(launch.name, launch.grid, launch.threads) for launch in gpu.launches] == [("double", (5, 1, 1), 256)]
    assert list(Index(RELEASE / "bundle")["tpu:v6e"].ops) == ["tpu/halve"]


def test_its_stats_give_their_sizes():
    assert read_logs([RELEASE / "stats.json"], None, {}).counts == {"rows": {3: 2, 40: 1}}


@pytest.mark.skipif(triton.__version__ != "3.6.0", reason="a tuning holds for one version of Triton")
def test_its_manifest_and_tunings_build_the_same_cubins_over_its_bundle(tmp_path, caplog):
    out = shutil.copytree(RELEASE / "bundle", tmp_path / "bundle")
    build(read_manifest(RELEASE / "gpu.toml"), out)
    assert list(changes(Index(RELEASE / "bundle"), Index(out))) == ["target tpu:v6e removed"]
    assert json.loads((out / "index.json").read_text())["format"] == 2
    assert not caplog.records
