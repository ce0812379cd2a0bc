"""The exchanges by which sites check their own labels, where masks keep the server from comparing them."""

from collections.abc import Sequence
from typing import ClassVar, get_args

import torch

from can_flower.config import Settings
from can_flower.defence.labels import COMPARED_FEATURES, MAX_SWAPS, Fault, Verdict
from can_flower.head import gaussian
from can_flower.head.exchanges import Moments
from can_flower.messages import MOST_IMAGES, Bundle, Tensors
from can_flower.messages.census import Census
from can_flower.messages.exchange import Combine, Exchange, Expected, Layout, Reveals

FAULTS: tuple[Fault, ...] = get_args(Fault)


class LabelSums(Moments, Census):
    """The moments of a few features, which only the sites can read, for each to check its own labels by."""

    name = "label_sums"
    verified = False

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        checked = Census.needed_by(settings) and settings.federation.defence == "robust"
        return "federation.defence=robust" if checked else None

    @property
    def compared_width(self) -> int:
        return min(self.width, COMPARED_FEATURES)

    def layout(self) -> Layout:
        """The counts' squares are whole numbers, since those may be far larger under masks."""
        shapes = gaussian.moment_shapes(self.classes, self.compared_width, drift=False)
        return {name: Expected(shape, torch.float64) for name, shape in shapes.items()} | {
            "counts": Expected((self.classes,), torch.float64, 0, MOST_IMAGES),
            "holders": Expected((self.classes,), torch.int64, 0, 1),
            "squares": Expected((self.classes,), torch.int64, 0),
        }


class OwnLabelCheck(Moments):
    """Whether the site's labels look wrong beside the other sites', and which of its classes look swapped."""

    name = "own_label_check"
    combine: ClassVar[Combine] = None
    reveals = Reveals.SCORES
    required = False

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return LabelSums.needed_by(settings)

    def layout(self) -> Layout:
        return {
            "fault": Expected((), torch.int64, 0, len(FAULTS)),
            "pairs": Expected((range(MAX_SWAPS + 1), 2), torch.int64, 0, self.classes - 1),
        }

    def censuses(self) -> Sequence[Exchange]:
        return [*super().censuses(), self.label_census()]

    def label_census(self) -> LabelSums:
        return LabelSums(**dict(self))

    @staticmethod
    def answer_of(verdict: Verdict | None) -> Tensors:
        """Return a site's answer. How plain the fault is stays at the site."""
        fault = FAULTS.index(verdict.fault) + 1 if verdict else 0
        pairs = torch.tensor(verdict.pairs if verdict else (), dtype=torch.int64).view(-1, 2)
        return {"fault": torch.tensor(fault), "pairs": pairs}

    @staticmethod
    def verdict_of(answer: Tensors) -> Verdict | None:
        """Return what a site's answer says."""
        fault = int(answer["fault"])
        return Verdict(FAULTS[fault - 1], tuple(map(tuple, answer["pairs"].tolist()))) if fault else None


class LabelsAgainstHead(OwnLabelCheck):
    """The same verdict from a site that was left out before, with the head in place of the other sites."""

    name = "labels_against_head"

    reference: Bundle
    """The head's moments of the task's classes, as ``LabelSums`` has a site's."""

    def censuses(self) -> Sequence[Exchange]:
        return []
