"""Finds the sites whose labels look swapped or shuffled, by comparing their class means with the others'."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from can_flower.config.conflicts import MIN_SITES
from can_flower.head.gaussian import evenly
from strategies.defence.suspects import Finding

SHRINKAGE = 0.05
IMAGES_PER_FEATURE = 4
MAX_CLASS_WEIGHT = 30
"""A site's weight in the mean of a class is its number of images of that class, up to this."""
MAX_CLASSES = 500
"""Of each site, the largest classes are compared."""
REVERSED_COSINE, REVERSED_DEVIATIONS = -0.3, 4.5
SHUFFLED_FRACTION, SHUFFLED_DEVIATIONS = 0.15, 8
MAX_SWAPS = 3


class ClassStatistics(NamedTuple):
    """A site's class counts, with the class means and the within-class scatter matrix of some of the features."""

    counts: Tensor
    means: Tensor
    scatter: Tensor

    @property
    def degrees_of_freedom(self) -> float:
        return float((self.counts - 1).clamp(min=0).sum())


class ClassMeans(NamedTuple):
    """Whitened class means, and for each class the variance of a coordinate of its mean."""

    means: Tensor
    variances: Tensor


def label_findings(statistics: Mapping[str, ClassStatistics], names: Sequence[str]) -> dict[str, Finding]:
    """Name the sites whose classes contradict the others'.

    They are taken out one at a time, the clearest first, since a wrong site makes the right ones look a little wrong.
    """
    statistics = {site: own for site, own in statistics.items() if own.degrees_of_freedom and own.scatter.trace() > 0}
    findings: dict[str, Finding] = {}
    while len(statistics) >= MIN_SITES and (clearest := _clearest_finding(statistics, names)):
        site, finding = clearest
        findings[site] = finding
        del statistics[site]
    return findings


def _clearest_finding(statistics: Mapping[str, ClassStatistics], names: Sequence[str]) -> tuple[str, Finding] | None:
    """Compare each site with the pool of the others, and return the one that differs most plainly, if any does."""
    whitening = _whitening(list(statistics.values()))
    means = {site: each.means @ whitening for site, each in statistics.items()}
    weights = {site: each.counts.clamp(max=MAX_CLASS_WEIGHT) for site, each in statistics.items()}
    # For each class: the site's weight, whether it holds any, and the variance that it adds to a weighted sum.
    contributions = {
        site: (weights[site], weights[site] > 0, weights[site].square() / each.counts.clamp(min=1))
        for site, each in statistics.items()
    }
    totals = sum(torch.stack(each) for each in contributions.values())
    weighted = sum(weights[site][:, None] * means[site] for site in statistics)
    found = []
    for site, site_statistics in statistics.items():
        weight, holders, noise = totals - torch.stack(contributions[site])
        shared = (site_statistics.counts * (holders > 0)).topk(min(MAX_CLASSES, len(names)))
        rows = shared.indices[shared.values > 0].sort().values
        if len(rows) < 2:
            continue
        own = ClassMeans(means[site][rows], 1 / site_statistics.counts[rows])
        pooled = (weighted - weights[site][:, None] * means[site])[rows] / weight[rows, None]
        others = ClassMeans(pooled, noise[rows] / weight[rows].square())
        scatter = float((whitening * (site_statistics.scatter @ whitening)).sum())
        variance = scatter / site_statistics.degrees_of_freedom
        if swaps := _swap_finding(own, others, holders[rows], [names[row] for row in rows]):
            found.append((swaps[0], site, swaps[1]))
        elif looks_shuffled(own, others, variance):
            found.append((0, site, Finding("shuffled", "its classes all look alike, as if its labels were shuffled")))
    return max(found)[1:] if found else None


