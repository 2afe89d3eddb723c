"""`nojit diff`."""

from pathlib import Path

import click

from nojit.format.index import Index
from nojit.installed import find_bundle
from nojit_aot.bundles.diff import changes
from nojit_aot.bundles.inspect import printable


@click.command()
@click.argument("old", metavar="A", type=find_bundle)
@click.argument("new", metavar="B", type=find_bundle)
@click.option("--exit-code", is_flag=True, help="Exit with 1 if the bundles differ.")
def diff(old: Path, new: Path, exit_code: bool) -> None:
    """Say what changed from one bundle to another, and why."""
    lines = list(changes(Index(old), Index(new)))
    for line in lines or ["No differences."]:
        click.echo(printable(line))
    if lines and exit_code:
        raise click.exceptions.Exit(1)
