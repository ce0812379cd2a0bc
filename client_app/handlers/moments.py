"""A site's part of the Gaussian head."""

from collections.abc import Iterator

import torch
from torch import nn

from can_flower.console import track
from can_flower.data.images import ImageSet
from can_flower.data.tasks import Task
from can_flower.evaluation.calibration import set_aside_count
from can_flower.head import gaussian
from can_flower.head.exchanges import Part
from can_flower.training.loop import outputs

IMAGES_AT_ONCE = 1024
"""Enough that a wide second moment takes its time in arithmetic, and not in passes over memory."""
PIXELS_AT_ONCE = 2**20


class Thinned(nn.Module):
    """Only ``width`` of a network's features."""

    def __init__(self, network: nn.Module, width: int) -> None:
        super().__init__()
        self.network, self.width = network, width

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.network(images)
        return features[:, gaussian.evenly(features.shape[1], self.width)]


def usable(data: ImageSet, minimum_count: int) -> ImageSet:
    """Without the classes that have fewer images here: the sum of one would be little else than an image's feature."""
    return data.subset((data.labels.bincount()[data.labels] >= minimum_count).nonzero()[:, 0])


def part_of(data: ImageSet, part: Part, share: float, minimum_count: int) -> ImageSet:
    """The images that are set aside lie at even steps through each class."""
    if part == "all":
        return data
    aside = torch.zeros(len(data), dtype=torch.bool)
    labels = data.labels.cpu()
    for rows in labels.argsort(stable=True).split(labels.bincount().tolist()):
        if count := set_aside_count(len(rows), share, minimum_count):
            aside[rows[torch.arange(count) * len(rows) // count]] = True
    return data.subset((aside == (part == "aside")).nonzero()[:, 0])


@torch.no_grad()
def task_moments(
    data: ImageSet,
    task: Task,
    describer: nn.Module,
    old_describer: nn.Module | None,
    width: int,
    minimum_count: int,
    dtype: torch.dtype | None = None,
) -> gaussian.Moments:
    """Sums of the usable images' features, with a row for each of the task's classes."""
    device = data.compute.device
    rows = torch.zeros(len(task.names), dtype=torch.long, device=device)
    rows[task.classes] = torch.arange(len(task.classes), device=device)
    shapes = gaussian.moment_shapes(len(task.classes), width, drift=old_describer is not None)
    zeros = {
        name: torch.zeros(shape, dtype=dtype or gaussian.moment_type(name, width), device=device)
        for name, shape in shapes.items()
    }
    batches = (
        (rows[part.labels], outputs(describer, part), None if old_describer is None else outputs(old_describer, part))
        for part in _parts(usable(data, minimum_count))
    )
    return gaussian.measure(batches, zeros)


def _parts(data: ImageSet) -> Iterator[ImageSet]:
    """Few images at a time if they are large, so that progress shows."""
    size = max(32, min(IMAGES_AT_ONCE, PIXELS_AT_ONCE // data.pixels.shape[1] ** 2))
    for start in track(range(0, len(data), size), f"Features of {len(data)} images"):
        yield data.subset(torch.arange(start, min(start + size, len(data))))
