"""The exchanges that are no one method's own."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from can_flower import gaussian
from can_flower.config import Settings
from can_flower.data.tasks import Cell, Task
from can_flower.messages import Bundle, Tensors
from can_flower.models.committee import Committee
from can_flower.models.descriptor import DescriptorOptions
from can_flower.protocol.question import MOST_IMAGES, Expected, Layout, Question, checked, like


class End(Question, name="end"):
    """The task's last chance for a site to work on its images, with the final global model. It answers nothing."""


class Moments(Question, name="moments", combined="sum", with_model=False):
    """Sums of features for the Gaussian head, and with an old describer those that follow their drift."""

    descriptor: DescriptorOptions
    classes: int
    width: int
    minimum_count: int
    describer: Bundle
    old_describer: Bundle | None = None

    def layout(self) -> Layout:
        shapes = gaussian.moment_shapes(self.classes, self.width, drift=self.old_describer is not None)
        counts = Expected(shapes["counts"], torch.float64, 0, MOST_IMAGES)
        sums = {name: Expected(shape, gaussian.moment_type(name, self.width)) for name, shape in shapes.items()}
        return sums | {"counts": counts}


class OwnMoments(Moments, name="moments", with_model=False):
    """The same, for a server that keeps each site's share apart."""


class Hits(Question, kind="evaluate", combined="sum", required=False, with_model=False):
    """A model's ``tally`` on the held-out images. The backbone is apart, so that an unchanged one travels once."""

    tasks: int
    blueprint: dict[str, Any]
    scored_backbone: Bundle
    scored_head: Bundle

    def check(self, answer: Tensors) -> Tensors:
        tally = checked(answer, {"tally": Expected((4, self.tasks + 1), torch.int64, 0, MOST_IMAGES)})["tally"]
        if (tally > tally[0]).any():
            raise ValueError("more images are right than there are")
        return answer


def tally(logits: dict[Cell, Tensor], task: Task, top_k: int) -> Tensor:
    """From the logits of each cell that has images, with a column for each task so far and a last one for all.

    The rows count the images, the right answers, those in the top k, and those right among the classes of the
    image's task. An image of two tasks counts twice in that row, so its last column is unused.
    """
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
    return totals


class OwnPredictor(Question, name="predictor", required=False, with_model=False):
    """The weights of a site's own committee, or nothing from a site that has never had images of any task."""

    settings: Settings = Field(exclude=True)  # The envelope has them.
    tasks: int
    classes: int
    gated: bool

    def committee(self, answer: Tensors) -> Committee:
        """One with as many members as the answer has, before it takes the weights."""
        members = len({name.split(".")[1] for name in answer if name.startswith("backbone.")})
        if not 0 < members <= self.tasks:
            raise ValueError(f"its predictor has {members} members after {self.tasks} tasks")
        committee = Committee(self.settings, members, self.gated)
        committee.head.grow(members * (self.classes + 1) if self.gated else self.classes)
        return committee

    def check(self, answer: Tensors) -> Tensors:
        return answer and checked(answer, like(self.committee(answer).state_dict()))
