"""`nojit verify`."""

from pathlib import Path

import click

from nojit.installed import find_bundle
from nojit_aot import verify as verifier
from nojit_aot.workers.pool import cores


@click.command()
@click.argument("folder", metavar="DIR_OR_NAME", type=find_bundle)
@click.option("--target", "targets", multiple=True, metavar="T", help="Run only this, and fail if it cannot run here.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0), help="The seed of the random inputs.")
@click.option("--jobs", type=click.IntRange(1), help="The most buckets to check at once.  [default: one for each core]")
def verify(folder: Path, targets: tuple[str, ...], seed: int, jobs: int | None) -> None:
    """Check a bundle's hashes, its recorded kernels against the JIT, and its ops against the JIT and the reference."""
    failures = 0
    for finding in verifier.verify(folder, targets, seed, jobs or cores()):
        click.echo(f"{finding.status:8}" + ": ".join(filter(None, (finding.subject, finding.detail))))
        failures += finding.status == "FAILED"
    if failures:
        raise click.ClickException(f"{failures} of the checks failed")
