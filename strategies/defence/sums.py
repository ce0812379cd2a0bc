"""Finds the sites whose sums of features are impossible, of the wrong scale, or wrongly labelled."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from can_flower.config.conflicts import MIN_SITES
from can_flower.defence.labels import COMPARED_FEATURES, ClassStatistics
from can_flower.head.gaussian import Gaussians, MomentSums, evenly
from can_flower.head.triangles import as_triangle, diagonal, positions
from strategies.defence.labels import label_findings
from strategies.defence.offsets import offset_findings
from strategies.defence.sizes import count_scales
from strategies.defence.suspects import Finding

ROUNDING_TOLERANCE = 1.01
ROUNDING_FLOOR = 1e-6
"""Masks round to a fixed step, so a sum of squares may be too small by this, and by this share of the trace."""
LENGTH_NAMED = 5
"""A site is named if its features are this many times as long, or as short, as the median site's."""
NOISE_DEVIATIONS = 8
IMPOSSIBLE = Finding("impossible", "no images could give its sums of features: they look scaled, or their sign flipped")


class Summary(NamedTuple):
    """What the server keeps of a site's sums to judge them later, which is small however wide the features are.

    ``lengths`` are the root mean square lengths of the features, and of the old model's if those were summed too.
    """

    images: float
    possible: bool
    lengths: Sequence[float] = ()
    classes: ClassStatistics | None = None


def summarise(moments: MomentSums, *, unit_length: bool = False) -> Summary:
    """Summarise one contribution's sums of features."""
    images = float(moments["counts"].sum())
    sound = possible(moments, unit_length=unit_length)
    if not (images and sound):
        return Summary(images, sound)
    lengths = [
        math.sqrt(_diagonal(moments, name).sum() / images) for name in ("second", "old_second") if name in moments
    ]
    return Summary(images, True, lengths, ClassStatistics.of(moments))


def summarise_stored(gaussians: Gaussians, labels: Sequence[int]) -> Summary:
    """Summarise the stored Gaussians as if they were a site, with the statistics of the classes in ``labels``."""
    counts, means = gaussians.counts, gaussians.means
    scatter = as_triangle(gaussians.scatter)
    images = float(counts.sum())
    kept = evenly(means.shape[1], COMPARED_FEATURES)
    squares = diagonal(scatter).sum() + counts @ means.square().sum(1)
    whole = ClassStatistics(counts, means[:, kept], scatter[positions(kept[:, None], kept)].double())
    rows = torch.tensor(labels)
    known = rows < len(counts)
    rows = rows.clamp(max=len(counts) - 1)
    part = ClassStatistics(counts[rows] * known, whole.means[rows], whole.scatter)
    part = part._replace(scatter=whole.scatter * part.degrees_of_freedom / max(whole.degrees_of_freedom, 1))
    return Summary(images, True, [math.sqrt(max(float(squares), 0) / max(images, 1))], part)


def summarise_noisy(moments: MomentSums, deviation: float) -> Summary:
    """Summarise a private run's sums: features are at most 1 long, and each entry has noise of this deviation."""
    counts, sums = moments["counts"], moments["sums"]
    classes, width = sums.shape
    images = float(counts.sum())
    spread = NOISE_DEVIATIONS * deviation
    margin = spread * math.sqrt(classes + width)
    kept = evenly(width, COMPARED_FEATURES)
    second = moments["second"][positions(kept[:, None], kept)].double()
    noise_norm = 2 * deviation * math.sqrt(len(kept))
    within = [
        -margin <= _diagonal(moments, "second").sum() <= ROUNDING_TOLERANCE * images + margin,
        counts.min() >= -spread,
        (sums.norm(dim=1) <= ROUNDING_TOLERANCE * counts + 2 * spread + deviation * math.sqrt(width)).all(),
        _is_covariance(second, slack=(ROUNDING_TOLERANCE - 1) * second.diagonal().abs() + noise_norm + spread),
    ]
    return Summary(max(images, margin), all(within))


def _diagonal(moments: MomentSums, name: str) -> Tensor:
    return diagonal(moments[name]).double()


def _is_covariance(matrix: Tensor, slack: Tensor) -> bool:
    """Return whether a symmetric matrix has no negative eigenvalue, once ``slack`` is added to its diagonal."""
    return not torch.linalg.cholesky_ex(matrix + slack.diag()).info


def possible(moments: MomentSums, *, unit_length: bool = False) -> bool:
    """Return whether any features could give these sums: by their counts, their norms and their covariance."""
    counts, sums = moments["counts"], moments["sums"]
    squares = _diagonal(moments, "second")
    trace = squares.sum()
    if (squares < 0).any() or counts.frac().any() or sums[counts < 1].any():
        return False
    floor = ROUNDING_FLOOR * (1 + trace)
    compared = squares[evenly(len(squares), COMPARED_FEATURES)]
    if not _is_covariance(ClassStatistics.of(moments).scatter, slack=(ROUNDING_TOLERANCE - 1) * compared + floor):
        return False
    bounds = [((sums.square() / counts.clamp(min=1)[:, None]).sum(0), squares + floor)]  # By Cauchy and Schwarz.
    bounds += [(moments["second"].norm(), trace), (trace, counts.sum() if unit_length else trace * counts.any())]
    if "cross" in moments:
        old = _diagonal(moments, "old_second").sum()
        bounds += [(moments["old_second"].norm(), old), (moments["cross"].norm(), (old * trace).sqrt())]
        bounds += [(moments["old_sum"].square().sum(), counts.sum() * old)]
    return all((value <= ROUNDING_TOLERANCE * bound).all() for value, bound in bounds)


def possible_after(before: Gaussians, after: Gaussians) -> bool:
    """Return whether any images could be left after an amendment: by their counts and their covariance."""
    kept = evenly(after.means.shape[1], COMPARED_FEATURES)
    squares = (diagonal(as_triangle(before.scatter)) + before.counts @ before.means.square())[kept]
    slack = (ROUNDING_TOLERANCE - 1) * squares + ROUNDING_FLOOR * (1 + squares.sum())
    scatter = after.scatter[positions(kept[:, None], kept)].double()
    return bool((after.counts >= 0).all()) and _is_covariance(scatter, slack)


def sum_findings(summaries: Mapping[str, Summary], names: Sequence[str]) -> dict[str, Finding]:
    """Name the sites whose sums look wrong. ``names`` are the task's classes."""
    findings = {site: IMPOSSIBLE for site, each in summaries.items() if not each.possible}
    lengths = {site: each.lengths for site, each in summaries.items() if each.lengths}
    if len(lengths) >= MIN_SITES:
        usual = [median(column) for column in zip(*lengths.values(), strict=True)]
        for site, own in lengths.items():
            for ratio in (length / other for length, other in zip(own, usual, strict=True) if other):
                if not 1 / LENGTH_NAMED <= ratio <= LENGTH_NAMED:
                    findings[site] = Finding("length", f"its features are {ratio:.3g} times as long as the others'")
    statistics = {site: each.classes for site, each in summaries.items() if each.classes and site not in findings}
    # A site that claims too many images would set the measure for all others.
    for site, scale in count_scales({site: summaries[site].images for site in statistics}).items():
        counts, means, scatter = statistics[site]
        statistics[site] = ClassStatistics(scale * counts, means, scale * scatter)
    findings |= label_findings(statistics, names)
    return findings | offset_findings({site: each for site, each in statistics.items() if site not in findings})
