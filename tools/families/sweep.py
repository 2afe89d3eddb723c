"""Check one family: `nojit init` on its configurations, and a tiny model against the stock logits on `cpu`."""

import hashlib
import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from click.testing import CliRunner

import nojit
from nojit.transformers import attach
from nojit_aot.cli import main as nojit_main
from tools.families import compare, tiny

MANIFEST = "written.toml"


class Outcome(NamedTuple):
    status: str
    detail: str = ""


class Refused(Exception):
    """A command of nojit ended with an error message."""


def run(*arguments: object) -> None:
    result = CliRunner().invoke(nojit_main, list(map(str, arguments)), catch_exceptions=False)
    if result.exit_code:
        raise Refused(re.sub(r"^Error: \S+: ", "", result.output.strip().splitlines()[-1]))


def init(config: Any, folder: Path) -> None:
    config.save_pretrained(folder)
    (folder / MANIFEST).unlink(missing_ok=True)
    run("init", folder, "--dtype", "float32", "--target", "cpu", "--out", folder / MANIFEST)


def bundle_for(config: Any, folder: Path) -> nojit.Bundle:
    """Build the ops that `nojit init` writes, with one small bucket, so that the prefill takes two chunks."""
    init(config, folder)
    text = 'targets = ["cpu"]\n'
    for name, op in tomllib.loads((folder / MANIFEST).read_text())["ops"].items():
        keys = {key: value for key, value in op.items() if not isinstance(value, dict)} | {"num_pages": 8}
        keys |= {"buckets.tokens": 24, "buckets.seqs": 4, "buckets.pages_per_seq": 3}
        text += f"[ops.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    bundle = folder / hashlib.sha256(text.encode()).hexdigest()
    if not bundle.exists():
        (folder / "model.toml").write_text(text)
        run("build", folder / "model.toml", "--out", bundle, "--jobs", 1)
    return nojit.load(bundle, check=True)


def refusal(family: str, folder: Path, make_config: Callable[[str], Any]) -> Outcome | None:
    """Run `nojit init` on a configuration of the family, and return why it wrote nothing."""
    try:
        config = make_config(family)
    except Exception as error:
        return Outcome("no model", repr(error))
    try:
        init(config, folder)
    except Refused as error:
        return Outcome("no model" if re.match(r"transformers \S+ could not", str(error)) else "refused", str(error))
    return None


def check(family: str, folder: Path) -> tuple[Outcome | None, Outcome]:
    """Return any refusal of the family's default configuration, at its full size, and the outcome of a tiny model."""
    default = refusal(family, folder, tiny.default_config)
    outcome = check_tiny(family, folder)
    return default, default if outcome.status == "no model" and default and default.status == "refused" else outcome


def check_tiny(family: str, folder: Path) -> Outcome:
    refused = refusal(family, folder, tiny.tiny_config)
    if refused and refused.status == "refused":
        return refused
    try:
        model = tiny.tiny_model(family)
        expected = compare.generate(model)
    except Exception as error:
        return Outcome("no model", repr(error))
    if refused:  # the stock model runs, so nojit is at fault
        return Outcome("NOT TRACED", refused.detail)
    bundle = bundle_for(model.config, folder)
    try:
        attach(model, bundle)
        difference = compare.error(compare.generate(model), expected)
    except nojit.Error as error:
        return Outcome("refused by attach", str(error))
    except Exception as error:
        return Outcome("CRASHED", repr(error))
    if difference > compare.TOLERANCE:
        return Outcome("WRONG", f"{difference:.1e}")
    compare.attach_wrongly(model, bundle)
    is_sensitive = compare.error(compare.generate(model), expected) > compare.TOLERANCE
    return Outcome("matches" if is_sensitive else "INSENSITIVE", f"{difference:.1e}")
