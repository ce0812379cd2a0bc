"""The exchanges by which a later stage makes the model agree with the sites' folders and ledgers."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import AfterValidator, Field

from can_flower.config import Count, Settings, Whole
from can_flower.data.tasks import Task
from can_flower.head import gaussian
from can_flower.head.exchanges import FeatureSums, Moments, OwnMoments
from can_flower.messages import MOST_IMAGES, Bundle
from can_flower.messages.census import ClassCounts
from can_flower.messages.envelope import Correction, distinct
from can_flower.messages.exchange import Exchange, Expected, Layout, Reveals
from can_flower.models.descriptor import DescriptorOptions

Corrections = Annotated[list[Correction], AfterValidator(distinct)]


def _counts(*shape: int) -> Expected:
    return Expected(shape, torch.int64, 0, MOST_IMAGES)


def _summed_without_noise(settings: Settings) -> str | None:
    return Moments.needed_by(settings) or OwnMoments.needed_by(settings)


class Differing(Exchange):
    """A request about how a site's folder differs from its ledger."""

    required = False
    with_model = False

    corrections: Corrections
    network: str
    """The hash of the head's feature extractor. Only the pictures that it has summed can be amended."""
    scaled: list[str]
    """The sites whose sums the defence has scaled down, unknown to their ledgers. None of theirs can."""


class Backlog(Differing):
    """How many of the site's pictures are new, have another label now, or are to be erased."""

    name = "backlog"
    combine = "sum"
    reveals = Reveals.SCORES
    is_stocktaking = True

    classes: list[str]

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return None if settings.privacy.epsilon else "extend"

    def layout(self) -> Layout:
        """A correction that cannot be amended is ``stale``, and such an erasure ``stuck``."""
        return dict.fromkeys(("new", "corrected", "stale", "erased", "stuck"), _counts())


class CorrectionCounts(ClassCounts, Differing):
    """For each pair of a former class and a present one, the same count of the persons whose labels were corrected."""

    name = "correction_counts"

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return _summed_without_noise(settings) and super().needed_by(settings)

    def fits(self, task: Task) -> bool:
        return self.classes == len(self.corrections)


class Correcting(Differing):
    """A request about the site's corrections between some pairs of classes. Each pair needs the minimum count."""

    minimum_count: Count

    def correction_census(self) -> list[CorrectionCounts]:
        fields = self.model_dump(include=set(Correcting.model_fields))
        return [CorrectionCounts(classes=len(self.corrections), **fields)] if self.corrections else []

    def censuses(self) -> Sequence[Exchange]:
        return self.correction_census()


class Admitted(Correcting):
    """How many of the task's pictures, and of the corrections, the minimum count would let into a sum."""

    name = "admitted"
    combine = "sum"
    reveals = Reveals.SCORES
    is_stocktaking = True

    classes: Count

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return _summed_without_noise(settings)

    def fits(self, task: Task) -> bool:
        return self.classes == len(task.classes)

    def layout(self) -> Layout:
        return {"images": _counts(), "corrections": _counts(len(self.corrections))}

    def class_census(self) -> ClassCounts:
        return ClassCounts(classes=self.classes, minimum_count=self.minimum_count)

    def censuses(self) -> Sequence[Exchange]:
        return [self.class_census(), *self.correction_census()]


class Amendment(Correcting, FeatureSums):
    """The moments of the pictures that leave the model, and the sums of features of those that change their class."""

    name = "amendment"

    descriptor: DescriptorOptions
    feature_extractor: Bundle = Field(alias="describer")
    labels: Count
    width: Count

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return Moments.needed_by(settings)

    def fits(self, task: Task) -> bool:
        known = all(former < self.labels and name in task.labels for former, name in self.corrections)
        return known and self.labels == len(task.names) and self.network == self.feature_extractor.digest

    def layout(self) -> Layout:
        """Of those that leave, ``erased`` do so for good. The others hide them, and come back later."""
        shapes = gaussian.moment_shapes(self.labels, self.width, drift=False)
        return {name: Expected(shape, gaussian.moment_type(name, self.width)) for name, shape in shapes.items()} | {
            "counts": Expected((self.labels,), torch.float64, 0, MOST_IMAGES),
            "erased": _counts(),
            "corrected": _counts(len(self.corrections)),
            "corrected_sums": Expected((len(self.corrections), self.width), torch.float64),
        }


class OwnAmendment(Amendment):
    """The site's amendment, for a server that keeps its moments apart (``method.keep_shares``)."""

    combine = None

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return OwnMoments.needed_by(settings)


class Rebuild(Exchange):
    """The site enters in its ledger the pictures that its operator has declared as learnt. The answer is empty."""

    name = "rebuild"
    combine = None
    reveals = Reveals.NOTHING
    required = False
    with_model = False

    descriptor: DescriptorOptions | None = None
    feature_extractor: Bundle | None = Field(default=None, alias="describer")
    """The network that summed them, if it is still the head's."""
    width: Whole = 0
