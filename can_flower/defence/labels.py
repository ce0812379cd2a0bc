"""Tells whether one site's labels look swapped or shuffled, by comparing its class means with the others'.

The server does that where it has each site's sums. Under masks each site does it itself, with ``check_own_classes``.
"""

import math
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from can_flower.head.gaussian import MomentSums, evenly
from can_flower.head.triangles import as_triangle, positions

COMPARED_FEATURES = 192
"""Class means are compared on this many of the features."""
SHRINKAGE = 0.05
IMAGES_PER_FEATURE = 4
MAX_CLASSES = 500
"""Of each site, the largest classes are compared."""
REVERSED_COSINE, REVERSED_DEVIATIONS = -0.3, 4.5
EXCESS_DEVIATIONS = 1
"""By so many deviations a gap must be more reversed than one other site with wrong labels could make it look."""
SHUFFLED_FRACTION, SHUFFLED_DEVIATIONS = 0.15, 8
MAX_SWAPS = 3

Fault = Literal["swapped", "mixed", "shuffled"]


class Verdict(NamedTuple):
    """What looks wrong with a site's labels. They are ``mixed`` if no few swaps of two classes explain it."""

    fault: Fault
    pairs: tuple[tuple[int, int], ...] = ()
    strength: float = 0

    def among(self, rows: Tensor) -> Self:
        """Return the same verdict in terms of all classes, if it was reached on these of them."""
        return self._replace(pairs=tuple((int(rows[first]), int(rows[second])) for first, second in self.pairs))


class ClassStatistics(NamedTuple):
    """A site's class counts, with the class means and the within-class scatter matrix of some of the features."""

    counts: Tensor
    means: Tensor
    scatter: Tensor

    @classmethod
    def of(cls, moments: MomentSums) -> Self:
        """Return the statistics of the compared features, from sums over all of them."""
        counts = moments["counts"].clone()
        kept = evenly(moments["sums"].shape[1], COMPARED_FEATURES)
        sums = moments["sums"][:, kept]
        means = sums / counts.clamp(min=1)[:, None]
        return cls(counts, means, moments["second"][positions(kept[:, None], kept)].double() - means.T @ sums)

    @property
    def degrees_of_freedom(self) -> float:
        return float((self.counts - 1).clamp(min=0).sum())

    @property
    def varies(self) -> bool:
        """Whether the images of any class differ from each other."""
        return bool(self.degrees_of_freedom and self.scatter.trace() > 0)

    def variance(self, whitening: Tensor) -> float:
        """Return the mean square distance of a whitened image from its class's mean."""
        return float((whitening * (self.scatter @ whitening)).sum()) / self.degrees_of_freedom


class ClassMeans(NamedTuple):
    """Whitened class means, and for each class the variance of a coordinate of its mean."""

    means: Tensor
    variances: Tensor


def contribution_to_check(moments: MomentSums) -> MomentSums:
    """Return what a site adds to the total that ``check_own_classes`` needs."""
    counts = moments["counts"]
    return moments | {"holders": (counts > 0).long(), "squares": counts.long().square()}


def as_many_sites(statistics: ClassStatistics) -> MomentSums:
    """Return these statistics as the ``contribution_to_check`` of sites that hold one image each."""
    counts, means, scatter = statistics
    sums = counts[:, None] * means
    moments = {"counts": counts, "sums": sums, "second": as_triangle(scatter + means.T @ sums)}
    return moments | {"holders": counts.long(), "squares": counts.long()}


def check_own_classes(own: MomentSums, total: MomentSums) -> Verdict | None:
    """Return what looks wrong with a site's labels, from its ``contribution_to_check`` and the total of all sites'."""
    rest = {name: (total[name] - each).double() for name, each in own.items()}
    rows = shared_classes(own["counts"], rest["holders"].minimum(rest["counts"].floor()))
    site, pool = ClassStatistics.of(own), ClassStatistics.of(rest)
    if len(rows) < 2 or not site.varies:
        return None
    # In the scatter of the total, the site's own swap would pass for spread within the two classes.
    images = site.degrees_of_freedom + pool.degrees_of_freedom
    whitening = whitening_of((site.scatter + pool.scatter) / images, images)
    mine, others = (ClassMeans(each.means[rows] @ whitening, 1 / each.counts[rows]) for each in (site, pool))
    holders = rest["holders"][rows]
    shares = largest_shares(pool.counts[rows], rest["squares"][rows], holders)
    verdict = compare(mine, others, holders, site.variance(whitening), shares)
    return verdict.among(rows) if verdict else None


