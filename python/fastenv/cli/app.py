"""The entry point, and the list of commands."""

from __future__ import annotations

import signal
import sys
from typing import Annotated

import typer

from fastenv.cli.bench import command as bench
from fastenv.cli.connect import connect
from fastenv.cli.doctor import doctor
from fastenv.cli.errors import CommandError, one_line
from fastenv.cli.machine import installed_versions

_BAD_USAGE = 2

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="rich")
app.command()(bench.bench)
app.command()(connect)
app.command()(doctor)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"fastenv {installed_versions()['fastenv-rl']}")
        raise typer.Exit


@app.callback()
def _fastenv(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A fast batch stepper for reinforcement-learning envs."""


def main() -> int:
    """Returns the exit status."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            # These unwind as Ctrl-C does, so that a command ends the processes it started.
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        return app(sys.argv[1:] or ["--help"], prog_name="fastenv", standalone_mode=False) or 0
    except CommandError as error:
        _complain(str(error))
        return 1
    except Exception as error:
        # The class of a usage error is private, and differs between releases of Typer.
        if not hasattr(error, "format_message"):
            raise
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "fastenv"
        _complain(f"{error.format_message()} (see '{command} --help')")
        return _BAD_USAGE


def _complain(message: str) -> None:
    print(f"fastenv: error: {one_line(message)}", file=sys.stderr)
