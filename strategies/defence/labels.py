"""Finds the sites whose labels look swapped or shuffled, where the server has each site's or group's own sums."""

from collections.abc import Mapping, Sequence

import torch

from can_flower.config.conflicts import MIN_SITES
from can_flower.defence.labels import ClassMeans, ClassStatistics, Verdict, compare, shared_classes, whitening_of
from strategies.defence.suspects import Finding

MAX_CLASS_WEIGHT = 30
"""A site's weight in the mean of a class is its number of images of that class, up to this."""


def label_findings(statistics: Mapping[str, ClassStatistics], names: Sequence[str]) -> dict[str, Finding]:
    """Name the sites whose classes contradict the others'.

    They are taken out one at a time, the clearest first, since a wrong site makes the right ones look a little wrong.
    """
    statistics = {site: own for site, own in statistics.items() if own.varies}
    findings: dict[str, Finding] = {}
    while len(statistics) >= MIN_SITES and (clearest := _clearest_finding(statistics, names)):
        site, finding = clearest
        findings[site] = finding
        del statistics[site]
    return findings


def finding_of(verdict: Verdict, names: Sequence[str]) -> Finding:
    """Put a verdict on a site's labels into words. ``names`` are the task's classes."""
    if verdict.fault == "shuffled":
        return Finding("shuffled", "its classes all look alike, as if its labels were shuffled")
    if verdict.fault == "mixed" or not verdict.pairs:
        return Finding("mixed", "its classes contradict those of the other sites")
    pairs = [(names[first], names[second]) for first, second in verdict.pairs]
    listed = ", and ".join(f"'{min(pair)}' and '{max(pair)}'" for pair in pairs)
    return Finding(f"swapped {listed}", f"its classes {listed} look swapped")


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
        rows = shared_classes(site_statistics.counts, holders)
        if len(rows) < 2:
            continue
        own = ClassMeans(means[site][rows], 1 / site_statistics.counts[rows])
        pooled = (weighted - weights[site][:, None] * means[site])[rows] / weight[rows, None]
        others = ClassMeans(pooled, noise[rows] / weight[rows].square())
        if verdict := compare(own, others, holders[rows], site_statistics.variance(whitening)):
            found.append((verdict.strength, site, finding_of(verdict.among(rows), names)))
    return max(found)[1:] if found else None


def _whitening(statistics: Sequence[ClassStatistics]) -> torch.Tensor:
    """Return the whitening of the sites' mean covariance, in which no site weighs much more than the others."""
    weights = [min(each.degrees_of_freedom, 10 * MAX_CLASS_WEIGHT) for each in statistics]
    covariance = torch.zeros_like(statistics[0].scatter)
    for each, weight in zip(statistics, weights, strict=True):
        covariance += each.scatter * (weight / each.degrees_of_freedom)
    return whitening_of(covariance / sum(weights), sum(each.degrees_of_freedom for each in statistics))
