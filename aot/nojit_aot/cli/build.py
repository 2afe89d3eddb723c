"""`nojit build`."""

import contextlib
import gc
import time
from collections.abc import Iterator
from pathlib import Path

import click
from rich import progress
from rich.console import Console

from nojit.cuda.compatibility import oldest_driver
from nojit_aot import build as builder
from nojit_aot.authoring.targets import Target, parse_target
from nojit_aot.build.runner import Progress
from nojit_aot.cli.cache import cache_option
from nojit_aot.manifest import read_manifests
from nojit_aot.workers.pool import cores


@contextlib.contextmanager
def show_progress() -> Iterator[Progress]:
    """Give a callback that shows progress: as a bar on a terminal, and otherwise as a line for each job."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda label, done, known: click.echo(f"[{done}/{known}] {label}", err=True)
        return
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    with progress.Progress(*columns, progress.TextColumn("{task.description}", markup=False), console=console) as bar:
        task = bar.add_task("checking", total=None)
        yield lambda label, done, known: bar.update(task, description=label, completed=done, total=known)


@click.command()
@click.argument("manifests", metavar="[MANIFEST_OR_DIR]...", nargs=-1, type=click.Path(path_type=Path))
@click.option("--out", default="artifacts", show_default=True, type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--target", "targets", multiple=True, type=parse_target, metavar="T", help="Build for this target instead."
)
@click.option("--jobs", type=click.IntRange(1), help="Compiles to run at once.  [default: one for each core]")
@click.option("--lower-only", is_flag=True, help="For TPU targets, stop at the exported modules; needs no libtpu.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the jobs on this Dask cluster.")
@cache_option
@click.option("--no-cache", is_flag=True, help="Neither read nor write a cache.")
def build(
    manifests: tuple[Path, ...],
    out: Path,
    targets: tuple[Target, ...],
    jobs: int | None,
    lower_only: bool,
    scheduler: str | None,
    location: str,
    no_cache: bool,
) -> None:
    """Compile manifests and recordings, by default those in shapes/, into a bundle."""
    gc.set_threshold(100_000)  # nearly all that a build allocates lives to its end
    started = time.monotonic()
    specs = read_manifests(manifests or [Path("shapes")], targets)
    with show_progress() as report:
        built = builder.build(
            specs,
            out,
            jobs=jobs or cores(),
            lower_only=lower_only,
            progress=report,
            cache=None if no_cache else location,
            scheduler=scheduler,
        )
    for line in built.advice:
        click.echo(line)
    names = ", ".join(built.targets)
    click.echo(f"Traced {built.traced} buckets, compiled {built.compiled} artifacts, reused {built.reused}.")
    click.echo(f"Built {click.format_filename(out)} for {names} in {time.monotonic() - started:.1f} s: {built.digest}")
    for target, fingerprint in built.targets.items():
        if oldest := oldest_driver(fingerprint):
            click.echo(f"{target} needs a driver for CUDA {oldest} or newer.")
    if lower_only and any(target.startswith("tpu") for target in built.targets):
        click.echo("TPU targets were lowered only: a TPU host refuses them unless it passes allow_compile=True.")
