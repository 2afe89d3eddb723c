"""`nojit cache`."""

import click
from rich import filesize

from nojit_aot.build import cache as store
from nojit_aot.cli.numbers import NumberRange

cache_option = click.option(
    "--cache",
    "location",
    metavar="DIR_OR_URL",
    envvar="NOJIT_CACHE",
    default=store.default_location,
    help="Where finished work is kept.  [default: $NOJIT_CACHE, or ~/.cache/nojit]",
)


@click.group()
def cache() -> None:
    """Manage the build cache."""


@cache.command()
@cache_option
@click.option("--days", default=30.0, show_default=True, type=NumberRange(0), help="Keep what is newer than this.")
@click.option("--gigabytes", default=10.0, show_default=True, type=NumberRange(0), help="Keep at most this much.")
def prune(location: str, days: float, gigabytes: float) -> None:
    """Remove the entries that were least recently used."""
    for verb, entries in zip(("Kept", "Removed"), store.prune(location, days, gigabytes * 1e9), strict=True):
        click.echo(f"{verb} {len(entries)} entries, {filesize.decimal(sum(entry.bytes for entry in entries))}.")
