"""Several runs on one page that opens offline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from can_flower.evaluation.metrics import mean_and_std
from can_flower.storage.files import write_atomically
from server_app.reports import charts, templates
from server_app.reports.report import render
from server_app.runs.results import figures_of

Runs = Mapping[str, list[dict[str, Any]]]
"""By label, the results of one run or of several seeds."""

CURVES = {"overall_accuracy": "Accuracy on all so far (%)", "first_task_accuracy": "Accuracy on the first task (%)"}
COLUMNS = ("final_accuracy", "average_accuracy", "forgetting", "seconds", "megabytes")


def write_comparison(path: Path, title: str, sections: Mapping[str, Runs]) -> None:
    """Write a page with charts and a table for each section, under its heading."""
    shown = [(heading, *_section(runs)) for heading, runs in sections.items() if runs]
    write_atomically(path, render(templates.COMPARISON, name=title, sections=shown), durable=False)


def _section(runs: Runs) -> tuple[dict[str, str], list[tuple[Any, ...]]]:
    """Return a section's charts, and a row for each label."""
    groups = [list(map(figures_of, each)) for each in runs.values()]
    curves = {name: [[run[key] for run in each] for each in groups] for key, name in CURVES.items()}
    cells = [[*(mean_and_std([run[key] for run in each]) for key in COLUMNS), len(each)] for each in groups]
    rows = [(label, charts.style_of(index), cells[index]) for index, label in enumerate(runs)]
    scored = any(figure is not None for each in groups for run in each for figure in run["first_task_accuracy"])
    return {name: charts.comparison_chart(name, each) for name, each in curves.items() if scored}, rows
