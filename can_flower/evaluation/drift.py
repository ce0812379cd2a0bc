"""Whether a batch of pictures is unlike those that a model knows. docs/guide/evaluating.md describes the two signs."""

import math
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

FEWEST_PICTURES, MOST_PICTURES = 20, 512
"""A smaller batch is not judged, and a larger one by so many at even steps."""
MOST_UNKNOWN = 0.5
MOST_AGREEMENT = 0.007
STANDARD_ERRORS = 4
"""An agreement also has to be so far from zero, which few pictures or few features reach by chance."""


class Variation(nn.Module):
    """How known pictures vary: the class means, each feature's deviation about them, and their main directions."""

    means: Tensor
    deviations: Tensor
    directions: Tensor

    def __init__(self, means: Tensor, deviations: Tensor, directions: Tensor) -> None:
        super().__init__()
        for name, tensor in {"means": means, "deviations": deviations, "directions": directions}.items():
            self.register_buffer(name, tensor.float().contiguous())

    @classmethod
    def shaped_like(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls(**{name: torch.empty_like(each) for name, each in tensors.items()})

    def unexplained(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return how each picture departs from its class's mean, less the ways in which known pictures do."""
        residuals = (features - self.means[labels]) / self.deviations
        return residuals - residuals @ self.directions.T @ self.directions


def warning(unknown: float | None, is_shifted: bool) -> str | None:
    """Say how a batch is unlike the known pictures, if it is.

    ``unknown`` is the fraction that is like no class, if the model has a threshold for that.
    """
    if unknown is not None and unknown >= MOST_UNKNOWN:
        sign = f"{unknown:.0%} are like no class"
    elif is_shifted:
        sign = "they all differ in the same way, as with another camera or background"
    else:
        return None
    return (
        f"These pictures are unlike those that the model was calibrated on: {sign}. "
        "It may be wrong more often than its probabilities say. Label some of them, and extend the run."
    )


def agreement(residuals: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the mean cosine between the residuals of pictures of different classes, and its standard error.

    Pictures of one class are not compared, since they may show one object. Without any pair both are zero.
    """
    directions = functional.normalize(residuals)
    cosines = (directions @ directions.T)[labels[:, None] < labels]
    if not len(cosines):
        return 0, 0
    return cosines.mean().item(), math.sqrt(cosines.square().mean().item() / len(cosines))


def is_shifted(residuals: Tensor, labels: Tensor) -> bool:
    """Return whether the residuals agree more than those of known pictures do."""
    mean, error = agreement(residuals, labels)
    return mean > max(MOST_AGREEMENT, STANDARD_ERRORS * error)


def sample_step(pictures: int) -> int:
    """Return the step at which to take pictures from a batch, so that they are at most ``MOST_PICTURES``."""
    return max(1, math.ceil(pictures / MOST_PICTURES))
