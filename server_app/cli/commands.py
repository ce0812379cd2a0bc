"""The commands that train, use and change a model. Each imports what it needs, so that ``--help`` is quick."""

import errno
import json
import sys
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import click
from typer import Argument, Option, Typer
from typer.core import TyperCommand

from can_flower import load_model
from can_flower.console import on_one_line, printable, say, warn
from can_flower.errors import InputError

if TYPE_CHECKING:
    from can_flower.hosting.kit import Kit
    from server_app.training.actions import Runtime


class ListOptions(TyperCommand):
    """A command whose list options take every word up to the next option, as in ``--seeds 0 1 2``."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        lists = {flag for each in self.params if each.multiple for flag in each.opts}
        words: list[str] = []
        flag = None
        for word in args:
            if word.startswith("-"):
                flag = word if word in lists else None
            elif flag and words[-1] != flag:
                words.append(flag)
            words.append(word)
        return super().parse_args(ctx, words)


class RuntimeName(StrEnum):
    RAY = "ray"
    IN_PROCESS = "in-process"


Directory = Annotated[str, Argument(metavar="DIR")]
Overrides = Annotated[list[str] | None, Argument(metavar="[key=value]...")]
Simulation = Annotated[
    RuntimeName | None, Option(help="The simulation's runtime; by default ray, or in-process for closed-form.")
]
Federation = Annotated[str | None, Option(metavar="KIT", help="The server's kit, to work with its deployed sites.")]
Backbone = Annotated[str | None, Option(metavar="FILE.py:FUNCTION", help="For a model on your own backbone.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
Unknown = Annotated[bool, Option("--unknown", help="Also tell whether a picture is like no class.")]
Domains = Annotated[bool, Option("--domains", help="The folder holds <domain>/<class>/.")]
AsJson = Annotated[bool, Option("--json", help="Print everything, as JSON.")]

app = Typer()


@app.command()
def run(
    config: Annotated[str, Argument()] = "demo",
    overrides: Overrides = None,
    out: Annotated[str | None, Option(metavar="DIR", help="The run directory; by default a new one in runs/.")] = None,
    runtime: Simulation = None,
    federation: Federation = None,
) -> None:
    """Train, in a new run directory.

    CONFIG is a YAML file or a preset's name.
    """
    from server_app.settings.reading import load_settings

    kit, overrides = _kit(runtime, federation), overrides or []
    if "=" in config and not Path(config).is_file():
        config, overrides = "demo", [config, *overrides]
    if kit:
        from server_app.runtimes.deployed import settings_for

        settings = settings_for(kit, config, overrides, Path.cwd())
    else:
        settings = load_settings(config, overrides, Path.cwd())
    from server_app.training import actions

    path = full_path(out) if out else actions.fresh_directory(Path.cwd(), settings)
    with _runtime(runtime, kit, path) as chosen:
        actions.run(settings, path, chosen)


@app.command()
def resume(
    directory: Directory, overrides: Overrides = None, runtime: Simulation = None, federation: Federation = None
) -> None:
    """Finish an interrupted run."""
    from server_app.settings.reading import parse_overrides
    from server_app.training import actions

    layer = parse_overrides(overrides or [], Path.cwd())
    with _runtime(runtime, _kit(runtime, federation), full_path(directory)) as chosen:
        actions.resume(full_path(directory), layer, chosen)


@app.command()
def extend(
    directory: Directory, overrides: Overrides = None, runtime: Simulation = None, federation: Federation = None
) -> None:
    """Make a finished run agree with the folders: new pictures, corrected labels and erasures.

    With nothing to do it changes nothing. With model.name=NEW, closed-form sums all pictures again under that backbone.
    """
    from server_app.settings.reading import parse_overrides
    from server_app.training import actions

    layer = parse_overrides(overrides or [], Path.cwd())
    if kit := _kit(runtime, federation):
        from server_app.runtimes.deployed import site_count

        layer = site_count(kit) | layer
    with _runtime(runtime, kit, full_path(directory)) as chosen:
        actions.extend(full_path(directory), layer, chosen)


@app.command()
def predict(
    directory: Directory,
    images: Annotated[list[str], Argument(metavar="IMAGE_OR_FOLDER...")],
    top: Annotated[int, Option(metavar="K", help="A row for each of the K likeliest classes.")] = 1,
    unknown: Unknown = False,
    device: Device = "cpu",
    backbone: Backbone = None,
) -> None:
    """Classify pictures, and print CSV.

    DIR is a run or a site's kit. Many pictures that are unlike the model's own get a warning.
    """
    from server_app.reports.predictions import write_predictions

    places = [Path(place).expanduser() for place in images]
    write_predictions(load_model(directory, device, backbone), places, sys.stdout, top, unknown)


@app.command()
def export(
    directory: Directory,
    onnx: Annotated[str, Option(metavar="FILE", help="The file to write.")],
    unknown: Unknown = False,
    backbone: Backbone = None,
) -> None:
    """Write the model as ONNX, with its preprocessing and class names."""
    from can_flower.models.export import export_onnx

    target = full_path(onnx)
    _require_replaceable(target, ".onnx")
    files = export_onnx(load_model(directory, backbone=backbone), target, unknown=unknown)
    say(f"Wrote {' and '.join(map(str, files))}")


@app.command()
def evaluate(
    directory: Directory,
    folder: Annotated[str | None, Argument()] = None,
    overrides: Overrides = None,
    federation: Federation = None,
    as_json: AsJson = False,
    domains: Domains = False,
    device: Device = "cpu",
    backbone: Backbone = None,
) -> None:
    """Score a model on labelled images: accuracy, each class, confusions and calibration.

    DIR is a run, a run's tasks/N, a site's kit, or any folder with a model.safetensors.
    FOLDER holds <class>/ folders or a test split, or is an .npz file. Settings such as data.label say how to read it.
    With --federation in place of FOLDER, the sites score the model on their own test pictures.
    """
    from server_app.reports.evaluation import text_lines

    if kit := _kit(None, federation):
        if domains or device != "cpu" or (folder and "=" not in folder):
            raise InputError("--federation takes no FOLDER, --domains or --device, since the sites score the model.")
        words = filter(None, [folder, *(overrides or []), backbone and f"model.name={backbone}"])
        summary = _scored_at_sites(full_path(directory), list(words), kit)
    elif folder:
        summary = _scored_here(
            full_path(directory), full_path(folder), _data_settings(overrides, domains), device, backbone
        )
    else:
        raise InputError("evaluate needs a FOLDER of labelled images, or --federation KIT.")
    print(json.dumps(summary, indent=1) if as_json else "\n".join(text_lines(summary)), flush=True)


def _scored_at_sites(path: Path, overrides: list[str], kit: "Kit") -> dict[str, Any]:
    from server_app.runtimes.deployed import runtime_of, site_count
    from server_app.settings.reading import parse_overrides
    from server_app.training.site_evaluation import evaluate_at_sites

    with runtime_of(kit) as runtime:
        return evaluate_at_sites(path, site_count(kit) | parse_overrides(overrides, Path.cwd()), runtime)


def _scored_here(path: Path, images: Path, own: dict[str, Any], device: str, backbone: str | None) -> dict[str, Any]:
    from server_app.runs.directory import RunDirectory
    from server_app.runs.editions import edition_in
    from server_app.training.folder_evaluator import describe_unknown, judge_folder

    predictor = load_model(path, device, backbone)
    root = path.parent.parent if path.parent.name == "tasks" and path.name.isdecimal() else path
    manifest = RunDirectory.open(root).manifest if (root / "manifest.json").is_file() else None
    edition = edition_in(root if manifest else path)
    summary = judge_folder(predictor, images, edition, own)
    # Class folders right at the top, or in the domains, show that no split was there to keep training images out.
    unsplit = any(each.name in summary["confusion"] for each in images.glob("*/*" if own.get("domains") else "*"))
    if unsplit and manifest and images in (stage.settings.data.path for stage in manifest.stages):
        warn(f"The run was trained on {images}, so most of these images are not new to the model.")
    if unknown := summary["unknown_classes"]:
        warn(f"Counted apart, since the model lacks them: {describe_unknown(unknown, predictor.classes)}.")
    return summary


@app.command()
def check(folder: str, overrides: Overrides = None, domains: Domains = False) -> None:
    """Describe a site's folder and what is wrong with it.

    It takes the data.* settings that say how to read the folder, such as data.label.
    """
    from client_app.site.check import check_folder

    for line in check_folder(full_path(folder), **_data_settings(overrides, domains)):
        print(printable(line))


@app.command()
def report(
    directories: Annotated[list[str], Argument(metavar="DIR...")],
    out: Annotated[str | None, Option(metavar="FILE", help="One run's report, or the comparison of several.")] = None,
) -> None:
    """Write each run's report.html anew, and for several runs a comparison. Print the paths."""
    from server_app.reports.comparison import write_comparison
    from server_app.reports.report import write_report
    from server_app.runs.directory import RunDirectory
    from server_app.runs.results import results_of
    from server_app.runs.transactions import REPORT

    runs = {name: RunDirectory.open(full_path(name)) for name in directories}
    several, target = len(runs) > 1, full_path(out or "comparison.html")
    if several or out:
        _require_replaceable(target, ".html")
    for each in runs.values():
        each.check_log()
        page = target if out and not several else each.path / REPORT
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


