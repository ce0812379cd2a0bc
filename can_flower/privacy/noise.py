"""The discrete Gaussian mechanism for the head's sums. The sampler and the accountant are OpenDP's.

Every sum and all noise are whole multiples of ``STEP``, so no rounding happens between an image and what leaves.
"""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from can_flower.head.triangles import diagonal_positions
from can_flower.imports import require_extra
from can_flower.messages import Tensors
from can_flower.privacy.masking import STEP

FEATURE_STEP = math.sqrt(STEP)
"""Features are whole multiples of it, so their products are whole multiples of ``STEP``."""
COARSENESS = {"sums": 1, "counts": math.sqrt(8), "second": math.sqrt(8)}
"""Each part's noise, in deviations. Accuracy rests on the class sums, so they get most of the budget."""
OFF_DIAGONAL = math.sqrt(0.5)
"""An entry off the second moment's diagonal counts twice in its norm, so it needs only this fraction of the noise."""
SENSITIVITY = math.hypot(*(1 / each for each in COARSENESS.values()))
"""A feature of unit length moves each part by at most 1. With each divided by its coarseness, that is √1.25."""
DRAWS_AT_ONCE = 2**14


@cache
def deviation_for(epsilon: float, delta: float) -> float:
    """Return the smallest deviation of the noise on the class sums that keeps one release within (ε, δ)."""
    require_extra("opendp", "privacy")
    from opendp.mod import binary_search

    def suffices(deviation: float) -> bool:
        return epsilon_of(cost_of(deviation), delta) <= epsilon

    return float(binary_search(suffices, bounds=(1e-2, 1e4)))


def coarse_deviation_for(epsilon: float, delta: float) -> float:
    """Return the deviation of the noise on a count, and on the second moment's diagonal."""
    return COARSENESS["second"] * deviation_for(epsilon, delta)


def cost_of(deviation: float) -> float:
    """Return 2ρ of a release in zero-concentrated differential privacy (Canonne et al., 2020). Costs add up."""
    return (SENSITIVITY / deviation) ** 2


def epsilon_of(cost: float, delta: float) -> float:
    """Return the ε that releases of this total cost have at δ."""
    require_extra("opendp", "privacy")
    from opendp.combinators import make_zCDP_to_approxDP

    return float(make_zCDP_to_approxDP(_mechanism(1.0)).map(math.sqrt(cost)).epsilon(delta))


def bounded(features: Tensor) -> Tensor:
    """Return features of at most unit length, whatever the network gave, in whole multiples of ``FEATURE_STEP``.

    They are rounded towards zero, which makes none longer. Float64 adds up the products of 2²⁵ of them exactly.
    """
    return in_steps(functional.normalize(features.double().nan_to_num(0, 0, 0)))


def in_steps(features: Tensor) -> Tensor:
    """Round features towards zero, to whole multiples of ``FEATURE_STEP``."""
    return features.div(FEATURE_STEP).trunc().mul(FEATURE_STEP)


def with_noise(moments: Tensors, sensitivity: Mapping[str, float], variance: float) -> Tensors:
    """Return the moments with noise, which has this variance on the class sums."""
    noisy = {}
    for name, each in moments.items():
        scale = sensitivity[name] * COARSENESS[name] * math.sqrt(variance) / STEP
        noise = _triangle_noise(len(each), scale) if name == "second" else discrete_gaussian(each.numel(), scale)
        steps = each.div(STEP).round().long() + noise.view(each.shape)
        noisy[name] = steps.double().mul(STEP)
    return noisy


def discrete_gaussian(count: int, scale: float) -> Tensor:
    """Draw integers k with exactly the chances exp(−k²/2·scale²), up to a factor. No seed can repeat them."""
    zeros = np.split(np.zeros(count, np.int64), range(DRAWS_AT_ONCE, count, DRAWS_AT_ONCE))
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return torch.cat(list(threads.map(partial(_draw, _mechanism(scale)), zeros)))


def _triangle_noise(length: int, scale: float) -> Tensor:
    noise, diagonal = discrete_gaussian(length, OFF_DIAGONAL * scale), diagonal_positions(length)
    noise[diagonal] = discrete_gaussian(len(diagonal), scale)
    return noise


def _draw(mechanism: Any, zeros: np.ndarray) -> Tensor:
    return torch.tensor(mechanism(zeros), dtype=torch.int64)


def _mechanism(scale: float) -> Any:
    from opendp import domains, measurements, metrics, mod

    mod.enable_features("contrib")
    integers = domains.vector_domain(domains.atom_domain(T="i64"))
    return measurements.make_gaussian(integers, metrics.l2_distance(T="f64"), scale)
