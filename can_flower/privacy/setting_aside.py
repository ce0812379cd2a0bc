"""Choosing the persons who calibrate the Gaussian head before they enter it."""

import torch
from torch import Tensor

from can_flower.evaluation.calibration import set_aside_count


def set_aside(persons: Tensor, labels: Tensor, fraction: float, minimum_count: int) -> Tensor:
    """Mark all images of about this fraction of the persons, given each image's person, from 0, and its label.

    A class either has the minimum count of persons on both sides, or nobody set aside. So a class that cannot be
    divided keeps its persons in every other class too.
    """
    by_class = persons[labels.argsort(stable=True)].split(labels.bincount().tolist())
    members = [each.unique() for each in by_class]
    wanted = [set_aside_count(len(each), fraction, minimum_count) for each in members]
    while True:
        aside = _chosen(members, wanted, len(persons))
        counts = [int(aside[each].sum()) for each in members]
        sides = [min(count, len(each) - count) for count, each in zip(counts, members, strict=True)]
        failed = [label for label, count in enumerate(counts) if count and sides[label] < minimum_count]
        if not failed:
            return aside[persons]
        for label in failed:
            wanted[label] = 0


def _chosen(members: list[Tensor], wanted: list[int], persons: int) -> Tensor:
    """Mark persons at even steps through each class in turn, until it has as many as wanted, or no more to give."""
    aside, kept = torch.zeros(2, persons, dtype=torch.bool)
    for each, count in zip(members, wanted, strict=True):
        kept[each] |= not count
    for each, count in zip(members, wanted, strict=True):
        free = each[~(aside | kept)[each]]
        if (lacking := min(count - int(aside[each].sum()), len(free))) > 0:
            aside[free[torch.arange(lacking) * len(free) // lacking]] = True
    return aside
