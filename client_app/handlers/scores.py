"""A site's answers about a finished model, from images that it was not fitted on."""

import torch

from can_flower.data.images import ImageSet
from can_flower.evaluation import calibration, classification, scoring
from can_flower.messages import Payload
from can_flower.messages.scores import Confidence, Hits
from can_flower.models.classifier import freeze
from can_flower.training.loop import outputs
from client_app.handlers.moments import part_of
from client_app.site.context import Site

MOST_IMAGES = 1000
MOST_LOGITS = 2**20
"""A site calibrates on no more images than these allow, taken at even steps."""


def evaluate(site: Site, request: Payload) -> Payload:
    question, task = Hits.of(request), site.task
    model = freeze(question.model(site.settings), site.compute)
    cells = {cell: scoring.extract_features(model, images) for cell, images in site.images.held_out(task).items()}
    scores = scoring.score(cells, model.head, model.probabilities, task, site.settings.report.top_k)
    judged = classification.sums(scores.predictions, question.classes) if "confusion" in question.layout() else {}
    return question.answer({"tally": scores.tally, "checksums": scores.checksums, **judged})


def calibrate(site: Site, request: Payload) -> Payload:
    question = Confidence.of(request)
    model = freeze(question.model(site.settings), site.compute)
    by_task = _unfitted_images(site, question)
    most = min(MOST_IMAGES, MOST_LOGITS // question.classes)
    step = 1 + sum(map(len, by_task.values())) // most
    answer = {
        name: torch.zeros(question.tasks, each, dtype=torch.float64) for name, each in calibration.LENGTHS.items()
    }
    for index, images in by_task.items():
        if len(images):
            images = images.subset(torch.arange(0, len(images), step))
            features = outputs(model.backbone, images)
            for name, row in calibration.sums(
                model.head(features), images.labels, model.head.novelty(features)
            ).items():
                answer[name][index] = row
    return question.answer(answer)


def _unfitted_images(site: Site, question: Confidence) -> dict[int, ImageSet]:
    """By task. An image of several counts for the last."""
    task = site.task
    if question.set_aside:
        return {task.index: part_of(site.images.training(task), "aside", question.set_aside, question.minimum_count)}
    last = {cell: index for index in question.held_tasks for cell in task.cells[index]}
    cells = {index: [cell for cell in task.cells[index] if last[cell] == index] for index in question.held_tasks}
    return {index: site.images.held_together(task, each) for index, each in cells.items()}
