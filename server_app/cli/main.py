"""The ``can-flower`` command: its arguments and its exit codes."""

import argparse
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from can_flower.console import console, say
from can_flower.errors import FederationError, InputError
from server_app.cli import commands, evaluation, hosting


def build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="can-flower", description="Federated continual learning on Flower.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(handler: commands.Handler) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(handler.__name__, help=handler.__doc__, description=handler.__doc__)
        subparser.set_defaults(handler=handler)
        return subparser

    run, resume, extend = command(commands.run), command(commands.resume), command(commands.extend)
    run.add_argument("config", nargs="?", default="demo", metavar="CONFIG", help="a YAML file or a preset's name")
    run.add_argument("--out", metavar="DIR", help="the run directory; by default a new one in runs/")
    for subparser in (resume, extend):
        subparser.add_argument("directory", metavar="DIR")
    for subparser in (run, resume, extend):
        subparser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
        place = subparser.add_mutually_exclusive_group()
        place.add_argument("--runtime", choices=("ray", "in-process"), help="of a simulation; by default ray")
        place.add_argument("--federation", metavar="KIT", help="the server's kit, to work with its deployed sites")
    predict, export = command(commands.predict), command(commands.export)
    for subparser in (predict, export):
        subparser.add_argument("directory", metavar="DIR")
        subparser.add_argument("--backbone", metavar="FILE.py:FUNCTION", help="for a model on your own backbone")
    predict.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    predict.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    predict.add_argument("--top", type=int, default=1, metavar="K", help="a row for each of the K likeliest classes")
    export.add_argument("--onnx", required=True, metavar="FILE")
    for subparser in (predict, export):
        subparser.add_argument("--unknown", action="store_true", help="also tell whether a picture is like no class")
    evaluation.add_arguments(command(evaluation.evaluate))
    check, report, sweep = command(commands.check), command(commands.report), command(commands.sweep)
    check.add_argument("folder", metavar="FOLDER")
    check.add_argument("--domains", action="store_true", help="the folder holds <domain>/<class>/")
    report.add_argument("directories", nargs="+", metavar="DIR")
    report.add_argument("--out", metavar="FILE", help="for one run's report, or for the comparison of several")
    sweep.add_argument("file", metavar="FILE", help="a sweep file, or the name of one of ours")
    sweep.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    sweep.add_argument("--out", required=True, metavar="DIR")
    sweep.add_argument("--preset", metavar="CONFIG", help="run on this in place of the file's base")
    sweep.add_argument("--only", nargs="+", default=[], metavar="LABEL", help="these methods or settings alone")
    sweep.add_argument("--seeds", nargs="+", type=int, metavar="SEED")
    sweep.add_argument("--jobs", type=int, metavar="N", help="runs at once; by default one per GPU, or else per core")
    classes, withdraw = command(commands.classes), command(commands.withdraw)
    for subparser in (classes, withdraw, command(commands.undo), command(commands.verify)):
        subparser.add_argument("directory", metavar="DIR")
    classes.add_argument("change", nargs="*", default=[], metavar="CHANGE", help="rename, merge or drop, and the names")
    withdraw.add_argument("site", metavar="SITE")
    for subparser in (classes, withdraw):
        subparser.add_argument("--backbone", metavar="FILE.py:FUNCTION", help="for a model on your own backbone")
    hosting.add_arguments(command)
    command(commands.worker).add_argument("socket", metavar="SOCKET")
    command(commands.methods)
    return parser, subparsers.choices


def execute(arguments: Sequence[str]) -> int:
    parser, subparsers = build_parsers()
    if arguments and arguments[0] in subparsers.keys() - {"federation"}:  # Which has actions of its own.
        parsed = subparsers[arguments[0]].parse_intermixed_args(arguments[1:])
    else:
        parsed = parser.parse_args(arguments)
    try:
        parsed.handler(parsed)
        sys.stdout.flush()  # Output that fits the buffer meets a full disk only here.
    except BrokenPipeError:
        return 141
    except (InputError, FederationError, OSError) as error:
        say(f"Error: {error}", "red")
        return 2 if isinstance(error, InputError) else 1
    return 0


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names of classes and files come out whole in any locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        code = execute(sys.argv[1:])
    except KeyboardInterrupt:
        say("Interrupted. `can-flower resume` goes on from the last checkpoint.")
        code = 130
    except Exception:
        traceback.print_exc()
        code = 1
    _leave(code)


def _leave(code: int) -> NoReturn:
    """Exit now, with our child processes. After a failure, Flower's server thread would wait for ever."""
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    with suppress(OSError):
        console.show_cursor()
        sys.stdout.flush()
    os._exit(code)
