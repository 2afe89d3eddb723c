"""`nojit pack`."""

from pathlib import Path

import click

from nojit_aot.bundles import pack as packer


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--out", default="dist", show_default=True, type=click.Path(file_okay=False, path_type=Path))
@click.option("--name", help="What pip and nojit.load call it.  [default: the manifest's name, and -kernels]")
@click.option("--version", help="The wheel's version.  [default: from the bundle's digest]")
@click.option("--target", "targets", multiple=True, metavar="T", help="Pack only this target or platform.")
def pack(folder: Path, out: Path, name: str | None, version: str | None, targets: tuple[str, ...]) -> None:
    """Make a wheel of a bundle. It requires the runtime that the bundle was built for."""
    wheel = packer.pack(folder, out, name, version, targets)
    click.echo(f"Packed {wheel.path}\n  requires {', '.join(wheel.requirements)}")
    click.echo(f'  nojit.load("{wheel.name}", digest="{wheel.digest}")')
    for target in wheel.lowered_only:
        click.echo(f"{target} was lowered only: a TPU host refuses it unless it passes allow_compile=True.", err=True)
