"""The ``evaluate`` command. It imports what it needs when it runs, so that ``--help`` is quick."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from can_flower import load_model
from can_flower.console import on_one_line, warn
from server_app.reports.faults import worst_classes, worst_confusions
from server_app.settings.reading import absolute

CLASSES_SHOWN = 40
CONFUSIONS_SHOWN = 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a run, DIR/tasks/N, or any folder with a model.safetensors")
    parser.add_argument("folder", metavar="FOLDER", help="FOLDER/<class>/, a folder with a test split, or an .npz")
    parser.add_argument("--json", action="store_true", help="print every figure, as JSON")
    parser.add_argument("--domains", action="store_true", help="the folder holds <domain>/<class>/")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--backbone", metavar="FILE.py:FUNCTION", help="for a model on your own backbone")


def evaluate(arguments: Namespace) -> None:
    """Score a model on labelled images: accuracy, each class, confusions and calibration."""
    from server_app.runs.directory import RunDirectory
    from server_app.training.folder_evaluator import describe_unknown, judge_folder

    directory, folder = (absolute(each, Path.cwd(), "The path") for each in (arguments.directory, arguments.folder))
    predictor = load_model(directory, arguments.device, arguments.backbone)
    run = directory.parent.parent if directory.parent.name == "tasks" and directory.name.isdecimal() else directory
    manifest = RunDirectory.open(run).manifest if (run / "manifest.json").is_file() else None
    summary = judge_folder(predictor, folder, manifest.aliases if manifest else {}, domains=arguments.domains)
    # Class folders right at the top, or in the domains, show that no split was there to keep training images out.
    unsplit = any(path.name in summary["confusion"] for path in folder.glob("*/*" if arguments.domains else "*"))
    if unsplit and manifest and folder in (stage.settings.data.path for stage in manifest.stages):
        warn(f"The run was trained on {folder}, so most of these images are not new to the model.")
    if unknown := summary["unknown_classes"]:
        warn(f"Counted apart, since the model lacks them: {describe_unknown(unknown, predictor.classes)}.")
    print(json.dumps(summary, indent=1) if arguments.json else "\n".join(_lines(summary)), flush=True)


def _lines(summary: Mapping[str, Any]) -> Iterator[str]:
    """Names come last on their lines, so that none can push a column out of place."""
    from server_app.runs.results import percent

    classes, confusions, unknown = worst_classes(summary), worst_confusions(summary), summary["unknown_classes"]
    tested = f"{len(summary['confusion']):,} of the model's {len(summary['classes']):,} classes"
    yield f"Accuracy {percent(summary['accuracy'])}% on {summary['images']:,} images, from {tested}."
    sure, error = percent(summary["confidence"]), percent(summary["calibration_error"])
    yield f"Calibration error {error} points. On average the model is {sure}% sure."
    counts = [f"{count:>7,}  {on_one_line(name)}" for name, count in unknown.items()]
    yield from _table("Not scored, since the model lacks the class", " Images  Class", counts, CLASSES_SHOWN)
    pairs = [
        f"{row.images:>7,}{row.share:>12.1f}  {on_one_line(row.true)} -> {on_one_line(row.predicted)}"
        for row in confusions
    ]
    yield from _table("Worst confusions", " Images  % of class  Class -> taken for", pairs, CONFUSIONS_SHOWN)
    rows = [
        f"{row.images:>7,}{percent(row.recall):>10}{percent(row.precision):>13}  {on_one_line(row.name)}"
        for row in classes
    ]
    yield from _table("Classes, worst first", " Images  Recall %  Precision %  Class", rows, CLASSES_SHOWN)


def _table(title: str, headings: str, rows: Sequence[str], shown: int) -> Iterator[str]:
    if rows:
        yield from ("", title, headings, *rows[:shown])
    if len(rows) > shown:
        yield f"{len(rows) - shown:,} more in --json."
