"""CAN's exchanges, and the equations that are its alone. Those that it shares are in ``can_flower.replay``."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.messages import Bundle
from can_flower.messages.exchange import Expected, Layout, Question


class Profile(Question, name="profile", required=False):
    """A forgetting weight for each old task, measured on the probe, which has so many images of each."""

    probe: Bundle
    probe_sizes: list[int]

    def layout(self) -> Layout:
        return {"weights": Expected([len(self.probe_sizes)], torch.float64, low=1)}


class Expertise(Question, name="expertise", required=False, with_model=False):
    """The score of the site's own model, which comes with the request, on each class; 0 if it is no candidate."""

    classes: int

    def layout(self) -> Layout:
        return {"scores": Expected([self.classes], torch.float64, 0, 1)}


def expertise(correct: int, count: int) -> float | None:
    """A site's accuracy on a class, smoothed so that one lucky image makes no expert.

    A site without images of the class is no candidate.
    """
    return (correct + 1) / (count + 2) if count else None


def expert_map(scores: Mapping[str, Sequence[float | None]], classes: int) -> list[str | None]:
    """For each class, the site that is most accurate on it (CAN, Eq. 2).

    Ties go to the first name. ``None`` means that no site is a candidate.
    """
    experts = []
    for label in range(classes):
        candidates = [(-score, site) for site, row in scores.items() if (score := row[label]) is not None]
        experts.append(min(candidates)[1] if candidates else None)
    return experts


def navigation_loss(expert_logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, where each row comes from the expert of its label (CAN, Eq. 3)."""
    return functional.cross_entropy(expert_logits.float(), labels)


def synthesis_loss(navigation: Tensor, gap: Tensor | float, gap_weight: float) -> Tensor:
    """(1 − λ)·L_nav + λ·L_gap (CAN, Eq. 5)."""
    return (1 - gap_weight) * navigation + gap_weight * gap


def forgetting_weights(accuracies: Sequence[float], *, epsilon: float) -> list[float]:
    """One over the accuracy, 0 to 1, that a site keeps on each old task (CAN, Eq. 7)."""
    return [1 / max(accuracy, epsilon) for accuracy in accuracies]
