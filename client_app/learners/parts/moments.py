"""A site's part of the Gaussian head."""

import torch
from torch import nn

from can_flower import gaussian
from can_flower.data.images import ImageSet
from can_flower.data.tasks import Task


@torch.no_grad()
def task_moments(
    data: ImageSet, task: Task, describer: nn.Module, old_describer: nn.Module | None, width: int, minimum_count: int
) -> gaussian.Moments:
    """Sums of features, with a row for each of the task's classes.

    A class with fewer than ``minimum_count`` images here is left out of every sum:
    its own would be little else than one image's feature.
    """
    device = data.compute.device
    data = data.subset((data.class_counts(len(task.names))[data.labels] >= minimum_count).nonzero()[:, 0])
    rows = torch.zeros(len(task.names), dtype=torch.long, device=device)
    rows[task.classes] = torch.arange(len(task.classes), device=device)
    shapes = gaussian.moment_shapes(len(task.classes), width, drift=old_describer is not None)
    zeros = {name: torch.zeros(shape, dtype=torch.float64, device=device) for name, shape in shapes.items()}
    old = old_describer or (lambda images: None)
    batches = ((rows[labels], describer(images), old(images)) for images, labels in data.in_order())
    return gaussian.measure(batches, zeros)
