"""A site's answers about a finished model, from images that it was not fitted on."""

import torch

from can_flower.data.images import ImageSet
from can_flower.evaluation import calibration, classification, scoring
from can_flower.messages import Tensors
from can_flower.messages.exchange import answers
from can_flower.messages.reports import Confidence, Hits
from can_flower.models.classifier import freeze
from can_flower.training.loop import outputs
from client_app.handlers.moments import subset_of
from client_app.site.context import Site

MOST_IMAGES = 1000
MOST_LOGITS = 2**20
"""A site calibrates on no more images than these allow, taken at even steps."""


@answers(Hits)
def evaluate(site: Site, request: Hits) -> Tensors:
    """Score the model on the site's held-out images."""
    task = site.task
    model = freeze(request.model(site.settings), site.compute)
    cells = {cell: scoring.extract_features(model, images) for cell, images in site.images.held_out(task).items()}
    scores = scoring.score(cells, model.head, model.probabilities, task, site.settings.report.top_k)
    judged = classification.sums(scores.predictions, request.classes) if "confusion" in request.layout() else {}
    return {"tally": scores.tally, "checksums": scores.checksums, **judged}


@answers(Confidence)
def calibrate(site: Site, request: Confidence) -> Tensors:
    """Return the sums from which the server fits a temperature and a threshold for unknown images."""
    model = freeze(request.model(site.settings), site.compute)
    by_task = _unfitted_images(site, request)
    most = min(MOST_IMAGES, MOST_LOGITS // request.classes)
    step = 1 + sum(map(len, by_task.values())) // most
    answer = {name: torch.zeros(request.tasks, each, dtype=torch.float64) for name, each in calibration.LENGTHS.items()}
    for index, images in by_task.items():
        if len(images):
            images = images.subset(torch.arange(0, len(images), step))
            features = outputs(model.backbone, images)
            sums = calibration.sums(model.head(features), images.labels, model.head.novelty(features))
            for name, row in sums.items():
                answer[name][index] = row
    return answer


def _unfitted_images(site: Site, request: Confidence) -> dict[int, ImageSet]:
    """Return the images that calibrate, by task. An image of several tasks counts for the last."""
    task = site.task
    if request.set_aside:
        return {task.index: subset_of(site.training_images, "aside", request.set_aside, request.minimum_count)}
    last = {cell: index for index in request.held_tasks for cell in task.cells[index]}
    cells = {index: [cell for cell in task.cells[index] if last[cell] == index] for index in request.held_tasks}
    return {index: site.images.held_together(task, each) for index, each in cells.items()}
