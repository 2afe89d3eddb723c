"""The `nojit` command. Each subcommand has a module here."""

import importlib
import os
from typing import Any

import click

import nojit

_COMMANDS = ("build", "cache", "diff", "init", "inspect", "pack", "plan", "record", "run", "sweep", "tune", "verify")


class _Commands(click.Group):
    """Imports only the subcommand that runs, and turns its errors into short messages."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name) if cmd_name in _COMMANDS else None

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


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nojit")
def main() -> None:
    """Build kernels ahead of time, so that nothing compiles in a server."""