def largest_shares(counts: Tensor, squares: Tensor, holders: Tensor) -> Tensor:
    """Return the most that one site can hold of each class, from the sums of the holders' counts and their squares.

    This is Samuelson's inequality: none of h numbers is more than √(h − 1) deviations above their mean.
    """
    mean = counts / holders
    variance = (squares / holders - mean.square()).clamp(min=0)
    return (mean + ((holders - 1) * variance).sqrt()) / counts


def shared_classes(counts: Tensor, holders: Tensor) -> Tensor:
    """Return the rows of a site's largest classes among those that other ``holders`` have too."""
    shared = (counts * (holders > 0)).topk(min(MAX_CLASSES, len(counts)))
    return shared.indices[shared.values > 0].sort().values


def whitening_of(covariance: Tensor, images: float) -> Tensor:
    """Return the matrix that makes the within-class covariance the identity. Few images get few features."""
    variances = covariance.diagonal()
    varying = (variances > 1e-6 * variances.mean()).nonzero()[:, 0]
    kept = varying[evenly(len(varying), max(1, int(images / IMAGES_PER_FEATURE)))]
    scale = variances[kept].rsqrt()
    values, vectors = torch.linalg.eigh(covariance[kept][:, kept] * scale.outer(scale))
    whitening = covariance.new_zeros(len(covariance), len(kept))
    whitening[kept] = scale[:, None] * vectors * (values.clamp(min=0) + SHRINKAGE).rsqrt()
    return whitening


def compare(
    own: ClassMeans, others: ClassMeans, holders: Tensor, variance: float, shares: Tensor | None = None
) -> Verdict | None:
    """Return what looks wrong with a site's class means. Swaps are undone one by one, the clearest first.

    ``shares`` has the most that one site can hold of each of the others' classes, where that site may be the wrong one.
    """
    shuffled = looks_shuffled(own, others, variance)
    pairs: list[tuple[int, int]] = []
    strengths = []
    while len(pairs) <= MAX_SWAPS:
        found = reversals(own, others, holders)
        if shares is not None:
            found *= beyond_one_site(own, others, shares, variance)
        if not found.any():
            break
        first, second = divmod(int(found.argmax()), len(found))
        order = torch.arange(len(found))
        order[first], order[second] = second, first
        own = ClassMeans(own.means[order], own.variances[order])
        pairs.append((first, second))
        strengths.append(float(found.max()))
    if shuffled:  # Chance may also have reversed a gap or two.
        return Verdict("shuffled", strength=max(strengths, default=0))
    if not pairs:
        return None
    if len(pairs) > MAX_SWAPS or len({label for pair in pairs for label in pair}) < 2 * len(pairs):
        return Verdict("mixed", strength=strengths[0])
    return Verdict("swapped", tuple(pairs), strengths[0])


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


def beyond_one_site(own: ClassMeans, others: ClassMeans, shares: Tensor, variance: float) -> Tensor:
    """Return, for each two classes, whether their gap is more reversed than one wrong site among the others explains.

    A site that holds the shares p and q of the others' images of two classes, and has swapped them, makes the others'
    gap 1 − p − q times the true one. In that site's domain the gap may be longer, so the allowance is trebled, but
    goes at most halfway to a whole reversal.
    """
    own_noise, others_noise = (each.variances[:, None] + each.variances for each in (own, others))
    own_square = gap_products(own.means, own.means).clamp(min=0)
    true_square = (own_square - own_noise * variance / 2).clamp(min=0)  # Less half of the noise, to be safe.
    explained = (shares[:, None] + shares - 1).clamp(min=0)
    explained = (3 * explained).minimum((1 + explained) / 2)
    excess = -gap_products(own.means, others.means) - explained * true_square
    deviation = ((explained.square() * own_noise + others_noise) * own_square).sqrt()
    return excess > EXCESS_DEVIATIONS * deviation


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
