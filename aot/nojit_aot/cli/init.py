"""`nojit init`."""

import importlib.util
import os
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import click

from nojit import ArgumentError
from nojit.attention_layers import ModelAttention
from nojit.vllm.coverage import DTYPES as VLLM_DTYPES
from nojit_aot.authoring.targets import Target, parse_target
from nojit_aot.errors import ManifestError, ModelError, needing_extra
from nojit_aot.files import replace_file
from nojit_aot.manifest import parse_manifest
from nojit_aot.manifest.model_config import CONFIG_NAME, read_config

DEFAULT_TARGETS = ("cuda:sm90", "tpu:v6e", "cpu")
VLLM_TARGET = "cuda:sm90"
MAX_LAYERS = 10_000


@click.command()
@click.argument("model", metavar="MODEL_OR_CONFIG")
@click.option("--engine", type=click.Choice(["vllm"]), help="Write it for this server's attention back end.")
@click.option("--tp", "ranks", default=1, type=click.IntRange(1), metavar="N", help="Write it for one of N ranks.")
@click.option("--dtype", metavar="DTYPE", help="[default: the model's]")
@click.option("--kv-dtype", type=click.Choice(["float8_e4m3fn", "float8_e5m2"]), help="Quantize the cache.")
@click.option("--batch-invariant", is_flag=True, help="Make a request's results independent of its batch.")
@click.option(
    "--target",
    "targets",
    multiple=True,
    type=parse_target,
    metavar="T",
    help=f"[default: {', '.join(DEFAULT_TARGETS)}; for vLLM, {VLLM_TARGET}]",
)
@click.option(
    "--out", type=click.Path(path_type=Path), help="A new file, or - to print it.  [default: shapes/NAME.toml]"
)
@click.option("--trust-remote-code", is_flag=True, help="Run the Python files of the model's own repository.")
def init(
    model: str,
    engine: str | None,
    ranks: int,
    dtype: str | None,
    kv_dtype: str | None,
    batch_invariant: bool,
    targets: tuple[Target, ...],
    out: Path | None,
    trust_remote_code: bool,
) -> None:
    """Write the manifest of a model.

    Give its config.json, its folder, or its name on the Hugging Face Hub.
    """
    target_names = [*map(str, targets)] or ([VLLM_TARGET] if engine else [*DEFAULT_TARGETS])
    if engine:
        _check_for_vllm(target_names, dtype)
    try:
        name, config = read_config(model)
        if not config.keys() & {"model_type", "auto_map"}:
            raise ModelError("model_type: this key is required; for an adapter, give the base model")
        source = _trace(model, config, trust_remote_code) or config
        text = _manifest_writer()(name, source, target_names, ranks, dtype, kv_dtype, engine, batch_invariant)
        path = out or Path("shapes")
        if out is None or out.is_dir():
            path /= name + (f"-{engine}" if engine else "") + (f"-tp{ranks}" if ranks > 1 else "") + ".toml"
        specs = parse_manifest(path, text)
    except (ModelError, ArgumentError) as error:
        raise ModelError(f"{model}: {error}") from None
    except ManifestError as error:
        raise ModelError(f"{model}: its manifest could not be built: {error}") from None
    if path == Path("-"):
        click.echo(text, nl=False)
        return
    _create(path, text)
    click.echo(f"Wrote {path}, with {', '.join(dict.fromkeys(spec.name for spec in specs))}. Next: nojit build {path}")


def _check_for_vllm(targets: list[str], dtype: str | None) -> None:
    for target in targets:
        if not target.startswith("cuda:"):
            raise click.UsageError(f"--engine vllm: expected CUDA targets, found {target}")
    if dtype not in (None, *VLLM_DTYPES):
        raise click.UsageError(f"--engine vllm: expected --dtype {' or '.join(VLLM_DTYPES)}, found {dtype}")


def _trace(model: str, config: dict[str, Any], trust_remote_code: bool) -> ModelAttention | None:
    """Return the attention that the model's code computes, or None if transformers is not installed."""
    for keys in (config, config.get("text_config")):
        count = keys.get("num_hidden_layers") if isinstance(keys, dict) else None
        if isinstance(count, int) and count > MAX_LAYERS:
            raise ModelError(f"num_hidden_layers: expected at most {MAX_LAYERS}, found {count}")
    if not (trust_remote_code or all(map(importlib.util.find_spec, ("torch", "transformers")))):
        return None
    with needing_extra("transformers"):
        from nojit.transformers.trace import trace_model
    # transformers looks for a model's own code in its folder.
    location = str(Path(model).parent) if Path(model).name == CONFIG_NAME and Path(model).is_file() else model
    return trace_model(location, config, trust_remote_code)


def _manifest_writer() -> Callable[..., str]:
    """Load the function that writes a model's manifest. It is an entry point, since it depends on the ops."""
    writer: Callable[..., str] = metadata.entry_points(group="nojit.models")["transformers"].load()
    return writer


def _create(path: Path, text: str) -> None:
    if os.path.lexists(path):
        raise ManifestError(f"{path} exists already; remove it, or choose another --out")
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, text.encode())
