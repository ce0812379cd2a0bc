"""A site's sums of features, for the Gaussian head and for the defence's check of labels."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from can_flower.console import track
from can_flower.data.images import ImageSet
from can_flower.data.tasks import Task
from can_flower.errors import RefusalError
from can_flower.evaluation.calibration import set_aside_count
from can_flower.head import gaussian
from can_flower.head.exchanges import LabelCheck, Moments, Subset
from can_flower.messages import Bundle, Tensors
from can_flower.messages.exchange import Layout, answers
from can_flower.models.classifier import Classifier
from can_flower.privacy.noise import bounded
from can_flower.training.loop import outputs
from client_app.learners.base import frozen_model
from client_app.site.context import Site

IMAGES_AT_ONCE = 1024
"""Enough that a wide second moment takes its time in arithmetic, and not in passes over memory."""
PIXELS_AT_ONCE = 2**20

Extractor = Callable[[ImageSet], Tensor]
"""Gives a row of features for each image."""


@answers(Moments)
def moments(site: Site, request: Moments) -> Tensors:
    """Return the sums of the site's own images' features, whatever else its method trains on."""
    network = _network(site, request, "feature extractor", request.feature_extractor)
    if (network.width, len(site.task.classes)) != (request.width, request.classes):
        raise RefusalError("the sums that the server asks for do not fit its network or its task.")
    extract: Extractor = partial(outputs, network.backbone)
    if request.sensitivity():
        extract = partial(_bounded_outputs, network.backbone)
    extract_old = None
    if request.old_feature_extractor:
        old_network = _network(site, request, "old feature extractor", request.old_feature_extractor)
        extract_old = partial(outputs, old_network.backbone)
    images = subset_of(site.training_images, request.part, request.set_aside, request.fewest_images)
    return task_moments(usable(images, request.fewest_images), site.task, request.layout(), extract, extract_old)


@answers(LabelCheck)
def label_check(site: Site, request: LabelCheck) -> Tensors:
    """Return the same sums for only ``width`` of the features, taken at even steps."""
    network = _network(site, request, "feature extractor", request.feature_extractor)

    def extract(images: ImageSet) -> Tensor:
        return outputs(network.backbone, images)[:, gaussian.evenly(network.width, request.width)]

    return task_moments(usable(site.training_images, request.minimum_count), site.task, request.layout(), extract)


@torch.no_grad()
def task_moments(
    images: ImageSet, task: Task, layout: Layout, extract: Extractor, extract_old: Extractor | None = None
) -> Tensors:
    """Return the sums of the images' features, with a row for each of the task's classes."""
    device = images.compute.device
    rows = torch.zeros(len(task.names), dtype=torch.long, device=device)
    rows[task.classes] = torch.arange(len(task.classes), device=device)
    shapes = {name: cast(Sequence[int], each.shape) for name, each in layout.items()}
    zeros = {name: torch.zeros(shapes[name], dtype=each.dtype, device=device) for name, each in layout.items()}
    parts = _parts(images)
    batches = ((rows[part.labels], extract(part), extract_old(part) if extract_old else None) for part in parts)
    return gaussian.measure(batches, zeros)


def usable(images: ImageSet, minimum_count: int) -> ImageSet:
    """Return the images of the classes that reach the minimum. The sum of one image would be that image's features."""
    return images.subset((images.labels.bincount()[images.labels] >= minimum_count).nonzero()[:, 0])


def subset_of(images: ImageSet, subset: Subset, fraction: float, minimum_count: int) -> ImageSet:
    """Return the images that are set aside, which lie at even steps through each class, or the rest, or all."""
    if subset == "all":
        return images
    aside = torch.zeros(len(images), dtype=torch.bool)
    labels = images.labels.cpu()
    for rows in labels.argsort(stable=True).split(labels.bincount().tolist()):
        if count := set_aside_count(len(rows), fraction, minimum_count):
            aside[rows[torch.arange(count) * len(rows) // count]] = True
    return images.subset((aside == (subset == "aside")).nonzero()[:, 0])


def _network(site: Site, request: Moments, slot: str, weights: Bundle) -> Classifier:
    return frozen_model(slot, weights, site.settings, site.compute, request.descriptor)


def _bounded_outputs(network: nn.Module, images: ImageSet) -> Tensor:
    return bounded(outputs(network, images))


def _parts(images: ImageSet) -> Iterator[ImageSet]:
    """Yield the images in parts, which are small if the images are large, so that progress shows."""
    size = max(32, min(IMAGES_AT_ONCE, PIXELS_AT_ONCE // images.pixels.shape[1] ** 2))
    for start in track(range(0, len(images), size), f"Features of {len(images)} images"):
        yield images.subset(torch.arange(start, min(start + size, len(images))))
