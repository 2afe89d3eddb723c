"""`nojit record`."""

from pathlib import Path

import click

from nojit_aot import recording
from nojit_aot.recording.command import exit_like
from nojit_aot.recording.summary import summary


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The recording to add to.")
@click.option(
    "--merge",
    "misses",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Add the misses that `nojit run --save-misses` wrote.",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def record(out: Path, misses: tuple[Path, ...], command: tuple[str, ...]) -> None:
    """Run a command on a GPU, and record every Triton kernel that its processes launch."""
    if not (command or misses):
        raise click.UsageError("expected a command after --, or --merge")
    returncode = recording.record(out, command) if command else 0
    for line in summary(*recording.merge(out, misses)):
        click.echo(line, err=True)
    exit_like(returncode)
