"""The parts of the vLLM benchmarks that need no engine."""

import importlib
import json
import subprocess
import sys

import numpy as np
import pytest

from nojit_aot.manifest import read_manifests
from support.pages import ROOT


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_parity_compares_a_request_until_its_tokens_part_and_every_slot(load, tmp_path, capsys):
    ours = [(1, {"1": -1.0, "2": -3.0}), (4, {"4": -1.0, "5": -1.5}), (6, {"6": -9.0})]
    theirs = [(1, {"1": -1.25, "3": -7.0}), (5, {"4": -1.5, "5": -1.5}), (6, {"6": -1.0})]
    # Of each slot: whether it is written, its norm, and its product with a vector.
    empty, slot, other = (0, 0, 0), (1, 2, 1), (1, 2, 1.5)
    for backend, request, slots in ("CUSTOM", ours, [slot, (1, 2, 0)]), ("FLASH_ATTN", theirs, [other, empty]):
        (tmp_path / f"llama.{backend}.json").write_text(json.dumps({"requests": [request]}))
        np.save(tmp_path / f"llama.{backend}.npy", [[empty, empty], slots])
    assert not load("vllm_parity").report(tmp_path, ["llama"])
    row, missing = capsys.readouterr().out.splitlines()[1:]
    assert "llama | CUSTOM | llama | 3 | 0.2500 | 0.500 | 0 of 0; 0.000 | 1 of 2; 0.250" in row
    assert "llama.TRITON_ATTN.log" in missing


def test_the_manifests_of_the_parity_cases_are_valid(load, tmp_path):
    load("vllm_parity").write_manifests(tmp_path, ["compiled", "fp8", "shared-kv"])
    assert {spec.name: spec.keys.get("kv_dtype") for spec in read_manifests([tmp_path / "shapes"])} == {
        "llama/attention": None,
        "fp8/attention": "float8_e4m3fn",
        "shared-kv/attention": None,
        "shared-kv/sliding_attention": None,
    }


def test_the_audit_sees_what_a_server_runs_and_writes(load, tmp_path):
    program = "import os, subprocess; subprocess.run(['true', '--version']); os.mkdir('cache'); open('cache/a', 'w')"
    variables = {"PYTHONPATH": str(ROOT / "benchmarks/audit"), "AUDIT_LOG": str(tmp_path / "audit.jsonl")}
    subprocess.run([sys.executable, "-B", "-c", program], cwd=tmp_path, env=variables, check=True)
    (tmp_path / "serve.log").write_text("fx graph cache hit\nfx graph cache hit\nfx graph cache miss\n")
    assert load("recorded_vllm").needs(tmp_path) == {
        "programs run": {"true --version": 1},
        "places written": {"cache": 1, "cache/a": 1},
        "graphs from Inductor's cache": 2,
        "graphs that Inductor compiled": 1,
    }


def test_throughput_takes_the_requests_of_a_trace_that_fit(load, tmp_path):
    (trace := tmp_path / "trace.csv").write_text("ContextTokens,GeneratedTokens\n374,44\n16384,1\n5,0\n")
    assert load("vllm_throughput").workloads(trace)["chat"] == [(374, 44, 1)]
