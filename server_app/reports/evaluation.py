"""A model's evaluation by class: its tables, worst first, for the HTML report and as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from can_flower.console import on_one_line
from server_app.runs.results import percent

CLASSES_SHOWN = 40
CONFUSIONS_SHOWN = 10


class ClassRow(NamedTuple):
    name: str
    images: int
    recall: float | None
    precision: float | None


class Confusion(NamedTuple):
    true: str
    predicted: str
    images: int
    percent: float
    """Of the true class's images."""


def worst_classes(summary: Mapping[str, Any]) -> list[ClassRow]:
    """Sort the classes by recall, then precision. One without images comes last, if anything was taken for it."""
    rows = [ClassRow(name, row["images"], row["recall"], row["precision"]) for name, row in summary["classes"].items()]
    shown = [row for row in rows if row.images or row.precision is not None]
    return sorted(shown, key=lambda row: (not row.images, row.recall or 0, row.precision or 0, -row.images))


def worst_confusions(summary: Mapping[str, Any]) -> list[Confusion]:
    """Sort the confusions by their number of images, then by their percentage of the class."""
    confusions = [
        Confusion(true, predicted, images, 100 * images / summary["classes"][true]["images"])
        for true, row in summary["confusion"].items()
        for predicted, images in row.items()
        if predicted != true
    ]
    return sorted(confusions, key=lambda each: (-each.images, -each.percent))


def text_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield what `evaluate` prints. Names come last on their lines, so that none can push a column out of place."""
    classes, confusions, unknown = worst_classes(summary), worst_confusions(summary), summary["unknown_classes"]
    tested = f"{len(summary['confusion']):,} of the model's {len(summary['classes']):,} classes"
    yield f"Accuracy {percent(summary['accuracy'])}% on {summary['images']:,} images, from {tested}."
    sure, error = percent(summary["confidence"]), percent(summary["calibration_error"])
    yield f"Calibration error {error} points. On average the model is {sure}% sure."
    counts = [f"{count:>7,}  {on_one_line(name)}" for name, count in unknown.items()]
    yield from _table("Not scored, since the model lacks the class", " Images  Class", counts, CLASSES_SHOWN)
    pairs = [
        f"{row.images:>7,}{row.percent:>12.1f}  {on_one_line(row.true)} -> {on_one_line(row.predicted)}"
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
