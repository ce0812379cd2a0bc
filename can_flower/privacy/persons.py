"""A person as the unit of the minimum count and of the privacy budget.

A person is a group of ``data.group``. An image without a group stands for a person of its own.
"""

import math

import numpy as np
import torch
from torch import Tensor

from can_flower.data.images import ImageSet
from can_flower.privacy.noise import FEATURE_STEP


def numbered(images: ImageSet) -> Tensor:
    """Return the number of each image's person, on the CPU. Persons count from 0, in order of their first image."""
    if images.groups is None:
        return torch.arange(len(images))
    _, firsts, places = np.unique(images.groups.cpu().numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(firsts.argsort().argsort()[places])


def count(images: ImageSet) -> int:
    """Count the persons of whom there are images."""
    return len(numbered(images).unique())


def class_counts(images: ImageSet, classes: int) -> Tensor:
    """Count the persons in each class, on the CPU."""
    pairs = (numbered(images) * classes + images.labels.cpu()).unique()
    return (pairs % classes).bincount(minlength=classes)


def together(images: ImageSet) -> ImageSet:
    """Return the images in an order in which each person's follow each other, as ``Tally`` needs them."""
    return images if images.groups is None else images.subset(numbered(images).argsort(stable=True))


class Tally:
    """Counts, for each of some properties, the persons of whom any image has it.

    ``add`` takes the rows of all the ``images`` in turn, which must be ``together``.
    """

    def __init__(self, images: ImageSet, properties: int) -> None:
        device = images.compute.device
        self.counts = torch.zeros(properties, dtype=torch.long, device=device)
        self._waiting = None if images.groups is None else numbered(images).int().to(device)
        self._last_counted = torch.full((1, properties), -1, dtype=torch.int, device=device)

    def add(self, has: Tensor) -> None:
        """Count the next images, given whether each has each property."""
        if self._waiting is None:
            self.counts += has.sum(0)
            return
        persons, self._waiting = self._waiting[: len(has)], self._waiting[len(has) :]
        latest = torch.cat([self._last_counted, persons[:, None].where(has, -1)]).cummax(0).values
        self.counts += (latest[1:] > latest[:-1]).sum(0)
        self._last_counted = latest[-1:]


def image_counts(images: ImageSet, all_groups: np.ndarray) -> np.ndarray:
    """Return, for each image, how many images its person has among ``all_groups``, which has every image's group."""
    assert images.groups is not None
    groups, counts = np.unique(all_groups, return_counts=True)
    return counts[np.searchsorted(groups, images.groups.cpu().numpy())]


def root_weight(images: int) -> float:
    """Return 1/√m for a person with m images, rounded down to a whole multiple of ``FEATURE_STEP``.

    Its square weights each of them in a noisy sum, so that all together weigh at most as much as one image.
    """
    return math.isqrt(round(FEATURE_STEP**-2) // images) * FEATURE_STEP
