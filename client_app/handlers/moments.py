"""A site's sums of features for the Gaussian head, and the censuses that decide what enters them."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from can_flower.data.images import ImageSet
from can_flower.data.tasks import Task
from can_flower.errors import RefusalError
from can_flower.head import gaussian
from can_flower.head.exchanges import ActiveFeatures, Moments, Subset, TaskFeatures
from can_flower.messages import Tensors
from can_flower.messages.census import ClassCounts
from can_flower.messages.exchange import Layout, answers
from can_flower.privacy import noise, persons
from can_flower.privacy.setting_aside import set_aside
from can_flower.storage.ledger import Batch
from can_flower.training.loop import outputs
from client_app.guard.masks import census_total
from client_app.site import recording
from client_app.site.context import Site
from client_app.site.features import Extractor, Features, parts_of


@answers(Moments)
def moments(site: Site, request: Moments) -> Tensors:
    """Return the sums of the site's own images' features, whatever else its method trains on."""
    extractors = _extractors(site, request, keep=request.sparse)
    kept = _kept_features(site, request)
    classes, mixed = admitted_classes(site, request.class_census())
    admitted = _of_classes(site.training_images, classes)
    site.summed_images = _part_of(site, request, admitted)
    if request.sensitivity() and site.summed_images.groups is not None:
        return _weighted_moments(site, request.layout(), *extractors)
    sums = task_moments(site.summed_images, site.task, request.layout(), *_only(kept, extractors))
    if request.sensitivity():
        return sums
    # They were in an earlier sum, so they neither count towards the minimum nor are set aside.
    returning = site.images.taken_out(site.task, classes.numpy()) if request.part != "aside" else np.empty(0, np.int64)
    if len(returning):
        networks = [partial(outputs, each.network.backbone) for each in _features(site, request)]
        more = task_moments(
            site.images.select(returning, site.task), site.task, request.layout(), *_only(kept, networks)
        )
        sums = {name: each.add_(more[name]) for name, each in sums.items()}
    batch = Batch(
        task=site.task.index,
        network=request.feature_extractor.digest,
        bfloat16=site.compute.bfloat16,
        zeroed=Batch.zeroed_of(None if kept is None else kept[0]),
        mixed=mixed,
    )
    recording.record_summed(site, batch, returning, sums)
    if request.tallied:
        sums["offered"] += len(site.training_images)
        sums["aside"] += len(admitted) - len(site.summed_images)
    return sums


@answers(ClassCounts)
def class_counts(site: Site, request: ClassCounts) -> Tensors:
    """Return the histogram of the site's counts of persons."""
    return request.histogram(_task_counts(site))


@answers(ActiveFeatures)
def active_features(site: Site, request: ActiveFeatures) -> Tensors:
    """Count, for each feature, the persons of the sum that is to come in whose images it is not zero."""
    images = persons.together(_part_of(site, request, admitted_images(site, request)))
    extractors = _extractors(site, request, keep=True)
    active = persons.Tally(images, len(extractors) * request.width)
    for part in parts_of(images):
        active.add(torch.cat([extract(part) != 0 for extract in extractors], dim=1))
    return {"active": active.counts.view(len(extractors), -1).clamp(max=request.minimum_count).cpu()}


def guarded_extractors(site: Site, request: Moments, *, keep: bool) -> list[Extractor]:
    """Return the request's extractors, with only as much of the features as may enter a sum."""
    extractors = _extractors(site, request, keep=keep)
    return _only(_kept_features(site, request), extractors)


def admitted_images(site: Site, request: TaskFeatures) -> ImageSet:
    """Return the task's images of the classes that the site may add to a sum. The others wait."""
    classes, _ = admitted_classes(site, request.class_census())
    return _of_classes(site.training_images, classes)


