"""The Gaussian mechanism for the head's sums. The deviations come from Google's dp-accounting."""

import math
import os
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from can_flower.imports import require_extra
from can_flower.messages import Tensors
from can_flower.privacy.masking import STEP

COARSENESS = {"sums": 1, "counts": 2, "second": 2}
"""Each part's noise, in deviations. Accuracy rests on the class sums, so they get most of the budget."""
SENSITIVITY = math.hypot(*(1 / each for each in COARSENESS.values()))
"""A feature of unit length moves each part by at most 1. With each divided by its coarseness, that is √1.5."""


@cache
def deviation_for(epsilon: float, delta: float) -> float:
    """Of the noise on every number of the class sums."""
    require_extra("dp_accounting", "privacy")
    from dp_accounting import get_sigma_gaussian

    return SENSITIVITY * float(get_sigma_gaussian(epsilon, delta))


def coarse_deviation_for(epsilon: float, delta: float) -> float:
    """Of the noise on a count, and on an entry of the second moment."""
    return COARSENESS["second"] * deviation_for(epsilon, delta)


def cost_of(deviation: float) -> float:
    """Costs add up: Gaussian releases together are as one whose cost is their sum (Dong et al., 2022, Cor. 3.3)."""
    return (SENSITIVITY / deviation) ** 2


def epsilon_of(cost: float, delta: float) -> float:
    require_extra("dp_accounting", "privacy")
    from dp_accounting import get_epsilon_gaussian

    return float(get_epsilon_gaussian(cost**-0.5, delta)) if cost else 0


def bounded(features: Tensor) -> Tensor:
    """Of unit length, or zero, whatever the network gave."""
    return functional.normalize(features.double().nan_to_num(0, 0, 0))


def secret_normal(count: int) -> Tensor:
    """From the operating system's generator, which no seed of the server's can repeat."""
    whole = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.special.ndtri(torch.from_numpy((whole + 0.5) / 2**52))


def with_noise(tensors: Tensors, sensitivity: Mapping[str, float], variance: float) -> Tensors:
    """Rounded to a step far above that of the noise's own floating numbers, whose last bits can betray a value."""
    noisy = {}
    for name, each in tensors.items():
        deviation = sensitivity[name] * COARSENESS[name] * math.sqrt(variance)
        noise = deviation * secret_normal(each.numel()).view(each.shape)
        noisy[name] = (each + noise).div(STEP).round().mul(STEP)
    return noisy
