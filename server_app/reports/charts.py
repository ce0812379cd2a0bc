"""The report's pictures, as data URIs. Users' names stay out of them, in the page's own text."""

import base64
import io
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import zip_longest
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from can_flower.evaluation.metrics import Figures, mean_and_std

MARKERS = {"o": "●", "^": "▲", "s": "■", "D": "◆"}


def _uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _axes(across: str, up: str) -> Axes:
    axes = Figure(figsize=(5.2, 3.1)).add_axes((0.12, 0.16, 0.85, 0.8))
    axes.set(xlabel=across, ylabel=up)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    return axes


def _svg(axes: Axes) -> str:
    output, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(output, format="svg")
    return _uri("svg+xml", output.getvalue())


def accuracy_chart(results: Mapping[str, Any]) -> str:
    axes, rows = _axes("After task", "Accuracy (%)"), results["accuracy"]
    for task in range(len(rows)):
        figures = np.array([row[task] for row in rows[task:]], dtype=float)
        axes.plot(range(task + 1, len(rows) + 1), figures, ".-", alpha=0.6, label=f"Task {task + 1}")
    overall = np.array(results["overall_accuracy"], dtype=float)
    (line,) = axes.plot(range(1, len(rows) + 1), overall, "ko-", linewidth=2.5, label="All so far")
    axes.set_ylim(0, 103)
    axes.legend(handles=axes.lines if len(rows) <= 10 else [line], fontsize=8, ncols=3, frameon=False)
    return _svg(axes)


def history_chart(entries: Sequence[Mapping[str, Any]]) -> str:
    """Plot the accuracy after each of these changes against its date."""
    axes = _axes("", "Accuracy (%)")
    axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    days = date2num([datetime.fromisoformat(each["time"]) for each in entries])
    axes.plot(days, [each["accuracy"] for each in entries], "k.-")
    axes.set(xlim=(days.min() - 1 / 24, days.max() + 1 / 24), ylim=(0, 103))
    return _svg(axes)


def reliability_chart(bins: Sequence[Mapping[str, Any]]) -> str:
    """Plot each bin's accuracy against its confidence, as a dot whose area grows with its images."""
    axes, filled = _axes("Sure (%)", "Right (%)"), [each for each in bins if each["images"]]
    sure, right, images = (np.array([each[key] for each in filled]) for key in ("confidence", "accuracy", "images"))
    axes.plot([0, 100], [0, 100], "--", color="grey", linewidth=1)
    axes.scatter(sure, right, s=8 + 200 * images / images.max(), alpha=0.8, clip_on=False, zorder=3)
    axes.set(xlim=(0, 103), ylim=(0, 103))
    return _svg(axes)


def style_of(index: int) -> tuple[str, str, str]:
    """Return a curve's colour, its marker, and the character that looks like that marker."""
    marker, sign = list(MARKERS.items())[index // 10 % len(MARKERS)]
    return to_hex(f"C{index % 10}"), marker, sign


def comparison_chart(name: str, groups: Sequence[Sequence[Figures]]) -> str:
    """Plot each group of runs' mean curve over the tasks, in a band of one deviation."""
    axes = _axes("After task", name)
    for index, curves in enumerate(groups):
        points = [mean_and_std(figures) for figures in zip_longest(*curves)]
        means = np.array([point.mean if point else np.nan for point in points])
        deviations = np.array([(point.deviation or 0) if point else 0 for point in points])
        (colour, marker, _), tasks = style_of(index), range(1, len(points) + 1)
        axes.plot(tasks, means, color=colour, marker=marker, markersize=4)
        axes.fill_between(tasks, means - deviations, means + deviations, color=colour, alpha=0.15, linewidth=0)
    axes.set_ylim(0, 103)
    return _svg(axes)


def loss_chart(rounds: list[dict[str, Any]]) -> str:
    axes = _axes("Round", "Training loss")
    for task in sorted({line["task"] for line in rounds}):
        points = [(number, line["loss"]) for number, line in enumerate(rounds, start=1) if line["task"] == task]
        axes.plot(*zip(*points, strict=True), ".-", color=f"C{task - 1}", markersize=3)
    return _svg(axes)


def image_strip(pixels: np.ndarray) -> str:
    """Put images (count × size × size × 3) side by side in one PNG."""
    output = io.BytesIO()
    Image.fromarray(np.hstack(list(pixels))).save(output, "PNG")
    return _uri("png", output.getvalue())
