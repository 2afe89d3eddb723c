"""`nojit init`."""

import os
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import click

from nojit_aot.authoring.targets import Target, parse_target
from nojit_aot.errors import ManifestError, ModelError
from nojit_aot.files import replace_file
from nojit_aot.manifest import parse_manifest
from nojit_aot.manifest.model_config import read_config

DEFAULT_TARGETS = ("cuda:sm90", "tpu:v6e", "cpu")


@click.command()
@click.argument("model", metavar="MODEL_OR_CONFIG")
@click.option("--tp", "ranks", default=1, type=click.IntRange(1), metavar="N", help="Write it for one of N ranks.")
@click.option("--dtype", metavar="DTYPE", help="[default: the model's]")
@click.option("--kv-dtype", type=click.Choice(["float8_e4m3fn", "float8_e5m2"]), help="Quantize the cache.")
@click.option(
    "--target",
    "targets",
    multiple=True,
    type=parse_target,
    metavar="T",
    help=f"[default: {', '.join(DEFAULT_TARGETS)}]",
)
@click.option(
    "--out", type=click.Path(path_type=Path), help="A new file, or - to print it.  [default: shapes/NAME.toml]"
)
def init(
    model: str, ranks: int, dtype: str | None, kv_dtype: str | None, targets: tuple[Target, ...], out: Path | None
) -> None:
    """Write the manifest of a model.

    Give its config.json, its folder, or its name on the Hugging Face Hub.
    """
    try:
        name, config = read_config(model)
        text = _manifest_writer()(name, config, [*map(str, targets or DEFAULT_TARGETS)], ranks, dtype, kv_dtype)
        path = out or Path("shapes")
        if out is None or out.is_dir():
            path /= f"{name}-tp{ranks}.toml" if ranks > 1 else f"{name}.toml"
        specs = parse_manifest(path, text)
    except ModelError as error:
        raise ModelError(f"{model}: {error}") from None
    except ManifestError as error:
        raise ModelError(f"{model}: its manifest could not be built: {error}") from None
    if path == Path("-"):
        click.echo(text, nl=False)
        return
    _create(path, text)
    click.echo(f"Wrote {path}, with {', '.join(dict.fromkeys(spec.name for spec in specs))}. Next: nojit build {path}")


def _manifest_writer() -> Callable[..., str]:
    """Load the function that writes a model's manifest. It is an entry point, since it depends on the ops."""
    writer: Callable[..., str] = metadata.entry_points(group="nojit.models")["transformers"].load()
    return writer


def _create(path: Path, text: str) -> None:
    if os.path.lexists(path):
        raise ManifestError(f"{path} exists already; remove it, or choose another --out")
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, text.encode())
