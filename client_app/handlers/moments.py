"""A site's sums of features for the Gaussian head, and the censuses that decide what enters them."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from can_flower.data.images import ImageSet
from can_flower.data.tasks import Task
from can_flower.errors import RefusalError
from can_flower.evaluation.calibration import set_aside_count
from can_flower.head import gaussian
from can_flower.head.exchanges import ActiveFeatures, Moments, Subset, TaskFeatures
from can_flower.messages import Tensors
from can_flower.messages.census import ClassCounts
from can_flower.messages.exchange import Layout, answers
from can_flower.methods.table import method_of
from client_app.guard.masks import census_total
from client_app.site.context import Site
from client_app.site.features import Extractor, Features, parts_of


@answers(Moments)
def moments(site: Site, request: Moments) -> Tensors:
    """Return the sums of the site's own images' features, whatever else its method trains on."""
    extractors = guarded_extractors(site, request, keep=request.sparse)
    admitted = admitted_images(site, request)
    site.summed_images = subset_of(admitted, request.part, request.set_aside, request.minimum_count)
    if request.part != "aside" and not method_of(site.settings).round and not request.sensitivity():
        site.images.note_learnt(site.task, admitted.labels.unique().tolist(), again=True)
    sums = task_moments(site.summed_images, site.task, request.layout(), *extractors)
    if request.tallied:
        sums["offered"] += len(site.training_images)
        sums["aside"] += len(admitted) - len(site.summed_images)
    return sums


@answers(ClassCounts)
def class_counts(site: Site, request: ClassCounts) -> Tensors:
    """Return the histogram of the site's image counts."""
    return request.histogram(_task_counts(site))


@answers(ActiveFeatures)
def active_features(site: Site, request: ActiveFeatures) -> Tensors:
    """Count, for each feature, the images of the sum that is to come in which it is not zero."""
    images = subset_of(admitted_images(site, request), request.part, request.set_aside, request.minimum_count)
    extractors = _extractors(site, request, keep=True)
    active = torch.zeros(len(extractors), request.width, dtype=torch.long, device=site.compute.device)
    for part in parts_of(images):
        active += torch.stack([extract(part).count_nonzero(0) for extract in extractors])
    return {"active": active.clamp(max=request.minimum_count).cpu()}


def guarded_extractors(site: Site, request: Moments, *, keep: bool) -> list[Extractor]:
    """Return the request's extractors, with only as much of the features as may enter a sum."""
    extractors = _extractors(site, request, keep=keep)
    if request.sparse:
        active = census_total(site, request.feature_census(), active_features)["active"]
        extractors = list(map(_only, active >= request.minimum_count, extractors))
    return extractors


def admitted_images(site: Site, request: TaskFeatures) -> ImageSet:
    """Return the task's images of the classes that the site may add to a sum. The others wait."""
    images, counts = site.training_images, _task_counts(site)
    admitted = torch.ones(len(site.task.names), dtype=torch.bool)
    for census in request.class_census():
        admitted[site.task.classes] = census.admitted(counts, census_total(site, census, class_counts))
    return images.subset(admitted[images.labels.cpu()].nonzero()[:, 0])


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
    parts = parts_of(images)
    batches = ((rows[part.labels], extract(part), extract_old(part) if extract_old else None) for part in parts)
    return gaussian.measure(batches, zeros)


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


def _task_counts(site: Site) -> Tensor:
    return site.training_images.class_counts(len(site.task.names)).cpu()[site.task.classes]


def _extractors(site: Site, request: TaskFeatures, *, keep: bool) -> list[Extractor]:
    """Return the extractor of the request's network, and that of the last task's if it has one."""
    networks = {"features": request.feature_extractor, "old features": request.old_feature_extractor}
    features = [Features(site, weights, request.descriptor, slot) for slot, weights in networks.items() if weights]
    if any(each.width != request.width for each in features):
        raise RefusalError("the sums that the server asks for do not fit its network.")
    return [each.bounded_extractor() if request.sensitivity() else each.extractor(keep=keep) for each in features]


def _only(kept: Tensor, extract: Extractor) -> Extractor:
    """Return an extractor that gives zero for every feature that is not kept."""
    return lambda images: extract(images) * kept.to(images.compute.device)
