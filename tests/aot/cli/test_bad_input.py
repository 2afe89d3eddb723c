"""NaN in an option, a full disk, and a download that fails."""

import json
import os
import sys
import time
import types

import click
import pytest

from nojit_aot.cli import main


def numeric_options(command=main, name="nojit"):
    for each in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from numeric_options(command.get_command(None, each), each)
    for option in command.params:
        if (
            isinstance(option.type, click.types.IntParamType | click.types.FloatParamType)
            or option.metavar == "[AXIS=]N"
        ):
            yield pytest.param(option, id=f"{name} {option.opts[0]}")


@pytest.mark.parametrize("option", list(numeric_options()))
def test_every_numeric_option_refuses_nan_and_an_infinity_that_is_no_limit(option):
    assert option.type("1", option) in (1, (None, 1))
    for text in ["nan", "-NaN", "-inf"] + ["inf", "1e999"] * (option.name not in ("days", "gigabytes")):
        with pytest.raises(click.BadParameter):
            option.type(text, option)


@pytest.mark.parametrize(("days", "gigabytes", "status"), [("nan", "inf", 2), ("inf", "nan", 2), ("inf", "inf", 0)])
def test_pruning_with_nan_or_with_no_limit_removes_nothing(tmp_path, command, days, gigabytes, status):
    (entry := tmp_path / f"{'a' * 64}.nojit").write_text("content")
    os.utime(entry, (time.time() - 1e8,) * 2)
    command("cache", "prune", "--cache", tmp_path, "--days", days, "--gigabytes", gigabytes, status=status)
    assert entry.exists()


@pytest.mark.parametrize("on_signal", ["SIG_IGN", "SIG_DFL"], ids=["fails", "is killed"])
def test_an_init_that_cannot_finish_writing_does_not_block_the_next(project, on_signal):
    config = {"model_type": "llama", "hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
    (project.root / "config.json").write_text(json.dumps(config))
    full_disk = (
        "import resource, signal, sys; sys.dont_write_bytecode = True; "
        f"signal.signal(signal.SIGXFSZ, signal.{on_signal}); "
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))"
    )
    arguments = "init", "config.json", "--out", "model.toml"
    output, _ = project.start(*arguments, before=full_disk).communicate()
    assert output == "Error: model.toml: File too large\n" * (on_signal == "SIG_IGN")
    assert "Wrote model.toml" in project.run(*arguments)


def test_a_failed_download_is_reported_whichever_http_library_the_hub_uses(command, monkeypatch):
    def download(model, name):
        raise LookupError("no route")

    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=download))
    monkeypatch.setitem(sys.modules, "httpx", None)
    assert "downloading it from the Hub failed: no route" in command("init", "team/model", status=1)
