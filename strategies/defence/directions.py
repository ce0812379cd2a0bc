"""Finds the sites whose change to the backbone points against the others'.

That shows only early in a task, while all have much to learn. Later, honest changes cancel, and so oppose each other.
"""

import math
from collections.abc import Mapping, Set

import torch
from torch import Tensor
from torch.nn.functional import normalize

from can_flower.config.conflicts import MIN_SITES
from can_flower.data.tasks import Task
from can_flower.defence.labels import MAX_CLASSES, gap_products
from can_flower.messages import Tensors
from can_flower.messages.training import Update
from strategies.defence.sizes import IDLE_LOSS, is_statistic
from strategies.defence.suspects import Finding

OPPOSED = {1: -0.15, 2: -0.2, 3: -0.2}
"""By round, the cosine below which a change opposes the others'."""
OPPOSED_WITHOUT_NEW_CLASSES = {1: -0.3}
MIN_AGREEMENT = 0.05
"""The mean cosine between two of the others, below which they are no measure."""
MAX_OTHERS = 4
"""A cosine to a sum grows with the number of its terms, so it is scaled to this many."""
DOMINANT_CLASS_FRACTION = 0.9
"""A site with more of its images in one class draws every image to that class, against what the others learn."""


def direction_findings(
    updates: Mapping[str, Update], sent: Tensors, task: Task, number: int, one_class_sites: Set[str]
) -> dict[str, Finding]:
    """Name the sites whose update opposes the others' in the round of this number, the most opposed first.

    ``one_class_sites`` may have nearly all their images in one class, and so oppose the others honestly.
    """
    limit = (OPPOSED if len(task.names) > task.old_count else OPPOSED_WITHOUT_NEW_CLASSES).get(number)
    floating = [name for name, each in sent.items() if name.startswith("backbone.") and each.is_floating_point()]
    weights = {name: sent[name] for name in floating if not is_statistic(name)}
    statistics = {name: sent[name] for name in floating if is_statistic(name)}
    updates = dict(updates)
    findings: dict[str, Finding] = {}
    while limit and weights and len(updates) >= MIN_SITES:
        measured = cosines(updates, weights).items()
        opposed = {site: own for site, (own, others) in measured if own < limit and others > MIN_AGREEMENT}
        flipped = set(opposed) if len(task.classes) < 2 else set()
        if opposed and statistics and number == 1:  # Labels do not enter these, so only a flipped sign turns them.
            flipped |= {site for site, (own, _) in cosines(updates, statistics).items() if own < 0}
        wrong = sorted(opposed.keys() - (one_class_sites - flipped))
        if not wrong:
            break
        site = min(wrong, key=opposed.__getitem__)
        if site in flipped:
            findings[site] = Finding("flipped", "its change points against the others', as if its sign were flipped")
        else:
            pair = " and ".join(f"'{name}'" for name in _most_opposed(updates, site, sent, task))
            reason = f"its change points against the others', most of all for {pair}, which may be swapped"
            findings[site] = Finding(f"opposed {pair}", reason)
        del updates[site]
    return findings


def cosines(updates: Mapping[str, Update], sent: Tensors) -> dict[str, tuple[float, float]]:
    """Return for each site its cosine to the sum of the others' directions, and the mean cosine between two others.

    Idle sites do not count as others, and with fewer than two others both figures are 0. The sum of more than
    ``MAX_OTHERS`` is scaled to that of so many average ones.
    """

    def direction(update: Update) -> Tensor:
        return normalize(torch.cat([(update.weights[name] - each).flatten() for name, each in sent.items()]), dim=0)

    busy = [site for site, update in updates.items() if abs(update.loss) >= IDLE_LOSS]
    total = sum(direction(updates[site]) for site in busy)
    found = dict.fromkeys(updates, (0.0, 0.0))
    for site, update in updates.items():
        count = len(busy) - (site in busy)
        if count >= MIN_SITES - 1:
            own = direction(update)
            others = total - own * (site in busy)
            agreement = (float(others.square().sum()) - count) / (count * (count - 1))
            terms = min(count, MAX_OTHERS)
            length = math.sqrt(max(0, terms + terms * (terms - 1) * agreement))
            found[site] = terms * float((own * others).sum()) / count / (length or 1), agreement
    return found


def _most_opposed(updates: Mapping[str, Update], site: str, sent: Tensors, task: Task) -> list[str]:
    """Return the two classes whose rows of the head this site moves apart as the others move them together."""

    def change(update: Update) -> Tensor:
        return (update.weights["head.weight"] - sent["head.weight"])[task.classes].double()

    own = change(updates[site])
    others = torch.stack([change(update) for name, update in updates.items() if name != site]).sum(0)
    rows = own.norm(dim=1).topk(min(MAX_CLASSES, len(own))).indices
    products = gap_products(own[rows], others[rows]).fill_diagonal_(math.inf)
    return sorted(task.history[-1][rows[row]] for row in divmod(int(products.argmin()), len(rows)))
