"""What each command does. Each imports what it needs, so that ``--help`` is quick."""

import errno
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from can_flower import load_model
from can_flower.console import on_one_line, printable, say, warn
from can_flower.errors import InputError
from server_app.methods import METHODS
from server_app.settings.reading import absolute, load_settings, parse_overrides

if TYPE_CHECKING:
    from can_flower.hosting.kit import Kit
    from server_app.training.actions import Runtime

Handler = Callable[[Namespace], None]


def run(arguments: Namespace) -> None:
    """Train, in a new run directory."""
    config, overrides = arguments.config, arguments.overrides
    if "=" in config and not Path(config).is_file():
        config, overrides = "demo", [config, *overrides]
    if arguments.federation is None:
        settings = load_settings(config, overrides, Path.cwd())
    else:
        from server_app.runtimes.deployed import settings_for

        settings = settings_for(_kit(arguments), config, overrides, Path.cwd())
    from server_app.training import actions

    path = _path(arguments.out) if arguments.out else actions.fresh_directory(Path.cwd(), settings)
    with _runtime(arguments) as runtime:
        actions.run(settings, path, runtime)


def resume(arguments: Namespace) -> None:
    """Finish an interrupted run."""
    from server_app.training import actions

    overrides = parse_overrides(arguments.overrides, Path.cwd())
    with _runtime(arguments) as runtime:
        actions.resume(_path(arguments.directory), overrides, runtime)


def extend(arguments: Namespace) -> None:
    """Teach a finished run more tasks, such as data.path=NEW."""
    from server_app.training import actions

    overrides = parse_overrides(arguments.overrides, Path.cwd())
    if arguments.federation is not None:
        from server_app.runtimes.deployed import count_of_sites

        overrides = count_of_sites(_kit(arguments)) | overrides
    with _runtime(arguments) as runtime:
        actions.extend(_path(arguments.directory), overrides, runtime)


def predict(arguments: Namespace) -> None:
    """Classify pictures, and print CSV."""
    from server_app.cli.predictions import write_predictions

    places = [Path(place).expanduser() for place in arguments.images]
    predictor = load_model(arguments.directory, arguments.device, arguments.backbone)
    write_predictions(predictor, places, sys.stdout, arguments.top, arguments.unknown)


def export(arguments: Namespace) -> None:
    """Write the model as ONNX, with its preprocessing and class names."""
    from can_flower.models.export import export_onnx

    target = _path(arguments.onnx)
    if target.exists() and (target.is_dir() or target.suffix.lower() != ".onnx"):
        raise InputError(f"{target} exists and is not an .onnx file.")
    export_onnx(load_model(arguments.directory, backbone=arguments.backbone), target, unknown=arguments.unknown)
    say(f"Wrote {target}")


def check(arguments: Namespace) -> None:
    """Describe a site's folder and what is wrong with it."""
    from client_app.site.check import check_folder

    for line in check_folder(_path(arguments.folder), domains=arguments.domains):
        print(printable(line))


def report(arguments: Namespace) -> None:
    """Write each run's report.html anew, and for several runs a comparison. Print the paths."""
    from server_app.reports.comparison import write_comparison
    from server_app.reports.report import write_report
    from server_app.runs.directory import RunDirectory
    from server_app.runs.results import results_of
    from server_app.runs.transactions import REPORT

    runs = {name: RunDirectory.open(_path(name)) for name in arguments.directories}
    several, target = len(runs) > 1, _path(arguments.out or "comparison.html")
    if (several or arguments.out) and target.exists() and (target.is_dir() or target.suffix.lower() != ".html"):
        raise InputError(f"{target} exists and is not an .html file.")
    for each in runs.values():
        each.check_log()
        page = target if arguments.out and not several else each.path / REPORT
        try:
            write_report(each, page)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            if not several:
                raise InputError(f"Cannot write {page}: {error.strerror}. Name another file with --out FILE.") from None
            warn(f"Cannot write {page}: {error.strerror}.")
        else:
            print(page)
    if several:
        write_comparison(target, "Comparison", {"": {name: [results_of(each, "")] for name, each in runs.items()}})
        print(target)


def undo(arguments: Namespace) -> None:
    """Take back the last extend, rename, merge or drop, finished or not."""
    from server_app.editing.undo import undo

    undo(_path(arguments.directory))


def classes(arguments: Namespace) -> None:
    """List the model's classes, or change them: rename OLD NEW, merge NAME OTHER ..., drop NAME."""
    from can_flower.storage.model_file import MODEL_FILE, read_model
    from server_app.editing import classes

    path, backbone = _path(arguments.directory), arguments.backbone
    match arguments.change:
        case [] | ["rename", _, _] if backbone:
            raise InputError("Only merge and drop take --backbone.")
        case []:
            for name in read_model(path / MODEL_FILE)[0]["classes"]:
                print(on_one_line(name))
        case ["rename", old, new]:
            classes.rename(path, old, new)
        case ["merge", name, *others] if others:
            classes.merge(path, name, others, backbone)
        case ["drop", name]:
            classes.drop(path, name, backbone)
        case _:
            forms = "rename OLD NEW, merge NAME OTHER ... or drop NAME"
            raise InputError(f"Expected {forms}, not {' '.join(arguments.change)!r}. Quote a name that has spaces.")


def withdraw(arguments: Namespace) -> None:
    """Remove a site's share from a closed-form model whose shares were kept. This cannot be undone."""
    from server_app.editing.withdrawal import withdraw

    withdraw(_path(arguments.directory), arguments.site, arguments.backbone)


def verify(arguments: Namespace) -> None:
    """Check every stored byte of a run, and name what is damaged."""
    from server_app.runs.verification import verify

    verify(_path(arguments.directory))


def sweep(arguments: Namespace) -> None:
    """Run methods × settings × seeds, skipping what is done, and print the table."""
    from server_app.sweeps.file import read_sweep
    from server_app.sweeps.running import carry_out

    overrides = parse_overrides(arguments.overrides, Path.cwd())
    plan = read_sweep(arguments.file, overrides, arguments.preset, arguments.only, arguments.seeds)
    carry_out(plan, _path(arguments.out), arguments.jobs)


def worker(arguments: Namespace) -> None:
    """Stay resident at a deployed site, and do the work of its SuperNode's messages."""
    from client_app.hosting.worker import serve

    serve(_path(arguments.socket))


def methods(arguments: Namespace) -> None:
    """List the methods, what each needs, and what leaves a site."""
    for name, method in METHODS.items():
        print(f"{name:<12} {method.summary}. Needs: {method.needs}. Leaves a site: {method.leaves_a_site}.")


def _path(text: str) -> Path:
    return absolute(text, Path.cwd(), "The path")


def _kit(arguments: Namespace) -> "Kit":
    from server_app.hosting.kits import server_kit

    return server_kit(_path(arguments.federation))


def _runtime(arguments: Namespace) -> "AbstractContextManager[Runtime]":
    if arguments.federation is not None:
        from server_app.runtimes.deployed import runtime_of

        return runtime_of(_kit(arguments))
    from server_app.runtimes import in_process, simulation

    return nullcontext(in_process.open_grid if arguments.runtime == "in-process" else simulation.open_grid)
