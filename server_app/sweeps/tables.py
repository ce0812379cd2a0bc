"""A sweep's figures as mean ± deviation, in Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from can_flower.evaluation.metrics import MeanAndStd, mean_and_std
from server_app.reports.predictions import as_text
from server_app.runs.results import figures_of
from server_app.sweeps.file import HEADINGS, Sweep

Results = Mapping[Path, dict[str, Any]]
BY_TASK = ("overall_accuracy", "first_task_accuracy")
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " "}
LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"} | {sign: f"{{{sign}}}" for sign in "[]*"}
LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "±": r"$\pm$", "β": r"$\beta$", "λ": r"$\lambda$", "τ": r"$\tau$"}


class Column(NamedTuple):
    setting: str
    figure: str
    task: int | None
    """From 1, for a figure that each task has."""


class Entry(NamedTuple):
    measured: MeanAndStd | None
    published: float | None
    planned: int
    """How many runs it should have. None are planned where the method refuses the setting."""

    def __str__(self) -> str:
        text = str(self.measured or "") if self.planned else "n/a"
        if self.measured and self.measured.runs < self.planned:
            text += f" ({self.measured.runs} of {self.planned} runs)"
        return text if self.published is None else f"{text} [{self.published:.2f}]".lstrip()


class Table(NamedTuple):
    title: str
    note: str
    columns: list[Column]
    rows: dict[str, list[Entry]]
    transposed: bool
    """Whether it is printed with a column for each method, since a grid has too many settings to go across."""

    def cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        """Return the cells as text, under headings that leave out what all columns share."""
        several = len({column.figure for column in self.columns}) > 1
        headings = []
        for column in self.columns:
            figure = f"{HEADINGS[column.figure]} {column.task or ''}".rstrip()
            parts = [column.setting, figure if several or column.task or not column.setting else ""]
            headings.append(": ".join(filter(None, parts)))
        lines = [["Setting" if self.transposed else "Method", *headings]]
        lines += [[method, *map(str, entries)] for method, entries in self.rows.items()]
        return [list(map(escape, line)) for line in (zip(*lines, strict=True) if self.transposed else lines)]


def runs_by_cell(sweep: Sweep, results: Results) -> dict[tuple[str, str], list[dict[str, Any]]]:
    """Return the finished runs of each method and setting."""
    runs: dict[tuple[str, str], list[dict[str, Any]]] = {cell: [] for cell in product(sweep.methods, sweep.settings)}
    for trial in sweep.trials:
        if run := results.get(trial.folder):
            runs[trial.method, trial.setting].append(run)
    return runs


def figure_of(run: Mapping[str, Any], column: Column) -> float | None:
    figure = figures_of(run)[column.figure]
    return _at(figure, column.task) if column.task else figure


def tabulate(sweep: Sweep, results: Results) -> Table:
    """Make the table of a sweep's finished runs, with the published figures that apply."""
    runs = runs_by_cell(sweep, results)
    seeds = sorted({trial.settings.seed for trial in sweep.trials})
    columns = []
    for setting, figure in product(sweep.settings, sweep.file.figures):
        tasks = max((len(run["accuracy"]) for method in sweep.methods for run in runs[method, setting]), default=1)
        columns += [Column(setting, figure, task) for task in (range(1, tasks + 1) if figure in BY_TASK else [None])]
    rows: dict[str, list[Entry]] = {method: [] for method in sweep.methods}
    for method, column in product(sweep.methods, columns):
        measured = mean_and_std([figure_of(run, column) for run in runs[method, column.setting]])
        planned = 0 if (method, column.setting) in sweep.refused else len(seeds)
        rows[method].append(Entry(measured, _published(sweep, method, column), planned))
    listed = ", ".join(map(str, seeds))
    notes = [f"Mean ± sample deviation over the seeds {listed}." if len(seeds) > 1 else f"Seed {listed} alone."]
    if len(sweep.file.figures) == 1 and not any(column.task or not column.setting for column in columns):
        notes.insert(0, f"{HEADINGS[sweep.file.figures[0]]}.")
    if any(entry.published is not None for entries in rows.values() for entry in entries):
        notes.append("Figures in brackets are published, not measured here.")
    elif sweep.file.published and not sweep.as_published:
        notes.append("The settings are not the paper's, so its figures are left out.")
    return Table(sweep.file.title, " ".join([*notes, sweep.file.note]).strip(), columns, rows, bool(sweep.file.grid))


def as_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        """Escape Markdown's signs. Brackets are left alone unless a link's target follows them."""
        return re.sub(r"[\\`*_<>&|~#$]|(?<=\])[(\[:]", lambda found: f"\\{found[0]}", " ".join(text.split()))

    headings, *lines = table.cells(escape)
    rows = [f"| {' | '.join(line)} |" for line in (headings, ["---"] * len(headings), *lines)]
    return "\n".join([f"# {escape(table.title)}", "", *rows, "", escape(table.note), ""])


def as_latex(table: Table) -> str:
    def escape(text: str) -> str:
        return text.translate(str.maketrans(LATEX))

    headings, *lines = (" & ".join(line) + r" \\" for line in table.cells(escape))
    start = [r"\begin{table}", rf"\caption{{{escape(f'{table.title}. {table.note}')}}}"]
    width = len(table.rows if table.transposed else table.columns)
    body = [rf"\begin{{tabular}}{{l{'r' * width}}}", r"\hline", headings, r"\hline", *lines, r"\hline"]
    return "\n".join([*start, *body, r"\end{tabular}", r"\end{table}", ""])


def as_csv(table: Table) -> str:
    """Return a line of CSV for each figure, unrounded."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(["method", "setting", "figure", "task", "mean", "deviation", "runs", "published"])
    for method, entries in table.rows.items():
        for column, entry in zip(table.columns, entries, strict=True):
            where = [as_text(method), as_text(column.setting), column.figure, column.task]
            writer.writerow([*where, *(entry.measured or (None, None, 0)), entry.published])
    return output.getvalue()


def _published(sweep: Sweep, method: str, column: Column) -> float | None:
    row = sweep.file.published.get(column.figure, {}).get(method)
    if not (row and sweep.as_published):
        return None
    entry = row[list(sweep.file.settings).index(column.setting)]
    if isinstance(entry, list):
        return _at(entry, column.task) if column.task else None
    return None if column.task else entry


def _at(values: list[float | None], task: int) -> float | None:
    return values[task - 1] if task <= len(values) else None
