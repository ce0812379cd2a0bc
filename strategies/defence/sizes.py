"""Finds the sites that claim too many images or send too large an update, and scales those down.

Both are measured in multiples of a reference size, which the bad sites cannot have set.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from can_flower.config.conflicts import MIN_SITES
from can_flower.messages import MODEL, Tensors
from can_flower.messages.training import Update
from strategies.defence.suspects import Finding

COUNT_CAPPED, COUNT_NAMED = 4, 20
"""Above these multiples of the reference size, an image count is capped, and its site is named."""
NORM_CLIPPED, NORM_NAMED = 3, 10
"""The same for the norm of an update."""
MIN_REFERENCE_COUNT = 50
"""The reference size of image counts is at least this, so that tiny sites do not make a small one look large."""
IDLE_LOSS = 0.05
"""A site with a lower loss has next to nothing to learn, so its update is no measure of the others'."""

Start = Mapping[str, Tensors]
"""The trained tensors as they were sent: of ``MODEL``, and of ``COMPANION`` if there is one."""
Norms = dict[str, float]
"""An update's norm in each group of tensors. In one group, BatchNorm's statistics would drown the weights."""


def tolerated_bad_sites(sites: int) -> int:
    """Return how many of the sites may be bad for the rules to hold: fewer than a third, but at least one."""
    return max(1, (sites - 1) // 3)


def reference_size(sizes: Iterable[float]) -> float:
    """Return the largest size that the bad sites cannot have set: with f of them, the (f + 1)-th largest.

    A median would make many small sites the measure of the large ones.
    """
    ranked = sorted(sizes, reverse=True)
    return ranked[min(tolerated_bad_sites(len(ranked)), len(ranked) - 1)] if ranked else 0


def count_findings(counts: Mapping[str, float]) -> dict[str, Finding]:
    """Name the sites that claim far too many images. A large site may be honest, so none is excluded."""
    if sum(count > 0 for count in counts.values()) < MIN_SITES:
        return {}
    reference = reference_size(counts.values())
    return {
        site: Finding(
            "count",
            f"it claims {count:,.0f} images, where other large sites have {reference:,.0f}",
            excludes=False,
            outcome="Its weight is capped.",
        )
        for site, count in counts.items()
        if count > COUNT_NAMED * max(MIN_REFERENCE_COUNT, reference)
    }


def count_scales(counts: Mapping[str, float]) -> dict[str, float]:
    """Return, for each site that claims too many images, the factor that brings its count to the reference size."""
    reference = max(MIN_REFERENCE_COUNT, reference_size(counts.values()))
    return {site: reference / count for site, count in counts.items() if count > COUNT_CAPPED * reference}


def update_norms(update: Update, start: Start, rate: float) -> Norms:
    """Return the norms of what a site changed. That of the weights is per unit of learning rate, so rounds compare."""
    norms: Norms = {}
    for part, sent in start.items():
        trained = _trained(update, part)
        for name, tensor in sent.items():
            if tensor.is_floating_point():
                norm = float((trained[name] - tensor).norm())
                if not math.isfinite(norm):
                    norm = float((trained[name].double() - tensor).norm())
                group = _group(part, name)
                norms[group] = math.hypot(norms.get(group, 0), norm if is_statistic(name) else norm / rate)
    return norms


def peak_norms(peaks: Mapping[str, Norms], norms: Mapping[str, Norms]) -> dict[str, Norms]:
    """Return each site's largest norms so far, from its earlier peaks and this round's norms."""
    return dict(peaks) | {
        site: {group: max(norm, peaks.get(site, {}).get(group, 0)) for group, norm in own.items()}
        for site, own in norms.items()
    }


def norm_findings(
    norms: Mapping[str, Norms], peaks: Mapping[str, Norms], images: Mapping[str, int]
) -> dict[str, Finding]:
    """Name the sites whose update is far too large."""
    return {
        site: Finding("long", f"its change to the {group} is {ratio:,.0f} times as long as the others'")
        for site, (ratio, group) in _outsized(norms, peaks, images).items()
    }


def tensor_norms(tensors: Tensors) -> Norms:
    """Return the norm of each tensor."""
    return {name: float(tensor.double().norm()) for name, tensor in tensors.items()}


def sum_findings(norms: Mapping[str, Norms], images: Mapping[str, int]) -> dict[str, Finding]:
    """Name the sites that send a far larger sum than their images would give."""
    return {
        site: Finding("large", f"its {name!r} is {ratio:,.0f} times as large as the others'")
        for site, (ratio, name) in _outsized(norms, norms, images).items()
    }


def norm_scales(norms: Mapping[str, Norms], peaks: Mapping[str, Norms]) -> dict[str, dict[str, float]]:
    """Return, for each site whose update is too large, the factors by group that bring it to the reference size."""
    scales = {
        site: {group: 1 / ratio for group, ratio in ratios.items() if ratio > NORM_CLIPPED}
        for site, ratios in _relative_norms(norms, peaks).items()
    }
    return {site: own for site, own in scales.items() if own}


def clipped(update: Update, start: Start, scales: Mapping[str, float]) -> Update:
    """Return the update with its change in each group of tensors multiplied by that group's factor."""
    parts = {MODEL: update.weights, **update.parts}
    for part, sent in start.items():
        parts[part] = parts[part] | {
            name: tensor.double().lerp(parts[part][name].double(), scales[_group(part, name)]).to(tensor.dtype)
            for name, tensor in sent.items()
            if tensor.is_floating_point() and _group(part, name) in scales
        }
    return replace(update, weights=parts.pop(MODEL), parts=parts)


def variance_findings(updates: Mapping[str, Update], start: Start) -> dict[str, Finding]:
    """Name the sites that return a negative BatchNorm variance where they were sent none."""
    variances = [
        (part, name)
        for part, sent in start.items()
        for name, tensor in sent.items()
        if name.endswith("running_var") and tensor.min() >= 0
    ]
    return {
        site: Finding("variance", "it sent a variance below zero, as from a change that is scaled or flipped")
        for site, update in updates.items()
        if any(_trained(update, part)[name].min() < 0 for part, name in variances)
    }


def is_statistic(name: str) -> bool:
    """Return whether the tensor of this name is one of BatchNorm's running statistics."""
    return name.endswith(("running_mean", "running_var"))


def _trained(update: Update, part: str) -> Tensors:
    return update.weights if part == MODEL else update.parts[part]


def _group(part: str, name: str) -> str:
    return ("" if part == MODEL else "companion's ") + ("statistics" if is_statistic(name) else "weights")


def _outsized(
    norms: Mapping[str, Norms], peaks: Mapping[str, Norms], images: Mapping[str, int]
) -> dict[str, tuple[float, str]]:
    """Return the largest relative norm of each site where it is far too large, with its group.

    A site with k times the reference count of images may go k times as far.
    """
    if len(peaks.keys() | norms.keys()) < MIN_SITES:
        return {}
    reference_count = reference_size(images.values())
    outsized = {}
    for site, ratios in _relative_norms(norms, peaks).items():
        ratio, group = max(((ratio, group) for group, ratio in ratios.items()), default=(0, ""))
        if ratio > NORM_NAMED * max(1, images[site] / reference_count):
            outsized[site] = ratio, group
    return outsized


def _relative_norms(norms: Mapping[str, Norms], peaks: Mapping[str, Norms]) -> dict[str, Norms]:
    """Return the norms as multiples of the reference size of the sites' peaks."""
    groups = {group for own in peaks.values() for group in own}
    reference = {group: reference_size(own[group] for own in peaks.values() if group in own) for group in groups}
    return {
        site: {group: norm / reference[group] for group, norm in own.items() if reference.get(group)}
        for site, own in norms.items()
    }
