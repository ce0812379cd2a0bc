"""Whether a site's classes are those of the others, from the mean and the spread of their features."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from can_flower.head.gaussian import evenly
from strategies.defence.yardstick import FEWEST_COMPARED, Finding

SHRINKAGE = 0.05
IMAGES_PER_FEATURE = 4
FULL_VOICE = 30
"""A site with more images of a class has no more say in what that class looks like."""
MOST_CLASSES = 500
"""Of each site, the largest classes are compared."""
REVERSED_COSINE, REVERSED_DEVIATIONS = -0.3, 4.5
BLURRED_SHARE, BLURRED_DEVIATIONS = 0.15, 8
MOST_SWAPS = 3


class Sketch(NamedTuple):
    """A site's class counts, and of some features its class means and the square scatter about them."""

    counts: Tensor
    means: Tensor
    scatter: Tensor

    @property
    def freedom(self) -> float:
        return float((self.counts - 1).clamp(min=0).sum())


class Classes(NamedTuple):
    """Class means in units of the spread within classes, and the variance of each of their coordinates."""

    means: Tensor
    variances: Tensor


def label_findings(sketches: Mapping[str, Sketch], names: Sequence[str]) -> dict[str, Finding]:
    """One site at a time, the clearest first, since a wrong site makes the right ones look a little wrong."""
    sketches = {site: each for site, each in sketches.items() if each.freedom and each.scatter.trace() > 0}
    findings: dict[str, Finding] = {}
    while len(sketches) >= FEWEST_COMPARED and (worst := _worst(sketches, names)):
        findings[worst[0]] = worst[1]
        del sketches[worst[0]]
    return findings


def _worst(sketches: Mapping[str, Sketch], names: Sequence[str]) -> tuple[str, Finding] | None:
    whitening = _whitening(list(sketches.values()))
    means = {site: each.means @ whitening for site, each in sketches.items()}
    voices = {site: each.counts.clamp(max=FULL_VOICE) for site, each in sketches.items()}
    # For each class: the site's voice, whether it holds any, and the noise that it brings to a weighted sum.
    shares = {
        site: (voices[site], voices[site] > 0, voices[site].square() / each.counts.clamp(min=1))
        for site, each in sketches.items()
    }
    totals = sum(torch.stack(each) for each in shares.values())
    weighted = sum(voices[site][:, None] * means[site] for site in sketches)
    found = []
    for site, sketch in sketches.items():
        voice, holders, noise = totals - torch.stack(shares[site])
        shared = (sketch.counts * (holders > 0)).topk(min(MOST_CLASSES, len(names)))
        if len(rows := shared.indices[shared.values > 0].sort().values) < 2:
            continue
        own = Classes(means[site][rows], 1 / sketch.counts[rows])
        pooled = (weighted - voices[site][:, None] * means[site])[rows] / voice[rows, None]
        others = Classes(pooled, noise[rows] / voice[rows].square())
        spread = float((whitening * (sketch.scatter @ whitening)).sum()) / sketch.freedom
        if swaps := _swaps(own, others, holders[rows], [names[row] for row in rows]):
            found.append((swaps[0], site, swaps[1]))
        elif blurred(own, others, spread):
            found.append((0, site, Finding("shuffled", "its classes all look alike, as if its labels were shuffled")))
    return max(found)[1:] if found else None


def _whitening(sketches: Sequence[Sketch]) -> Tensor:
    """The map under which the spread within classes is 1 in every direction. Few images get few features."""
    weights = [min(each.freedom, 10 * FULL_VOICE) for each in sketches]
    covariance = torch.zeros_like(sketches[0].scatter)
    for each, weight in zip(sketches, weights, strict=True):
        covariance += each.scatter * (weight / each.freedom)
    covariance /= sum(weights)
    variances, images = covariance.diagonal(), sum(each.freedom for each in sketches)
    varying = (variances > 1e-6 * variances.mean()).nonzero()[:, 0]
    kept = varying[evenly(len(varying), max(1, int(images / IMAGES_PER_FEATURE)))]
    scale = variances[kept].rsqrt()
    values, vectors = torch.linalg.eigh(covariance[kept][:, kept] * scale.outer(scale))
    whitening = covariance.new_zeros(len(covariance), len(kept))
    whitening[kept] = scale[:, None] * vectors * (values.clamp(min=0) + SHRINKAGE).rsqrt()
    return whitening


def gap_products(left: Tensor, right: Tensor) -> Tensor:
    """For each two classes a and b, (left[a] − left[b])·(right[a] − right[b]). What a site adds to all cancels."""
    products = left @ right.T
    return products.diagonal()[:, None] + products.diagonal() - products - products.T


def reversals(own: Classes, others: Classes, holders: Tensor) -> Tensor:
    """For each two classes, how far the gap between them points against the others', or 0 where that is in doubt.

    Where a single other site holds each of the two, it is one word against another.
    """
    against = -gap_products(own.means, others.means)
    (own_square, own_noise), (others_square, others_noise) = (
        (gap_products(each.means, each.means).clamp(min=0), each.variances[:, None] + each.variances)
        for each in (own, others)
    )
    clear = against > -REVERSED_COSINE * (own_square * others_square).sqrt()
    clear &= against > REVERSED_DEVIATIONS * (own_noise * others_square + others_noise * own_square).sqrt()
    return (against * (clear & (holders[:, None] + holders > 2))).triu(1)


def _swaps(own: Classes, others: Classes, holders: Tensor, names: Sequence[str]) -> tuple[float, Finding] | None:
    """Undoes the clearest swap until none is left. If a class comes up twice, no swaps explain the site."""
    pairs, strengths = list[tuple[int, int]](), []
    while len(pairs) <= MOST_SWAPS and (found := reversals(own, others, holders)).any():
        first, second = divmod(int(found.argmax()), len(names))
        order = torch.arange(len(names))
        order[first], order[second] = second, first
        own = Classes(own.means[order], own.variances[order])
        pairs.append((first, second))
        strengths.append(float(found.max()))
    if not pairs:
        return None
    if len(pairs) > MOST_SWAPS or len({label for pair in pairs for label in pair}) < 2 * len(pairs):
        return strengths[0], Finding("mixed", "its classes contradict those of the other sites")
    return strengths[0], swapped([(names[first], names[second]) for first, second in pairs])


def swapped(pairs: Sequence[tuple[str, str]]) -> Finding:
    listed = ", and ".join(f"'{min(pair)}' and '{max(pair)}'" for pair in pairs)
    return Finding(f"swapped {listed}", f"its classes {listed} look swapped")


def blurred(own: Classes, others: Classes, spread: float) -> bool:
    """Whether a site's class means lie no further apart than chance puts them, where the others' plainly do.

    ``spread`` is the mean square distance of its images from their class's mean.
    """
    counts = 1 / own.variances

    def between(means: Tensor) -> float:
        return float(counts @ (means - counts @ means / counts.sum()).square().sum(1))

    freedom, width = len(counts) - 1, own.means.shape[1]
    seen = between(own.means) - freedom * spread
    expected = between(others.means) - width * float((counts * (1 - counts / counts.sum())) @ others.variances)
    deviation = math.sqrt(2 * freedom * max(spread, 1))
    return (
        seen < min(BLURRED_SHARE * expected, BLURRED_DEVIATIONS * deviation)
        and expected - seen > BLURRED_DEVIATIONS * deviation
    )
