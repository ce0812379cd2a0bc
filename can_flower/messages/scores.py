"""The exchanges in which sites try a finished model on images that it was not fitted on."""

import math
from typing import Any, Self

import torch

from can_flower.config import Settings
from can_flower.data.tasks import Task
from can_flower.evaluation import calibration, classification
from can_flower.messages import Bundle, Tensors
from can_flower.messages.exchange import MOST_IMAGES, Expected, Layout, Question
from can_flower.models.classifier import Classifier
from can_flower.models.committee import assemble

MOST_CLASSES_CONFUSED = 1000
"""Beyond them a site sends no confusion matrix, which would have over 8 MB."""


class AboutModel(Question):
    """The ``describer`` is the model without classes. It is apart, so that an unchanged backbone travels once."""

    tasks: int
    classes: int
    blueprint: dict[str, Any]
    describer: Bundle
    scored_head: Bundle

    @classmethod
    def about(cls, model: Classifier, task: Task, **fields: Any) -> Self:
        head, backbone = model.head.state_dict(prefix="head."), model.backbone.state_dict(prefix="backbone.")
        empty = {f"head.{name}": each[:0] for name, each in model.head.named_parameters()}
        parts = {"describer": Bundle.of(backbone | empty), "scored_head": Bundle.of(head)}
        return cls(tasks=task.index + 1, classes=len(task.names), blueprint=model.blueprint, **parts, **fields)

    def model(self, settings: Settings) -> Classifier:
        return assemble(settings, self.blueprint, self.describer.tensors() | self.scored_head.tensors())


class Hits(AboutModel, kind="evaluate", required=False, with_model=False):
    """The ``tally`` of the held-out images, each task's checksum of them, and the sums of a judgement."""

    def layout(self) -> Layout:
        def counts(*shape: int) -> Expected:
            return Expected(shape, torch.int64, 0, MOST_IMAGES)

        checksums = Expected((self.tasks,), torch.int64, 0, 2**16 * MOST_IMAGES)
        layout = {"tally": counts(4, self.tasks + 1), "checksums": checksums}
        if self.classes <= MOST_CLASSES_CONFUSED:
            layout["confusion"] = counts(self.classes, self.classes)
            layout["counts"] = layout["hits"] = counts(classification.BINS)
            layout["confidence"] = Expected((classification.BINS,), torch.float64, 0, MOST_IMAGES)
        return layout

    def check(self, answer: Tensors) -> Tensors:
        if (super().check(answer)["tally"] > answer["tally"][0]).any():
            raise ValueError("more images are right than there are")
        return answer


class Confidence(AboutModel, kind="query.calibrate", combined="sum", required=False, with_model=False):
    """``calibration.sums``, with a row for each task.

    They are over the images of ``held_tasks`` that were kept out of training, or else over the share ``set_aside`` of
    this task's images, which have yet to enter the Gaussian head.
    """

    held_tasks: tuple[int, ...] = ()
    set_aside: float = 0
    minimum_count: int = 1

    def layout(self) -> Layout:
        most = -math.log(calibration.SMALLEST_PROBABILITY) * MOST_IMAGES
        return {
            name: Expected((self.tasks, each), torch.float64, 0, most) for name, each in calibration.LENGTHS.items()
        }
