"""Which site guides the synthesis of each class."""

from collections.abc import Mapping, Sequence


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
