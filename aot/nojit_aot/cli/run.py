"""`nojit run`."""

import os
import signal
from pathlib import Path

import click

from nojit import IncompatibleBundleError, startup
from nojit.format.index import Index
from nojit.installed import find_bundle


@click.command()
@click.option("--strict", is_flag=True, help="Raise NoBucketError for a launch that was not built; do not compile it.")
@click.option("--exact", is_flag=True, help="Serve a launch only from the variant that the JIT would compile for it.")
@click.option("--preload", is_flag=True, help="Put every recorded cubin on the GPU at a process's first launch.")
@click.option("--save-misses", type=click.Path(dir_okay=False, path_type=Path), help="Append misses to this file.")
@click.option("--digest", help="Refuse any bundle but the one with this digest.")
@click.argument("folder", metavar="DIR_OR_NAME", type=find_bundle)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    strict: bool,
    exact: bool,
    preload: bool,
    save_misses: Path | None,
    digest: str | None,
    folder: Path,
    command: tuple[str, ...],
) -> None:
    """Run the command after --, with its Triton kernels served from a bundle."""
    index = Index(folder, digest)
    if not any(entry.recorded for entry in index.values()):
        raise IncompatibleBundleError(f"{folder} has no recorded kernels; build a recording from `nojit record`")
    if save_misses:
        save_misses.touch()  # so that a path that cannot be written is refused now
    settings = {"bundle": str(folder.absolute()), "digest": digest, "strict": strict, "exact": exact}
    environment = startup.environment(**settings, preload=preload, misses=save_misses and str(save_misses.absolute()))
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)
