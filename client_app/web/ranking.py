"""The order in which pictures are worth a person's time. Embeddings have unit length, so a product is a cosine."""

from collections.abc import Callable

import torch
from torch import Tensor

from can_flower.head.gaussian import NEVER
from can_flower.models.classifier import Classifier

REDUNDANCY = 0.5
"""What a picture loses for being just like one that comes before it, against 1 from the least sure to the surest."""
COMPANIONS = 5
"""An unknown picture brings so many that are alike, which is enough to start a class."""
MOST_GROUPED = 2000


def lead(logits: Tensor) -> Tensor:
    """Return by how much each row's likeliest class leads the next."""
    best = logits.topk(min(2, logits.shape[1])).values
    return best[:, 0] - best[:, -1]


def doubt(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return by how much the best other class beats each row's label, which may be negative, and that class."""
    best, rivals = scores.scatter(1, labels[:, None], -torch.inf).max(1)
    return best - scores.gather(1, labels[:, None])[:, 0], rivals


def second_opinion(model: Classifier) -> Callable[[Tensor], Tensor]:
    """Return the scores by which labels are doubted: the head's, and as much again the nearness to each class's mean.

    With more features than pictures, a head learns a wrong label by heart. A mean hardly does.
    """
    if (variation := model.variation) is None:
        return model.head
    means = variation.means[model.head.bias > NEVER / 2]

    def nearness(features: Tensor) -> Tensor:
        return -torch.cdist(features / variation.deviations, variation.means / variation.deviations).square()

    def usual_lead(score: Callable[[Tensor], Tensor]) -> Tensor:
        return lead(score(means)).median().clamp(min=1e-6)

    head_unit, nearness_unit = usual_lead(model.head), usual_lead(nearness)
    return lambda features: model.head(features) / head_unit + nearness(features) / nearness_unit


def most_useful(
    embeddings: Tensor, leads: Tensor, novelty: Tensor, is_unknown: Tensor, labelled: Tensor, count: int
) -> list[list[int]]:
    """Return groups of about ``count`` pictures in all: those that the model is least sure of, and that differ most.

    ``labelled`` has the embeddings of pictures that have a label which the model has yet to learn.
    """
    unsure = leads.argsort(descending=True).argsort() / len(leads)
    centre = embeddings.mean(0)
    centred = torch.nn.functional.normalize(embeddings - centre)
    covered = torch.zeros(len(leads))
    for part in torch.nn.functional.normalize(labelled - centre).split(64) if len(labelled) else ():
        covered = covered.maximum((centred @ part.T).amax(1))
    left = torch.ones(len(leads), dtype=torch.bool)
    groups: list[list[int]] = []
    while left.any() and sum(map(len, groups)) < count:
        first = int((unsure - REDUNDANCY * covered).masked_fill(~left, -torch.inf).argmax())
        left[first] = False
        others = _alike(embeddings, novelty, first, left & is_unknown)[:COMPANIONS] if is_unknown[first] else []
        left[others] = False
        groups.append([first, *others])
        covered = covered.maximum((centred @ centred[groups[-1]].T).amax(1))
    return groups


def unknown_groups(embeddings: Tensor, novelty: Tensor, is_unknown: Tensor, count: int) -> list[list[int]]:
    """Return ``count`` of the unknown pictures, in groups of those that are alike, the largest group first."""
    rows = novelty.masked_fill(~is_unknown, -1).argsort(descending=True)[: min(MOST_GROUPED, int(is_unknown.sum()))]
    embeddings, novelty = embeddings[rows], novelty[rows]
    neighbours = 1 - embeddings @ embeddings.T < novelty
    left = torch.ones(len(rows), dtype=torch.bool)
    groups: list[list[int]] = []
    while left.any() and (room := count - sum(map(len, groups))) > 0:
        first = int(neighbours[:, left].sum(1).masked_fill(~left, -1).argmax())
        left[first] = False
        others = _alike(embeddings, novelty, first, left)
        left[others] = False
        groups.append(rows[[first, *others][:room]].tolist())
    return groups


def _alike(embeddings: Tensor, novelty: Tensor, first: int, among: Tensor) -> list[int]:
    """Return the pictures that are nearer to this one than to any class, the nearest first."""
    distances = 1 - embeddings @ embeddings[first]
    rows = (among & (distances < novelty)).nonzero()[:, 0]
    return rows[distances[rows].argsort()].tolist()
