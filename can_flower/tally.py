"""Counting right answers, on the server's test images or on those that a site holds out."""

from collections.abc import Mapping
from typing import Self

import torch
from pydantic import BaseModel, NonNegativeInt, model_validator
from torch import Tensor

from can_flower.data.tasks import Cell, Task


class Tally(BaseModel):
    """Each list has an entry for each task so far, and a last one for all of them."""

    counts: list[NonNegativeInt]
    correct: list[NonNegativeInt]
    in_top_k: list[NonNegativeInt]
    correct_in_task: list[NonNegativeInt]
    """Among the classes of the image's task. An image of two tasks counts twice, so the last entry is unused."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        for hits in (self.correct, self.in_top_k, self.correct_in_task):
            if any(right > count for right, count in zip(hits, self.counts, strict=True)):
                raise ValueError("more images are right than there are")
        return self


def tally(logits: Mapping[Cell, Tensor], task: Task, top_k: int) -> Tally:
    """From the logits of each cell that has images."""
    totals = torch.zeros(4, len(task.history) + 1, dtype=torch.long)
    counted = set()
    for index, (cells, names) in enumerate(zip(task.cells, task.history, strict=True)):
        classes = [task.labels[name] for name in names]
        for cell in filter(logits.__contains__, cells):
            rows, label = logits[cell], task.labels[cell[1]]
            best = rows.topk(min(top_k, rows.shape[1])).indices
            hits = (rows.argmax(1) == label, best == label, rows[:, classes].argmax(1) == classes.index(label))
            column = torch.tensor([len(rows), *(int(each.sum()) for each in hits)])
            totals[:, index] += column
            if cell not in counted:
                counted.add(cell)
                totals[:3, -1] += column[:3]
    return Tally(**dict(zip(Tally.model_fields, totals.tolist(), strict=True)))
