"""`nojit inspect`."""

import json
from pathlib import Path

import click
from rich.console import Console

from nojit.format.index import Index
from nojit.installed import find_bundle
from nojit_aot.bundles import inspect as report


@click.command()
@click.argument("folder", metavar="DIR_OR_NAME", type=find_bundle)
@click.option("--json", "as_json", is_flag=True, help="Print the digest and a record for each artifact.")
def inspect(folder: Path, as_json: bool) -> None:
    """Show what a bundle holds, and whether this machine can run it."""
    index = Index(folder)
    if as_json:
        click.echo(json.dumps(report.as_json(index), indent=2))
        return
    console = Console()
    for part in report.as_tables(index):
        console.print(part)
