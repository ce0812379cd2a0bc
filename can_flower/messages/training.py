"""The exchanges of methods that train: a round, the end of a task, and a site's own predictor."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, ClassVar

import torch
from pydantic import BaseModel, Field

from can_flower.config import Settings
from can_flower.errors import UPGRADE_STEP, LayoutError, NotFiniteError
from can_flower.messages import (
    ANSWER,
    COMPANION,
    LARGEST,
    MODEL,
    MOST_IMAGES,
    Bundle,
    Payload,
    Tensors,
    head_and_backbone,
)
from can_flower.messages.envelope import ImageCount
from can_flower.messages.exchange import Combine, Exchange, Expected, Layout, Reveals, checked, like
from can_flower.models.committee import Committee

REPORT = "model/report"
"""The part of a masked reply that has the image count and the loss."""


@dataclass(frozen=True)
class Update:
    """What one site has trained in a round, or under masks the mean of what so many ``sites`` have."""

    weights: Tensors
    examples: int
    loss: float
    parts: Mapping[str, Tensors] = field(default_factory=dict)
    """The ``COMPANION`` and the ``ANSWER``, where the round has them."""
    sites: int = 1

    @property
    def answer(self) -> Tensors:
        """The tensors of the round's ``layout``. Of several sites, their sum."""
        return self.parts[ANSWER]


class Report(BaseModel, strict=True):
    """The figures in a site's reply to a round."""

    examples: ImageCount
    loss: Annotated[float, Field(ge=-LARGEST, le=LARGEST)]


class Train(Exchange):
    """The site's weights after a round of training, its image count and its loss.

    A subclass's ``layout`` declares what a reply has besides the weights.
    """

    name = "train"
    combine: ClassVar[Combine] = "mean"
    reveals = Reveals.WEIGHTS
    with_model = False
    teaches = True
    kind = "train"
    may_be_late: ClassVar[bool] = True
    """Whether a reply still means something in a later round."""

    settings: Settings = Field(exclude=True)
    model: Bundle
    companion: Bundle | None = Field(default=None, exclude=True, alias=COMPANION)

    def reply(self, answer: Payload) -> Payload:
        """Leave out a frozen backbone, which the server has. The weights are for the server to check."""
        undeclared = (answer.values.keys() - Report.model_fields) | (answer.bundles.keys() - {MODEL, COMPANION, ANSWER})
        if undeclared:
            raise LayoutError(f"a round's reply holds {min(undeclared)!r}, which is not declared. {UPGRADE_STEP}")
        self.check(answer.bundles[ANSWER].tensors() if ANSWER in answer.bundles else {})
        if not self.settings.model.frozen:
            return answer
        head, _ = head_and_backbone(answer.bundles[MODEL])
        return answer | Payload(bundles={MODEL: head})

    def read(self, reply: Payload) -> Update:
        parts = {name: checked(reply.bundles[name].tensors(), layout) for name, layout in self._trained.items()}
        if answer := self.check(reply.bundles[ANSWER].tensors() if ANSWER in reply.bundles else {}):
            parts[ANSWER] = answer
        if isinstance(loss := reply.values.get("loss"), float) and not math.isfinite(loss):
            raise NotFiniteError("its loss is NaN or infinity")
        report = Report.model_validate(reply.values)
        return Update(self._whole(parts.pop(MODEL)), report.examples, report.loss, parts)

    def summed_layouts(self) -> dict[str, Layout]:
        report = {"examples": Expected((), torch.int64, 1, MOST_IMAGES), "loss": Expected((), torch.float64)}
        answer = {ANSWER: layout} if (layout := self.layout()) else {}
        return self._trained | answer | {REPORT: report}

    def summands(self, reply: Payload) -> dict[str, tuple[Tensors, int]]:
        """The weights count by ``federation.weighting``, and the loss by images."""
        examples = reply.values["examples"]
        weight = examples if self._by_images else 1
        parts = {name: (each.tensors(), 1 if name == ANSWER else weight) for name, each in reply.bundles.items()}
        report = {"examples": torch.tensor(1), "loss": torch.tensor(reply.values["loss"], dtype=torch.float64)}
        return parts | {REPORT: (report, examples)}

    def read_sum(self, total: Callable[[str, int], Tensors], sites: int) -> Update:
        report = total(REPORT, 1)
        examples = int(report["examples"])
        parts = {name: total(name, examples if self._by_images else sites) for name in self._trained}
        if self.layout():
            parts[ANSWER] = total(ANSWER, 1)
        return Update(self._whole(parts.pop(MODEL)), examples, float(report["loss"]) / examples, parts, sites)

    @property
    def _by_images(self) -> bool:
        return self.settings.federation.weighting == "images"

    @cached_property
    def _trained(self) -> dict[str, Layout]:
        """The layouts of what a site trains: the model without a frozen backbone, and the companion."""
        model = head_and_backbone(self.model)[0] if self.settings.model.frozen else self.model
        sent = {MODEL: model, COMPANION: self.companion}
        return {name: like(bundle.tensors()) for name, bundle in sent.items() if bundle}

    def _whole(self, trained: Tensors) -> Tensors:
        return self.model.tensors() | trained if self.settings.model.frozen else trained


class OwnUpdate(Train):
    """A round in which the server needs each site's own model."""

    combine = None


class End(Exchange):
    """A site's last chance to work on a task's images, with the final global model. The answer is empty."""

    name = "end"
    combine = None
    reveals = Reveals.NOTHING


class OwnPredictor(Exchange):
    """The weights of a site's own committee, or nothing from a site that has never had images of any task."""

    name = "predictor"
    combine = None
    reveals = Reveals.WEIGHTS
    required = False
    with_model = False
    gated: ClassVar[bool] = False
    """Whether a gate weighs each member's answer."""

    settings: Settings = Field(exclude=True)
    tasks: int
    classes: int

    def committee(self, answer: Tensors) -> Committee:
        """Return a committee with as many members as the answer has, before it takes the weights."""
        members = len({name.split(".")[1] for name in answer if name.startswith("backbone.")})
        if not 0 < members <= self.tasks:
            raise LayoutError(f"its predictor has {members} members after {self.tasks} tasks")
        committee = Committee(self.settings, members, self.gated)
        committee.head.grow(members * (self.classes + 1) if self.gated else self.classes)
        return committee

    def check(self, answer: Tensors) -> Tensors:
        return answer and checked(answer, like(self.committee(answer).state_dict()))


class GatedPredictor(OwnPredictor):
    """The weights of a site's own committee, with its gates."""

    gated = True
