"""A model's hits on labelled images, by task. The evaluator and the sites count them alike."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from can_flower.data.images import ImageSet
from can_flower.data.tasks import Cell, Task
from can_flower.evaluation import classification
from can_flower.evaluation.classification import Predictions
from can_flower.models.classifier import Classifier
from can_flower.training.loop import outputs

LOGITS_AT_ONCE = 2**22


class CellFeatures(NamedTuple):
    """The features of the images of one class in one domain."""

    features: Tensor
    checksum: int
    """A sum of 16 bits from each image, so it depends neither on their order nor on which site has them."""


class Scores(NamedTuple):
    """A model's hits by task, each task's checksum of its images, and the prediction for each image."""

    tally: Tensor
    """A column for each task so far, and a last one for all.

    The rows count the images, the right answers, those in the top k, and those right among the classes of the
    image's task. An image of two tasks counts twice in that row, so its last column is unused.
    """
    checksums: Tensor
    predictions: Predictions


def extract_features(model: Classifier, images: ImageSet) -> CellFeatures:
    """Run the model's backbone on one cell's images, and take their checksum."""
    pixels = images.pixels.cpu().numpy()
    checksum = sum(zlib.crc32(pixels[row].data) >> 16 for row in images.rows.tolist())
    return CellFeatures(outputs(model.backbone, images), checksum)


def score(
    cells: Mapping[Cell, CellFeatures],
    head: Callable[[Tensor], Tensor],
    probabilities: Callable[[Tensor], Tensor],
    task: Task,
    top_k: int,
) -> Scores:
    """Score a head on the features of every task so far. It holds few logits at a time."""
    tally = torch.zeros(4, len(task.cells) + 1, dtype=torch.long)
    checksums, predictions = [], []
    counted: set[Cell] = set()
    for index, (named, names) in enumerate(zip(task.cells, task.history, strict=True)):
        present = [cell for cell in named if cell in cells]
        checksums.append(sum(cells[cell].checksum for cell in present))
        classes = torch.tensor([task.labels[name] for name in names])
        for repeated in (False, True):
            chosen = [cell for cell in present if (cell in counted) == repeated]
            for features, labels in _batches(cells, chosen, task):
                logits = head(features).cpu()
                best = logits.topk(min(top_k, logits.shape[1])).indices
                hits = (
                    logits.argmax(1) == labels,
                    best == labels[:, None],
                    classes[logits[:, classes].argmax(1)] == labels,
                )
                column = torch.tensor([len(labels), *(int(each.sum()) for each in hits)])
                tally[:, index] += column
                if not repeated:
                    tally[:3, -1] += column[:3]
                    predictions.append(classification.top_predictions(labels, probabilities(logits)))
        counted.update(present)
    return Scores(tally, torch.tensor(checksums), classification.joined(predictions))


def _batches(cells: Mapping[Cell, CellFeatures], chosen: list[Cell], task: Task) -> Iterator[tuple[Tensor, Tensor]]:
    if chosen:
        features = [cells[cell].features for cell in chosen]
        labels = torch.tensor([task.labels[name] for _, name in chosen])
        labels = labels.repeat_interleave(torch.tensor([len(each) for each in features]))
        size = LOGITS_AT_ONCE // len(task.names)
        yield from zip(torch.cat(features).split(size), labels.split(size), strict=True)
