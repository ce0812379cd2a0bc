"""The exchanges that are no one method's own."""

from typing import Literal

import torch
from pydantic import Field

from can_flower.config import Settings
from can_flower.head import gaussian
from can_flower.messages import Bundle, Tensors
from can_flower.messages.exchange import MOST_IMAGES, Expected, Layout, Question, checked, like
from can_flower.models.committee import Committee
from can_flower.models.descriptor import DescriptorOptions

Part = Literal["all", "fitted", "aside"]
"""Of a site's images of a task: those that are set aside to calibrate the head before they enter it, or the rest."""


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
    part: Part = "all"
    set_aside: float = 0

    def layout(self) -> Layout:
        shapes = gaussian.moment_shapes(self.classes, self.width, drift=self.old_describer is not None)
        counts = Expected(shapes["counts"], torch.float64, 0, MOST_IMAGES)
        sums = {name: Expected(shape, gaussian.moment_type(name, self.width)) for name, shape in shapes.items()}
        return sums | {"counts": counts}


class OwnMoments(Moments, name="moments", with_model=False):
    """The same, for a server that keeps each site's share apart."""


class LabelCheck(Moments, name="label_check", required=False, with_model=False):
    """The same of only ``width`` features, taken at even steps, by which the defence compares the sites' classes."""


class NoisyMoments(Moments, name="moments", combined="sum", with_model=False):
    """The same in a private run, where a count may be below zero."""

    def layout(self) -> Layout:
        return {name: Expected(each.shape, torch.float64) for name, each in super().layout().items()}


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
