"""Choosing the Gaussian head's shrinkage from the sums of the images that were set aside to calibrate it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from can_flower.head.gaussian import Gaussians
from can_flower.head.triangles import lower_square

CANDIDATES = (0.003, 0.03, 0.3, 1.0)
USUAL = 0.3
"""The shrinkage unless held-out images speak against it."""


def expected_errors(weight: Tensor, bias: Tensor, held_out: Gaussians) -> float:
    """Return how many held-out images a head would get wrong, if each class were Gaussian with these moments.

    A class loses to each other one with the chance Φ(−margin/deviation), and at most all its images are wrong.
    """
    labels = held_out.counts.nonzero()[:, 0]
    lower = lower_square(held_out.scatter)
    rows = weight.to(lower)
    spread = (rows @ lower + rows @ lower.T - rows * lower.diagonal()).double()
    spread /= (held_out.counts.sum() - len(labels)).clamp(min=1)
    variances = (spread * weight).sum(1)
    gap_variances = variances[labels, None] + variances - 2 * spread[labels] @ weight.T
    logits = held_out.means[labels] @ weight.T + bias
    margins = logits.gather(1, labels[:, None]) - logits
    losses = torch.special.ndtr(-margins / gap_variances.clamp(min=1e-30).sqrt()).scatter(1, labels[:, None], 0)
    return float(held_out.counts[labels] @ losses.sum(1).clamp(max=1))


def chosen(errors: Sequence[float]) -> float:
    """Return the candidate nearest to ``USUAL`` whose expected errors are within half a standard error of the fewest.

    Held-out images are more like the training images than later ones are, so a small gain on them means nothing.
    """
    most = min(errors) + math.sqrt(min(errors) + 1) / 2
    good = [each for each, own in zip(CANDIDATES, errors, strict=True) if own <= most]
    return min(good, key=lambda each: abs(math.log(each / USUAL)))