def _whitening(statistics: Sequence[ClassStatistics]) -> Tensor:
    """Return the matrix that makes the within-class covariance the identity. Few images get few features."""
    weights = [min(each.degrees_of_freedom, 10 * MAX_CLASS_WEIGHT) for each in statistics]
    covariance = torch.zeros_like(statistics[0].scatter)
    for each, weight in zip(statistics, weights, strict=True):
        covariance += each.scatter * (weight / each.degrees_of_freedom)
    covariance /= sum(weights)
    variances = covariance.diagonal()
    images = sum(each.degrees_of_freedom for each in statistics)
    varying = (variances > 1e-6 * variances.mean()).nonzero()[:, 0]
    kept = varying[evenly(len(varying), max(1, int(images / IMAGES_PER_FEATURE)))]
    scale = variances[kept].rsqrt()
    values, vectors = torch.linalg.eigh(covariance[kept][:, kept] * scale.outer(scale))
    whitening = covariance.new_zeros(len(covariance), len(kept))
    whitening[kept] = scale[:, None] * vectors * (values.clamp(min=0) + SHRINKAGE).rsqrt()
    return whitening


def gap_products(left: Tensor, right: Tensor) -> Tensor:
    """Return (left[a] − left[b])·(right[a] − right[b]) for all classes a and b. A shift of all classes cancels."""
    products = left @ right.T
    return products.diagonal()[:, None] + products.diagonal() - products - products.T


def reversals(own: ClassMeans, others: ClassMeans, holders: Tensor) -> Tensor:
    """Return, for each two classes, how far the gap between them points against the others', or 0 if in doubt.

    ``holders`` counts the other sites that hold each class. One for each of the two is one word against another.
    """
    against = -gap_products(own.means, others.means)
    (own_square, own_noise), (others_square, others_noise) = (
        (gap_products(each.means, each.means).clamp(min=0), each.variances[:, None] + each.variances)
        for each in (own, others)
    )
    clear = against > -REVERSED_COSINE * (own_square * others_square).sqrt()
    clear &= against > REVERSED_DEVIATIONS * (own_noise * others_square + others_noise * own_square).sqrt()
    return (against * (clear & (holders[:, None] + holders > 2))).triu(1)


def _swap_finding(
    own: ClassMeans, others: ClassMeans, holders: Tensor, names: Sequence[str]
) -> tuple[float, Finding] | None:
    """Undo the clearest swap until none is left, and return its strength and the finding.

    If a class comes up twice, the labels are mixed in a way that no swaps explain.
    """
    pairs: list[tuple[int, int]] = []
    strengths = []
    while len(pairs) <= MAX_SWAPS and (found := reversals(own, others, holders)).any():
        first, second = divmod(int(found.argmax()), len(names))
        order = torch.arange(len(names))
        order[first], order[second] = second, first
        own = ClassMeans(own.means[order], own.variances[order])
        pairs.append((first, second))
        strengths.append(float(found.max()))
    if not pairs:
        return None
    if len(pairs) > MAX_SWAPS or len({label for pair in pairs for label in pair}) < 2 * len(pairs):
        return strengths[0], Finding("mixed", "its classes contradict those of the other sites")
    return strengths[0], _swapped([(names[first], names[second]) for first, second in pairs])


def _swapped(pairs: Sequence[tuple[str, str]]) -> Finding:
    listed = ", and ".join(f"'{min(pair)}' and '{max(pair)}'" for pair in pairs)
    return Finding(f"swapped {listed}", f"its classes {listed} look swapped")


def looks_shuffled(own: ClassMeans, others: ClassMeans, variance: float) -> bool:
    """Return whether a site's class means lie no further apart than chance puts them, while the others' plainly do.

    ``variance`` is the mean square distance of its images from their class's mean.
    """
    counts = 1 / own.variances

    def between(means: Tensor) -> float:
        return float(counts @ (means - counts @ means / counts.sum()).square().sum(1))

    degrees_of_freedom = len(counts) - 1
    width = own.means.shape[1]
    seen = between(own.means) - degrees_of_freedom * variance
    expected = between(others.means) - width * float((counts * (1 - counts / counts.sum())) @ others.variances)
    deviation = math.sqrt(2 * degrees_of_freedom * max(variance, 1))
    return (
        seen < min(SHUFFLED_FRACTION * expected, SHUFFLED_DEVIATIONS * deviation)
        and expected - seen > SHUFFLED_DEVIATIONS * deviation
    )