@app.command(cls=ListOptions)
def sweep(
    file: str,
    out: Annotated[str, Option(metavar="DIR", help="The directory for the runs and the tables.")],
    overrides: Overrides = None,
    preset: Annotated[str | None, Option(metavar="CONFIG", help="Run on this in place of the file's base.")] = None,
    only: Annotated[list[str] | None, Option(metavar="LABEL...", help="These methods or settings alone.")] = None,
    seeds: Annotated[list[int] | None, Option(metavar="SEED...", help="In place of the file's seeds.")] = None,
    jobs: Annotated[int | None, Option(metavar="N", help="Runs at once; by default one per GPU, or per core.")] = None,
) -> None:
    """Run methods × settings × seeds, skipping what is done, and print the table.

    FILE is a sweep file, or the name of one of ours.
    """
    from server_app.settings.reading import parse_overrides
    from server_app.sweeps.file import read_sweep
    from server_app.sweeps.running import run_sweep

    layer = parse_overrides(overrides or [], Path.cwd())
    run_sweep(read_sweep(file, layer, preset, only or (), seeds), full_path(out), jobs)


@app.command(context_settings={"ignore_unknown_options": True})  # A class may be named -1.
def classes(
    directory: Directory,
    change: Annotated[list[str] | None, Argument()] = None,
    backbone: Backbone = None,
) -> None:
    """List the model's classes, or change them: rename OLD NEW, merge NAME OTHER ..., drop NAME."""
    from can_flower.storage.edition import MODEL_FILE
    from can_flower.storage.model_file import read_model
    from server_app.editing import classes

    path, words = full_path(directory), change or []
    match words:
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
            raise InputError(f"Expected {forms}, not {' '.join(words)!r}. Quote a name that has spaces.")


