"""A run's dated changes, for ``history`` and for the report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from can_flower.console import on_one_line
from server_app.runs import migrations
from server_app.runs.directory import RunDirectory
from server_app.runs.results import percent

COUNTS = ("added", "corrected", "erased", "waiting")


def entries_of(run: RunDirectory) -> list[dict[str, Any]]:
    """Return the run's changes, oldest first."""
    return [change.model_dump(exclude={"stage"}) for change in migrations.whole_history(run.manifest, run.checkpoint)]


def text_lines(entries: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield what `history` prints. Names come last on their lines, so that none can push a column out of place."""
    yield f"{'Time':<27}{'Kind':<9}{''.join(f'{name.title():>10}' for name in COUNTS)}{'Accuracy':>10}"
    for entry in entries:
        counts = "".join(f"{'n/a' if entry[name] is None else format(entry[name], ','):>10}" for name in COUNTS)
        about = on_one_line(", ".join(entry["about"]))
        time, accuracy = entry["time"] or "n/a", percent(entry["accuracy"])
        yield f"{time:<27}{entry['kind']:<9}{counts}{accuracy:>10}  {about}".rstrip()
