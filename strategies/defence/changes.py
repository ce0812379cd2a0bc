"""Whether a site's change to the model, or to its companion, is longer than the others'."""

import math
from collections.abc import Mapping
from dataclasses import replace

from can_flower.messages import MODEL, Tensors
from strategies.defence.yardstick import FEWEST_COMPARED, Finding, yardstick
from strategies.federation.totals import Update

LENGTH_CLIPPED, LENGTH_NAMED = 3, 10
"""In yardsticks."""
IDLE_LOSS = 0.05
"""A site with a lower loss has next to nothing to learn, so its change is no measure of the others'."""

Start = Mapping[str, Tensors]
"""The trained tensors as they were sent: of ``MODEL``, and of ``COMPANION`` if there is one."""
Lengths = dict[str, float]
"""By group of tensors. In one group, BatchNorm's statistics would drown the weights."""


def is_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var"))


def _group(part: str, name: str) -> str:
    return ("" if part == MODEL else "companion's ") + ("statistics" if is_statistic(name) else "weights")


def measure(update: Update, start: Start, rate: float) -> Lengths:
    """The weights' change is divided by the learning rate, so that all rounds can be compared."""
    lengths: Lengths = {}
    for part, sent in start.items():
        trained = update.weights if part == MODEL else update.parts[part]
        for name, tensor in sent.items():
            if tensor.is_floating_point():
                if not math.isfinite(length := float((trained[name] - tensor).norm())):
                    length = float((trained[name].double() - tensor).norm())
                group = _group(part, name)
                lengths[group] = math.hypot(lengths.get(group, 0), length if is_statistic(name) else length / rate)
    return lengths


def raised(peaks: Mapping[str, Lengths], lengths: Mapping[str, Lengths]) -> dict[str, Lengths]:
    """Each site's longest change so far."""
    return dict(peaks) | {
        site: {group: max(length, peaks.get(site, {}).get(group, 0)) for group, length in own.items()}
        for site, own in lengths.items()
    }


def in_yardsticks(lengths: Mapping[str, Lengths], peaks: Mapping[str, Lengths]) -> dict[str, Lengths]:
    groups = {group for own in peaks.values() for group in own}
    usual = {group: yardstick(own[group] for own in peaks.values() if group in own) for group in groups}
    return {
        site: {group: length / usual[group] for group, length in own.items() if usual.get(group)}
        for site, own in lengths.items()
    }


def length_findings(
    lengths: Mapping[str, Lengths], peaks: Mapping[str, Lengths], images: Mapping[str, int]
) -> dict[str, Finding]:
    """A site with more images than the yardstick takes more steps, and may go as much further."""
    if len(peaks.keys() | lengths.keys()) < FEWEST_COMPARED:
        return {}
    usual, findings = yardstick(images.values()), {}
    for site, ratios in in_yardsticks(lengths, peaks).items():
        ratio, group = max(((ratio, group) for group, ratio in ratios.items()), default=(0, ""))
        if ratio > LENGTH_NAMED * max(1, images[site] / usual):
            findings[site] = Finding("long", f"its change to the {group} is {ratio:,.0f} times as long as the others'")
    return findings


def length_shares(lengths: Mapping[str, Lengths], peaks: Mapping[str, Lengths]) -> dict[str, Lengths]:
    """For each site whose change is too long, the share of it that is as long as the yardstick."""
    shares = {
        site: {group: 1 / ratio for group, ratio in ratios.items() if ratio > LENGTH_CLIPPED}
        for site, ratios in in_yardsticks(lengths, peaks).items()
    }
    return {site: own for site, own in shares.items() if own}


def shortened(update: Update, start: Start, shares: Lengths) -> Update:
    parts = {MODEL: update.weights, **update.parts}
    for part, sent in start.items():
        parts[part] = parts[part] | {
            name: tensor.double().lerp(parts[part][name].double(), shares[_group(part, name)]).to(tensor.dtype)
            for name, tensor in sent.items()
            if tensor.is_floating_point() and _group(part, name) in shares
        }
    return replace(update, weights=parts.pop(MODEL), parts=parts)


def variance_findings(updates: Mapping[str, Update], start: Start) -> dict[str, Finding]:
    """Once the global model has such a variance, every site returns one."""
    sound = [
        (part, name)
        for part, sent in start.items()
        for name, tensor in sent.items()
        if name.endswith("running_var") and tensor.min() >= 0
    ]
    return {
        site: Finding("variance", "it sent a variance below zero, as from a change that is scaled or flipped")
        for site, update in updates.items()
        if any((update.weights if part == MODEL else update.parts[part])[name].min() < 0 for part, name in sound)
    }
