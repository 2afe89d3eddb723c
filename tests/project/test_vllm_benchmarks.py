"""The parts of the vLLM benchmarks that need no engine."""

import importlib
import json

import pytest

from support.pages import ROOT


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_parity_compares_a_request_until_its_tokens_part(load, tmp_path, capsys):
    ours = [(1, {"1": -1.0, "2": -3.0}), (4, {"4": -1.0, "5": -1.5}), (6, {"6": -9.0})]
    theirs = [(1, {"1": -1.25, "3": -7.0}), (5, {"4": -1.5, "5": -1.5}), (6, {"6": -1.0})]
    for name, request, slots in ("compiled.CUSTOM", ours, "ab"), ("llama.FLASH_ATTN", theirs, "ac"):
        (tmp_path / f"{name}.json").write_text(json.dumps({"requests": [request], "slots": list(slots)}))
    load("vllm_parity").report(tmp_path)
    (row,) = capsys.readouterr().out.splitlines()[1:]
    assert "compiled | CUSTOM | 3 | 0.2500 | 0.500 | [True, False]" in row


def test_throughput_takes_the_requests_of_a_trace_that_fit(load, tmp_path):
    (trace := tmp_path / "trace.csv").write_text("ContextTokens,GeneratedTokens\n374,44\n16384,1\n5,0\n")
    assert load("vllm_throughput").workloads(trace)["chat"] == [(374, 44, 1)]
