"""A site's answers about a finished model, from images that it was not fitted on."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from can_flower.data.images import ImageSet
from can_flower.data.tasks import Cell, Task
from can_flower.evaluation import calibration, classification, scoring
from can_flower.messages import Tensors, under
from can_flower.messages.exchange import answers
from can_flower.messages.reports import Confidence, HeldOutCounts, Hits, ModelScores
from can_flower.models.classifier import LinearHead, freeze
from can_flower.models.descriptor import DescriptorOptions
from can_flower.privacy import persons
from can_flower.training.loop import outputs
from client_app.guard.masks import census_total
from client_app.handlers.moments import subset_of
from client_app.site.context import Site
from client_app.site.features import Extractor, Features

MOST_IMAGES = 1000
MOST_LOGITS = 2**20
"""A site calibrates on no more images than these allow, taken at even steps."""


class HeldOut(NamedTuple):
    """How many persons the whole sum holds out in each cell. From the minimum count on, it may have more."""

    counts: Mapping[Cell, int]
    counted_once: Mapping[Cell, int]
    """The same, with each person in only one of their cells."""

    def fewest(self, cells: Sequence[Cell]) -> int:
        """Return a number of persons that these cells together certainly have."""
        return max([sum(self.counted_once[cell] for cell in cells), *(self.counts[cell] for cell in cells)])


@answers(Hits)
def evaluate(site: Site, request: Hits) -> Tensors:
    """Score the model on the held-out images. A class with too few in the whole sum counts only for its task."""
    task, model = site.task, freeze(request.model(site.settings), site.compute)
    held_out, counts = site.images.held_out(task), _held_out_counts(site, request)

    def scores_on(cells: set[Cell]) -> scoring.Scores:
        features = {cell: scoring.extract_features(model, each) for cell, each in held_out.items() if cell in cells}
        return scoring.score(features, model.head, model.probabilities, task, site.settings.report.top_k)

    shown = scores_on({cell for cell in task.all_cells if counts.fewest([cell]) >= request.minimum_count})
    pooled = scores_on(pooled_cells(counts, task, request.minimum_count))
    by_class = classification.sums(shown.predictions, request.classes) if "confusion" in request.layout() else {}
    return {"tally": shown.tally + pooled.tally, "checksums": shown.checksums + pooled.checksums, **by_class}


@answers(Confidence)
def calibrate(site: Site, request: Confidence) -> Tensors:
    """Return the sums from which the server fits a temperature and a threshold for unknown images."""
    extract, head = _extractor_and_head(site, request)
    by_task = _unfitted_images(site, request)
    most = min(MOST_IMAGES, MOST_LOGITS // request.classes)
    step = 1 + sum(map(len, by_task.values())) // most
    answer = {name: torch.zeros(request.tasks, each, dtype=torch.float64) for name, each in calibration.LENGTHS.items()}
    for index, images in by_task.items():
        if len(images):
            images = _thinned(images, step, request.minimum_count)
            features = extract(images)
            sums = calibration.sums(head(features), images.labels, head.novelty(features))
            for name, row in sums.items():
                answer[name][index] = row
    return answer


@answers(HeldOutCounts)
def held_out_counts(site: Site, request: HeldOutCounts) -> Tensors:
    """Count the persons whom the site holds out in each class of each domain, and each also in their smallest only."""
    held_out, cells = site.images.held_out(site.task), site.task.all_cells
    members = {
        cell: set((each.rows if each.groups is None else each.groups).tolist()) for cell, each in held_out.items()
    }
    largest_first = sorted(members, key=lambda cell: -len(members[cell]))
    once = Counter({person: cell for cell in largest_first for person in members[cell]}.values())
    counts = {"counts": [len(members.get(cell, ())) for cell in cells], "counted_once": [once[cell] for cell in cells]}
    return {
        name: torch.tensor(each, dtype=torch.long).clamp(max=request.minimum_count) for name, each in counts.items()
    }


def pooled_cells(held_out: HeldOut, task: Task, minimum_count: int) -> set[Cell]:
    """Return the cells below the minimum count that reach it together with others of the very same tasks."""
    tasks = [set(cells) for cells in task.cells]
    pools = defaultdict(list)
    for cell, count in held_out.counts.items():
        if count < minimum_count:
            pools[tuple(cell in cells for cells in tasks)].append(cell)
    return {cell for pool in pools.values() if held_out.fewest(pool) >= minimum_count for cell in pool}


def _extractor_and_head(site: Site, request: Confidence) -> tuple[Extractor, LinearHead]:
    """Return the model in two parts. Images that are set aside have been summed, so their features may be at hand."""
    if not request.set_aside:
        model = freeze(request.model(site.settings), site.compute)
        return partial(outputs, model.backbone), model.head
    features = Features(site, request.feature_extractor, DescriptorOptions.pick(request.blueprint["descriptor"]))
    head = LinearHead(features.width).load(under("head.", request.scored_head.tensors()))
    return features.extractor(keep=False), site.compute.place(head).requires_grad_(False)


def _held_out_counts(site: Site, request: ModelScores) -> HeldOut:
    total = census_total(site, request.held_out_census(), held_out_counts)
    return HeldOut(*(dict(zip(site.task.all_cells, total[name].tolist(), strict=True)) for name in HeldOut._fields))


def _thinned(images: ImageSet, step: int, minimum_count: int) -> ImageSet:
    """Return the images at even steps, and as many more as keep the minimum count of persons, if they have it."""
    kept = torch.zeros(len(images), dtype=torch.bool)
    kept[:: min(step, max(1, len(images) // minimum_count))] = True
    owners = persons.numbered(images)
    if len(owners[kept].unique()) < minimum_count:
        kept[np.unique(owners.numpy(), return_index=True)[1][:minimum_count]] = True
    return images.subset(kept.nonzero()[:, 0])


def _unfitted_images(site: Site, request: Confidence) -> dict[int, ImageSet]:
    """Return the images that calibrate, for each task that has enough. An image of several counts for the last."""
    task = site.task
    if request.set_aside:
        return {task.index: subset_of(site.training_images, "aside", request.set_aside, request.minimum_count)}
    counts = _held_out_counts(site, request)
    last = {cell: index for index in request.held_tasks for cell in task.cells[index]}
    cells = {index: [cell for cell in task.cells[index] if last[cell] == index] for index in request.held_tasks}
    enough = [index for index, each in cells.items() if counts.fewest(each) >= request.minimum_count]
    return {index: site.images.held_together(task, cells[index]) for index in enough}
