"""Calibrated probabilities and the threshold for "unknown", from sums over images that the head was not fitted on.

docs/guide/evaluating.md describes both.
"""

import math
from collections.abc import Mapping
from itertools import product
from typing import Self

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from can_flower.config import Positive, Weight
from can_flower.messages import Tensors

TEMPERATURES = [2 ** (step / 8) for step in range(-24, 137)]
TAILS = (0, 0.1, 0.2, 0.3, 0.45)
CANDIDATES = list(product(TEMPERATURES, TAILS))
NOVELTY_EDGES = torch.logspace(-5, math.log10(2), 513, dtype=torch.float64)
KNOWN_FLAGGED = 0.05
"""The fraction of pictures of known classes that the threshold calls unknown."""
FEWEST_IMAGES = 20
"""The fewest images to calibrate on. With fewer, not even one lies beyond the threshold."""
SMALLEST_PROBABILITY = 1e-4
"""Bounds what one image adds to a loss."""
LENGTHS = {"loss": len(CANDIDATES), "loss_if_wrong": len(CANDIDATES), "novelty": len(NOVELTY_EDGES) - 1}


def softened(logits: Tensor, temperature: float, tail: float) -> Tensor:
    """Return probabilities in proportion to (1 + tail·gap/temperature)^(−1/tail), a gap being below the top logit.

    A tail of 0 is the limit, a softmax with that temperature. A larger one doubts wide gaps more.
    """
    gaps = (logits.amax(1, keepdim=True) - logits) / temperature
    return (-(tail * gaps).log1p() / tail if tail else -gaps).softmax(1)


def sums(logits: Tensor, labels: Tensor, novelty: Tensor) -> Tensors:
    """Return the sums that a calibration is fitted from.

    ``loss`` is each candidate's log loss of the top probability as a forecast of being right, and ``loss_if_wrong``
    what it would be if every answer were wrong. ``novelty`` is a histogram.
    """
    right = logits.argmax(1) == labels
    confidence = torch.stack([softened(logits, *candidate).amax(1) for candidate in CANDIDATES]).double()
    if_right, if_wrong = (-each.clamp(min=SMALLEST_PROBABILITY).log() for each in (confidence, 1 - confidence))
    bins = torch.bucketize(novelty.double().cpu(), NOVELTY_EDGES[1:-1])
    return {
        "loss": torch.where(right, if_right, if_wrong).sum(1).cpu(),
        "loss_if_wrong": if_wrong.sum(1).cpu(),
        "novelty": bins.bincount(minlength=LENGTHS["novelty"]).double(),
    }


def threshold_of(histogram: Tensor) -> float:
    """Return the novelty that a new known image exceeds with chance ``KNOWN_FLAGGED``: rank 0.95·(n + 1) of n."""
    below = histogram.cumsum(0)
    rank = min((1 - KNOWN_FLAGGED) * (below[-1].item() + 1), below[-1].item())
    index = int(torch.searchsorted(below, rank))
    return NOVELTY_EDGES[index + 1].lerp(NOVELTY_EDGES[index], (below[index] - rank) / histogram[index]).item()


class Calibration(BaseModel):
    """A model's fitted temperature, tail and threshold of novelty, and the number of images behind them."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: Positive
    tail: Weight
    threshold: Weight
    images: int

    @classmethod
    def fit(cls, totals: Mapping[str, Tensor], coldest: float = 0) -> Self | None:
        """Choose the candidate with the lowest loss, from this temperature on, or return ``None`` for too few images.

        One imagined mistake joins the real ones, so that a model that made none does not become certain.
        """
        images = int(totals["novelty"].sum())
        if images < FEWEST_IMAGES:
            return None
        losses = totals["loss"] + totals["loss_if_wrong"] / images
        too_cold = torch.tensor([temperature < coldest for temperature, _ in CANDIDATES])
        temperature, tail = CANDIDATES[int(losses.masked_fill(too_cold, math.inf).argmin())]
        return cls(temperature=temperature, tail=tail, threshold=threshold_of(totals["novelty"]), images=images)


def set_aside_count(images: int, fraction: float, minimum_count: int) -> int:
    """Return how many of a site's images of a class calibrate the head. Both parts must reach the minimum count."""
    aside = max(minimum_count, math.floor(fraction * images))
    return aside if fraction and images - aside >= minimum_count else 0
