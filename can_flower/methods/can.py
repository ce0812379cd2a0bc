"""CAN's exchanges and equations. Those that other methods use too are in ``can_flower.replay``."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.config import Settings
from can_flower.messages import Bundle
from can_flower.messages.exchange import QUERY, Exchange, Expected, Layout, Reveals
from can_flower.messages.training import OwnUpdate


class Profile(Exchange):
    """A forgetting weight for each old task, measured on synthetic images (CAN, Eq. 7)."""

    name = "profile"
    combine = None
    reveals = Reveals.SCORES
    required = False

    probe: Bundle
    probe_sizes: list[int]

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return "method.adaptive_budgets=true" if settings.method.get("adaptive_budgets") else None

    def layout(self) -> Layout:
        return {"weights": Expected([len(self.probe_sizes)], torch.float64, low=1)}


class LocalModel(OwnUpdate):
    """A site's own model, from a round that is not averaged, if the task's last round did not choose the site."""

    name = "local_model"
    required = False
    teaches = False
    kind = QUERY

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return "method.experts=true" if settings.method.get("experts") else None


class Expertise(Exchange):
    """The accuracy of the site's own model on each class, or 0 where it is no candidate (CAN, Eq. 2)."""

    name = "expertise"
    combine = None
    reveals = Reveals.SCORES
    required = False
    with_model = False

    classes: int

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return LocalModel.needed_by(settings)

    def layout(self) -> Layout:
        return {"scores": Expected([self.classes], torch.float64, 0, 1)}


def expertise(correct: int, count: int) -> float | None:
    """Return a site's accuracy on a class, or ``None`` if it has no image of the class.

    The accuracy is smoothed by Laplace's rule, so that one lucky image makes no expert.
    """
    return (correct + 1) / (count + 2) if count else None


def expert_map(scores: Mapping[str, Sequence[float | None]], classes: int) -> list[str | None]:
    """Return, for each class, the site that is most accurate on it (CAN, Eq. 2).

    Ties go to the first name. ``None`` means that no site is a candidate.
    """
    experts = []
    for label in range(classes):
        candidates = [(-score, site) for site, row in scores.items() if (score := row[label]) is not None]
        experts.append(min(candidates)[1] if candidates else None)
    return experts


def navigation_loss(expert_logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy of logits in which each row comes from the expert of its label (CAN, Eq. 3)."""
    return functional.cross_entropy(expert_logits.float(), labels)


def synthesis_loss(navigation: Tensor, gap: Tensor | float, gap_weight: float) -> Tensor:
    """Return (1 − λ)·L_nav + λ·L_gap (CAN, Eq. 5)."""
    return (1 - gap_weight) * navigation + gap_weight * gap


def forgetting_weights(accuracies: Sequence[float], *, epsilon: float) -> list[float]:
    """Weight each old task by its inverse accuracy, a fraction in [0, 1] (CAN, Eq. 7)."""
    return [1 / max(accuracy, epsilon) for accuracy in accuracies]
