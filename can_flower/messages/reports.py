"""The exchanges in which a site reports: on what it holds, and on how well a finished model does there."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from pydantic import Field

from can_flower.config import Count, Settings
from can_flower.data.split import KeptBack
from can_flower.data.tasks import Task
from can_flower.errors import LayoutError
from can_flower.evaluation import calibration, classification
from can_flower.head.exchanges import NoisyMoments
from can_flower.messages import MOST_IMAGES, Bundle, Payload, Tensors
from can_flower.messages.census import Census
from can_flower.messages.envelope import SiteInfo
from can_flower.messages.exchange import Exchange, Expected, Layout, Reveals
from can_flower.models.classifier import Classifier
from can_flower.models.committee import assemble

MOST_CLASSES_CONFUSED = 1000
"""Beyond them a site sends no confusion matrix, which would have over 8 MB."""


class Describe(Exchange):
    """A site's name and device, and its classes with their image counts."""

    name = "describe"
    combine = None
    reveals = Reveals.SCORES
    required = False
    with_model = False
    kind = "query.describe"

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return None if settings.privacy.epsilon or settings.federation.secure_sums else "every run"

    def reply(self, answer: SiteInfo) -> Payload:
        return Payload(answer.model_dump())

    def read(self, reply: Payload) -> SiteInfo:
        return SiteInfo.model_validate(reply.values)


class DescribeClasses(Describe):
    """A site's name and device in a masked run, and its classes without their image counts."""

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return Census.needed_by(settings)


class DescribePublicly(Describe):
    """A site's name and device in a private run. It claims every listed class, whatever it holds."""

    reveals = Reveals.NOTHING

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return "a private run" if NoisyMoments.needed_by(settings) else None


class ImageTotal(Exchange):
    """The number of the site's images of some classes, from which a masked run chooses how many calibrate."""

    name = "image_total"
    combine = "sum"
    reveals = Reveals.SCORES
    required = False
    with_model = False
    is_stocktaking = True

    classes: list[str]

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return Census.needed_by(settings)

    def layout(self) -> Layout:
        return {"images": Expected((), torch.int64, 0, MOST_IMAGES)}


class Close(Exchange):
    """The run is over, so a site deletes its decoded images. The answer is empty."""

    name = "close"
    combine = None
    reveals = Reveals.NOTHING
    required = False
    with_model = False
    kind = "query.close"

    finished: bool = True
    """Whether a stage is over, and stored. After a failure or a mere evaluation, a site keeps all its records."""


class HeldOutCounts(Census):
    """For each class of every task so far, how many persons the site holds out, up to the minimum count."""

    name = "held_out_counts"

    cells: int
    minimum_count: Count

    def fits(self, task: Task) -> bool:
        return self.cells == len(task.all_cells)

    def layout(self) -> Layout:
        """In ``counted_once``, a person of several classes counts in one, so that classes can be added up."""
        return dict.fromkeys(("counts", "counted_once"), Expected((self.cells,), torch.int64, 0, self.minimum_count))


class ModelScores(Exchange):
    """Sums of a finished model's scores. Its backbone is apart from its head, so that an unchanged one travels once."""

    combine = "sum"
    reveals = Reveals.SCORES
    required = False
    with_model = False

    tasks: int
    classes: int
    blueprint: dict[str, Any]
    feature_extractor: Bundle = Field(alias="describer")
    scored_head: Bundle
    cells: int
    minimum_count: Count = 1
    """The fewest persons behind any figure of the sum."""

    @classmethod
    def about(cls, model: Classifier, task: Task, **fields: Any) -> Self:
        """Return the request for this model, as it stands after this task."""
        no_classes = {f"head.{name}": each[:0] for name, each in model.head.named_parameters()}
        return cls(
            tasks=task.index + 1,
            classes=len(task.names),
            cells=len(task.all_cells),
            blueprint=model.blueprint,
            feature_extractor=Bundle.of(model.backbone.state_dict(prefix="backbone.") | no_classes),
            scored_head=Bundle.of(model.head.state_dict(prefix="head.")),
            **fields,
        )

    def fits(self, task: Task) -> bool:
        """A head with other classes than the task's would fail on some images, and not on others."""
        committee = self.blueprint.get("committee") or {"members": 1, "gated": False}
        rows = committee["members"] * (self.classes + 1) if committee["gated"] else self.classes
        sizes = (self.tasks, self.classes, self.cells, len(self.scored_head.tensors()["head.bias"]))
        fitting = (len(task.history), len(task.names), len(task.all_cells), rows)
        return sizes == fitting and committee["members"] <= self.tasks

    def held_out_census(self) -> HeldOutCounts:
        return HeldOutCounts(cells=self.cells, minimum_count=self.minimum_count)

    def censuses(self) -> Sequence[Exchange]:
        return [self.held_out_census()]

    def model(self, settings: Settings) -> Classifier:
        """Put the model together again."""
        return assemble(settings, self.blueprint, self.feature_extractor.tensors() | self.scored_head.tensors())


class Hits(ModelScores):
    """For the held-out images: counts of right answers by task, by pair of classes and by confidence, and checksums."""

    name = "scores"
    kind = "evaluate"

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return None if settings.data.holdout == 0 else "data.holdout"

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
            raise LayoutError("more images are right than there are")
        return answer


class Confidence(ModelScores):
    """For each task, sums of a loss and a histogram of novelty, over the images that calibrate the model.

    Those are the images of ``held_tasks`` that were kept out of training, or else the fraction ``set_aside`` of this
    task's images, which have yet to enter the Gaussian head.
    """

    name = "calibration"
    kind = "query.calibrate"

    held_tasks: tuple[int, ...] = ()
    set_aside: KeptBack = 0

    def fits(self, task: Task) -> bool:
        return super().fits(task) and all(index in range(self.tasks) for index in self.held_tasks)

    def censuses(self) -> Sequence[Exchange]:
        return [] if self.set_aside else super().censuses()

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return None if settings.data.calibration == 0 else "data.calibration"

    def layout(self) -> Layout:
        most = -math.log(calibration.SMALLEST_PROBABILITY) * MOST_IMAGES
        return {
            name: Expected((self.tasks, each), torch.float64, 0, most) for name, each in calibration.LENGTHS.items()
        }
