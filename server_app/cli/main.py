"""The ``can-flower`` command: its entry point and its exit codes."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated, NoReturn

import click
import psutil
import typer

from can_flower.console import console, say
from can_flower.errors import FederationError, InputError
from server_app.cli import commands, hosting, living, web
from server_app.runtimes import child

FAILED, INTERRUPTED, BROKEN_PIPE = 1, 130, 141

app = typer.Typer(
    add_completion=False,
    suggest_commands=False,  # Click does that already.
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(commands.app)
app.add_typer(living.app)
app.add_typer(hosting.app)
app.add_typer(web.app)


def main() -> NoReturn:
    """Run the command line, and end the process."""
    report_failure = child.attach_to_parent()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names of classes and files come out whole in any locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        code = execute(sys.argv[1:], report_failure)
    except KeyboardInterrupt:
        say("Interrupted. `can-flower resume` goes on from the last checkpoint.")
        code = INTERRUPTED
    except Exception as error:
        traceback.print_exc()
        report_failure(f"{type(error).__name__}: {error}")
        code = FAILED
    _exit(code)


def execute(arguments: Sequence[str], report_failure: Callable[[str], object] = lambda cause: None) -> int:
    """Run one command in this process, and return its exit code."""
    try:
        _dispatch(arguments)
        sys.stdout.flush()  # Output that fits the buffer meets a full disk only here.
    except BrokenPipeError:
        return BROKEN_PIPE
    except (InputError, FederationError, OSError) as error:
        say(f"Error: {error}", "red")
        report_failure(str(error))
        return InputError.EXIT_CODE if isinstance(error, InputError) else FAILED
    return 0


def _dispatch(arguments: Sequence[str]) -> None:
    """Parse the arguments and call the command. Calling ``app`` would give Ctrl-C and a closed pipe to Typer."""
    group = typer.main.get_command(app)
    try:
        with suppress(click.exceptions.Exit), group.make_context("can-flower", list(arguments)) as context:
            group.invoke(context)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "can-flower"
        raise InputError(f"{error.format_message()} See `{command} --help`.") from None


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"can-flower {version('can-flower')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Federated continual learning on Flower."""


def _exit(code: int) -> NoReturn:
    """Exit now, with our child processes. After a failure, Flower's server thread would wait for ever."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    with suppress(OSError):
        console.show_cursor()
        sys.stdout.flush()
    os._exit(code)
