"""The `nojit` command. Each subcommand has a module here."""

import os
from typing import Any

import click

import nojit
from nojit_aot.cli.build import build
from nojit_aot.cli.cache import cache
from nojit_aot.cli.diff import diff
from nojit_aot.cli.init import init
from nojit_aot.cli.inspect import inspect
from nojit_aot.cli.pack import pack
from nojit_aot.cli.plan import plan
from nojit_aot.cli.tune import tune
from nojit_aot.cli.verify import verify


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BrokenPipeError, click.ClickException, click.exceptions.Exit, click.Abort):
            raise  # click ends these itself
        except nojit.Error as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            raise click.ClickException(
                f"{error.filename}: {error.strerror}" if error.filename else str(error)
            ) from None
        except Exception as error:  # most likely from an op's own code
            if os.environ.get("NOJIT_TRACEBACK"):
                raise
            raise click.ClickException(f"{type(error).__name__}: {error}; NOJIT_TRACEBACK=1 shows where") from None


@click.group(
    cls=_Commands,
    commands=[build, cache, diff, init, inspect, pack, plan, tune, verify],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="nojit")
def main() -> None:
    """Build kernels ahead of time, so that nothing compiles in a server."""
