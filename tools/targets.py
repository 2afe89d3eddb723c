"""Print the targets that `nojit build` would build from the same manifests and `--target` options, one a line.

python -m tools.targets shapes/llama3-8b.toml
"""

from pathlib import Path

import click

import nojit
from nojit_aot.authoring.targets import Target, parse_target
from nojit_aot.manifest import read_manifests
from nojit_aot.spec import OpSpec


@click.command(help=__doc__)
@click.argument("manifests", nargs=-1, type=click.Path(path_type=Path))
@click.option("--target", "targets", multiple=True, type=parse_target)
def main(manifests: tuple[Path, ...], targets: tuple[Target, ...]) -> None:
    try:
        specs = read_manifests(manifests or [Path("shapes")], targets)
    except (nojit.Error, OSError) as error:
        raise click.ClickException(str(error)) from None
    names = {str(spec.target) if isinstance(spec, OpSpec) else f"cuda:{spec.toolchain.arch}" for spec in specs}
    click.echo("\n".join(sorted(names)))


if __name__ == "__main__":
    main()
