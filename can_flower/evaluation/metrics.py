"""Accuracy and forgetting, in percent. ``None`` stands for a figure with no images behind it."""

from collections.abc import Sequence
from itertools import compress
from statistics import fmean, stdev
from typing import NamedTuple

Figures = Sequence[float | None]


def accuracy(correct: Sequence[int], counts: Sequence[int], classes: Sequence[int]) -> float | None:
    """Accuracy over the images of some classes, from counts by class (CAN, Eq. 10)."""
    total = sum(counts[index] for index in classes)
    return 100 * sum(correct[index] for index in classes) / total if total else None


def mean(figures: Figures) -> float | None:
    """The mean, if there are figures and none is absent."""
    present = [figure for figure in figures if figure is not None]
    return fmean(present) if present and len(present) == len(figures) else None


def task_forgetting(history: Figures) -> float | None:
    """A task's best earlier accuracy minus its last (CAN, Eq. 11)."""
    earlier = [figure for figure in history[:-1] if figure is not None]
    return max(earlier) - history[-1] if earlier and history[-1] is not None else None


def forgetting(rows: Sequence[Figures], tested: Sequence[Sequence[object]] = ()) -> float | None:
    """Mean forgetting over all tasks but the last (CAN, Eq. 12). Row t has tasks 0..t after task t.

    ``tested`` tells each figure's test images apart. One on other images than the last row's does not count.
    """

    def history(task: int) -> Figures:
        same = [not tested or tested[after][task] == tested[-1][task] for after in range(task, len(rows))]
        return [row[task] for row in compress(rows[task:], same)]

    return mean([task_forgetting(history(task)) for task in range(len(rows) - 1)])


class MeanAndStd(NamedTuple):
    """A figure over several runs. It prints as mean ± standard deviation."""

    mean: float
    deviation: float | None
    """The sample deviation, which one figure does not have."""
    runs: int

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.deviation is None else f" ± {self.deviation:.1f}")


def mean_and_std(figures: Figures) -> MeanAndStd | None:
    """Return the mean and the sample standard deviation of the figures that are present."""
    present = [figure for figure in figures if figure is not None]
    return MeanAndStd(fmean(present), stdev(present) if len(present) > 1 else None, len(present)) if present else None
