"""Finds the sites whose features all lie off the others', in a direction in which images do not vary.

Another camera moves features too, but mostly along directions in which the images of a class differ anyway.
"""

from collections.abc import Mapping

import torch

from can_flower.config.conflicts import MIN_SITES
from can_flower.defence.labels import ClassStatistics, whitening_of
from strategies.defence.suspects import Finding

OFFSET_SQUARE = 8
"""The square of an offset's whitened length, beyond what chance gives, from which it matters."""
STRETCH = 2
"""Whitening stretches the square of a suspect offset by more than this. For a difference of two images it is 1."""
SHIFTED = Finding(
    "shifted",
    "all its features are shifted, in a direction in which the others' images do not vary",
    excludes=False,
    outcome="It still counts, since unusual images may be the cause.",
)


def offset_findings(statistics: Mapping[str, ClassStatistics]) -> dict[str, Finding]:
    """Name the sites whose features are shifted, the furthest first, since it shifts the others' measure too."""
    statistics = dict(statistics)
    findings = {}
    while len(statistics) >= MIN_SITES:
        counts = torch.stack([each.counts for each in statistics.values()]).sum(0)
        sums = sum(each.counts[:, None] * each.means for each in statistics.values())
        scatter = sum(each.scatter for each in statistics.values())
        degrees = sum(each.degrees_of_freedom for each in statistics.values())
        squares = {}
        for site, own in statistics.items():
            rest = counts - own.counts
            means = (sums - own.counts[:, None] * own.means) / rest.clamp(min=1)[:, None]
            others = ClassStatistics(rest, means, scatter - own.scatter)
            squares[site] = unnatural_offset(own, others, degrees - own.degrees_of_freedom)
        site = max(squares, key=squares.__getitem__)
        if squares[site] <= OFFSET_SQUARE:
            break
        findings[site] = SHIFTED
        del statistics[site]
    return findings


def unnatural_offset(own: ClassStatistics, others: ClassStatistics, degrees_of_freedom: float) -> float:
    """Return the whitened square of what a site adds to all its classes, or 0 if images vary in that direction."""
    weights = own.counts * others.counts / (own.counts + others.counts).clamp(min=1)
    if not (weights.any() and degrees_of_freedom and others.varies):
        return 0
    offset = weights @ (own.means - others.means) / weights.sum()
    covariance = others.scatter / degrees_of_freedom
    whitening = whitening_of(covariance, degrees_of_freedom)
    used = whitening.any(1)
    square = float((offset @ whitening).square().sum())
    standardised = float((offset.square() / covariance.diagonal())[used].sum())
    by_chance = STRETCH * whitening.shape[1] / float(weights.sum())
    return square - by_chance if square > STRETCH * standardised else 0
