"""How well a model answers: accuracy, recall, precision, confusions and calibration. See docs/guide/evaluating.md.

There are two ways to the same summary. ``summary`` takes one prediction for each image, and costs no more than they do.
``summary_of_sums`` takes tensors of fixed shapes, which sites can add up, and of which one is classes × classes.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from can_flower.messages import Tensors

BINS = 15


class Predictions(NamedTuple):
    """For each image its class, the likeliest class, and the probability of that one."""

    labels: Tensor
    predicted: Tensor
    confidence: Tensor


def top_predictions(labels: Tensor, probabilities: Tensor) -> Predictions:
    """Return each image's likeliest class, on the CPU. A model that answers NaN has a confidence of 0."""
    confidence, predicted = probabilities.detach().nan_to_num(0).max(1)
    return Predictions(labels.cpu().long(), predicted.cpu(), confidence.cpu().double())


def joined(batches: Iterable[Predictions]) -> Predictions:
    """Concatenate the predictions of several batches, or of none."""
    nothing = top_predictions(torch.empty(0), torch.empty(0, 1))
    return Predictions(*map(torch.cat, zip(nothing, *batches, strict=True)))


def sums(predictions: Predictions, classes: int) -> Tensors:
    """Return ``confusion``, true × predicted, and each bin's ``counts``, ``hits`` and sum of ``confidence``.

    The last is float64, and the others are int64.
    """
    confusion = (predictions.labels * classes + predictions.predicted).bincount(minlength=classes**2)
    return {"confusion": confusion.view(classes, classes), **_bin_sums(predictions)}


def summary(predictions: Predictions, names: Sequence[str]) -> dict[str, Any]:
    """Return accuracy, recall, precision, confusions and calibration error, from each image's prediction."""
    pairs, counts = (predictions.labels * len(names) + predictions.predicted).unique(return_counts=True)
    return _summary(pairs, counts, _bin_sums(predictions), names)


def summary_of_sums(totals: Tensors, names: Sequence[str]) -> dict[str, Any]:
    """Return the same summary from the totals of ``sums``."""
    confusion = totals["confusion"].flatten()
    pairs = confusion.nonzero()[:, 0]
    return _summary(pairs, confusion[pairs].long(), totals, names)


def _bin_sums(predictions: Predictions) -> Tensors:
    """Sum the predictions by bin of confidence. Bin b runs from above b/15 up to (b + 1)/15."""
    confidence = predictions.confidence.double()
    bins = ((confidence * BINS).ceil().long() - 1).clamp(0, BINS - 1)
    return {
        "counts": bins.bincount(minlength=BINS),
        "hits": bins[predictions.labels == predictions.predicted].bincount(minlength=BINS),
        "confidence": confidence.new_zeros(BINS).index_add_(0, bins, confidence),
    }


def _summary(pairs: Tensor, counts: Tensor, bins: Tensors, names: Sequence[str]) -> dict[str, Any]:
    """Summarise counts of pairs, each true class × classes + predicted class. A figure of no images is ``None``."""
    confusion: dict[str, dict[str, int]] = {}
    images = dict.fromkeys(names, 0)
    chosen = dict.fromkeys(names, 0)
    for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
        true, predicted = (names[label] for label in divmod(pair, len(names)))
        confusion.setdefault(true, {})[predicted] = count
        images[true] += count
        chosen[predicted] += count
    right = {name: confusion.get(name, {}).get(name, 0) for name in names}
    rows = list(zip(*(bins[key].tolist() for key in ("counts", "hits", "confidence")), strict=True))
    total = sum(images.values())
    return {
        "images": total,
        "accuracy": _percent(sum(right.values()), total),
        "confidence": _percent(sum(confidence for _, _, confidence in rows), total),
        "calibration_error": _percent(sum(abs(hits - confidence) for _, hits, confidence in rows), total),
        "bins": [
            {"images": int(count), "accuracy": _percent(hits, count), "confidence": _percent(confidence, count)}
            for count, hits, confidence in rows
        ],
        "classes": {
            name: {"images": count, "recall": _percent(hits, count), "precision": _percent(hits, chosen[name])}
            for (name, count), hits in zip(images.items(), right.values(), strict=True)
        },
        "confusion": confusion,
    }


def _percent(part: float, whole: float) -> float | None:
    return 100 * part / whole if whole else None