@app.command()
def withdraw(directory: Directory, site: str, backbone: Backbone = None) -> None:
    """Remove a site's share from a closed-form model. This cannot be undone.

    It is for a simulated run, or one with method.keep_shares. A deployed site can `leave` any other.
    """
    from server_app.editing.withdrawal import withdraw

    withdraw(full_path(directory), site, backbone)


@app.command()
def undo(directory: Directory) -> None:
    """Take back the last extend, rename, merge or drop, finished or not."""
    from server_app.editing.edits import undo

    undo(full_path(directory))


@app.command()
def verify(directory: Directory) -> None:
    """Check every stored byte of a run, and name what is damaged."""
    from server_app.runs.verification import verify

    verify(full_path(directory))


@app.command()
def methods() -> None:
    """List the methods, what each needs, and what leaves a site."""
    from can_flower.methods.table import METHODS

    for name, method in METHODS.items():
        print(f"{name:<12} {method.summary}. Needs: {method.needs}. Leaves a site: {method.leaves_a_site}.")


def full_path(text: str) -> Path:
    """Return a path from the command line as an absolute one."""
    from server_app.settings.paths import absolute

    return absolute(text, Path.cwd(), "The path")


def _require_replaceable(target: Path, suffix: str) -> None:
    if target.exists() and (target.is_dir() or target.suffix.lower() != suffix):
        raise InputError(f"{target} exists and is not an {suffix} file.")


def _kit(runtime: RuntimeName | None, federation: str | None) -> "Kit | None":
    """Open the kit that ``--federation`` names, if it names one."""
    if federation is None:
        return None
    if runtime:
        raise InputError("--runtime is for a simulation, and cannot go with --federation.")
    from server_app.hosting.kits import server_kit

    return server_kit(full_path(federation))


def _runtime(name: RuntimeName | None, kit: "Kit | None", run: Path) -> "AbstractContextManager[Runtime]":
    """Import only the chosen runtime, and return the block in which it may be used."""
    if kit:
        from server_app.runtimes.deployed import delivering

        return delivering(kit, run)
    if name == RuntimeName.IN_PROCESS:
        from server_app.runtimes import in_process

        return nullcontext(in_process.open_grid)
    from server_app.runtimes import automatic, simulation

    return nullcontext((simulation if name else automatic).open_grid)


def _data_settings(overrides: list[str] | None, domains: bool) -> dict[str, Any]:
    """Return the settings that say how to read a folder, without their prefix."""
    from server_app.settings.reading import parse_overrides

    layer = parse_overrides(overrides or [], Path.cwd())
    for key in sorted(key for key in layer if not key.startswith("data.") or key in ("data.path", "data.source"))[:1]:
        raise InputError(f"{key} has no effect here. Give only settings that say how to read the folder.")
    return {key.removeprefix("data."): value for key, value in layer.items()} | ({"domains": True} if domains else {})