def admitted_classes(site: Site, censuses: Sequence[ClassCounts]) -> tuple[Tensor, list[int]]:
    """Return whether the site may add its images of each label, and the labels of which another has the minimum."""
    counts, labels = _task_counts(site), torch.tensor(site.task.classes)
    admitted, mixed = torch.ones(len(site.task.names), dtype=torch.bool), []
    for census in censuses:
        total = census_total(site, census, class_counts)
        admitted[labels] = census.admitted(counts, total)
        mixed = labels[total["large"] > (counts >= census.minimum_count)].tolist()
    return admitted, mixed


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
    """Return the images of the persons who are set aside, or the rest, or all."""
    if subset == "all":
        return images
    aside = set_aside(persons.numbered(images), images.labels.cpu(), fraction, minimum_count)
    return images.subset((aside == (subset == "aside")).nonzero()[:, 0])


def _part_of(site: Site, request: TaskFeatures, admitted: ImageSet) -> ImageSet:
    """Return the admitted images of the request's part. All images decide the parts, as they do for calibration."""
    part = subset_of(site.training_images, request.part, request.set_aside, request.minimum_count)
    return part.subset(torch.isin(part.labels.cpu(), admitted.labels.cpu()).nonzero()[:, 0])


def _weighted_moments(site: Site, layout: Layout, extract: Extractor) -> Tensors:
    """Return sums in which each of a person's m images at the site has the weight r² ≤ 1/m.

    An image adds r² to its count, r·g to its class's sum and ggᵀ to the second moment, where g is r·f rounded towards
    zero. So all of them stay whole multiples of the noise's step.
    """
    images, all_groups = site.summed_images, site.images.dataset.groups
    assert all_groups is not None
    sizes = torch.from_numpy(persons.image_counts(images, all_groups))
    total = task_moments(images.subset([]), site.task, layout, extract)
    for size in sizes.unique().tolist():
        root = persons.root_weight(size)
        alike = images.subset((sizes == size).nonzero()[:, 0])
        sums = task_moments(alike, site.task, layout, _scaled(root, extract))
        for name, factor in {"counts": root**2, "sums": root, "second": 1}.items():
            total[name].add_(sums[name], alpha=factor)
    return total


def _of_classes(images: ImageSet, classes: Tensor) -> ImageSet:
    return images.subset(classes[images.labels.cpu()].nonzero()[:, 0])


def _kept_features(site: Site, request: Moments) -> Tensor | None:
    """Return, for each network, whether enough persons make each feature active, or ``None`` if none is ever zero."""
    if not request.sparse:
        return None
    return census_total(site, request.feature_census(), active_features)["active"] >= request.minimum_count


def _task_counts(site: Site) -> Tensor:
    return persons.class_counts(site.training_images, len(site.task.names))[site.task.classes]


def _features(site: Site, request: TaskFeatures) -> list[Features]:
    """Return the features of the request's network, and those of the last task's if it has one."""
    networks = {"features": request.feature_extractor, "old features": request.old_feature_extractor}
    features = [Features(site, weights, request.descriptor, slot) for slot, weights in networks.items() if weights]
    if any(each.width != request.width for each in features):
        raise RefusalError("the sums that the server asks for do not fit its network.")
    return features


def _extractors(site: Site, request: TaskFeatures, *, keep: bool) -> list[Extractor]:
    features = _features(site, request)
    return [each.bounded_extractor() if request.sensitivity() else each.extractor(keep=keep) for each in features]


def _only(kept: Tensor | None, extractors: Sequence[Extractor]) -> list[Extractor]:
    """Return extractors that give zero for every feature that is not kept."""

    def masked(own: Tensor, extract: Extractor) -> Extractor:
        return lambda images: extract(images) * own.to(images.compute.device)

    return list(extractors if kept is None else map(masked, kept, extractors))


def _scaled(factor: float, extract: Extractor) -> Extractor:
    """Return an extractor whose features are shorter by this factor, and again in whole steps."""
    return lambda images: noise.in_steps(factor * extract(images))
