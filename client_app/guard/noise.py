"""A site in a private run. It gives one noisy answer for each task, and nothing else that depends on its images."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from can_flower.config.conflicts import UNLISTED
from can_flower.console import say, warn
from can_flower.data.images import ImageSet
from can_flower.data.tasks import Cell, listed_cells
from can_flower.errors import RefusalError
from can_flower.head.exchanges import NoisyMoments
from can_flower.messages import Bundle, Tensors
from can_flower.privacy import noise
from can_flower.training.transfers import on_host
from client_app.guard.account import Account, Release
from client_app.site.context import Site
from client_app.site.learnt import hashes_of

ROUNDING = 1 + 1e-9


def public_counts(site: Site) -> dict[Cell, int]:
    """Return the counts that the site claims, whatever it holds: one image of every listed class."""
    cells = site.task.cells[-1] if site.envelope.history else listed_cells(site.settings)
    if not cells:
        raise RefusalError(UNLISTED)
    _require_budget(site, _planned(site, cells), [*site.envelope.earlier_stages, site.envelope.stage])
    return dict.fromkeys(cells, 1)


def with_noise(handler: Callable[[Site, Any], Tensors]) -> Callable[[Site, Any], Tensors]:
    """Return the handler with noise on its answer, and with the site's account charged for it.

    A repeated request gets the stored answer. Noise is added to that only if fewer sites now share the noise.
    """

    def answer(site: Site, request: NoisyMoments) -> Tensors:
        envelope, account = site.envelope, Account(site.account)
        planned = _planned(site, site.task.cells[-1])
        name = _request_name(site, request, planned)
        if stored := account.releases.get(name):
            if not (earlier := account.answers.get(stored.answer)):
                raise RefusalError("its stored answer to this request is lost, and a new one would cost privacy again.")
            sums, planned = earlier.tensors(), stored
        else:
            _require_budget(site, planned, envelope.earlier_stages)
            site.training_images = _affordable_images(site, account, name, planned)
            sums = on_host(handler(site, request))
        variance = _deviation(site) ** 2 / site.vouched
        if planned.variance < variance:
            sums = noise.with_noise(sums, request.sensitivity(), variance - planned.variance)
            planned.variance = variance
            account.store(name, planned, Bundle.of(sums))
        site.disclosure |= {"epsilon": site.settings.privacy.epsilon, "noise": planned.variance**0.5}
        return sums

    return answer


def _request_name(site: Site, request: NoisyMoments, planned: Release) -> str:
    """Return the hash by which the account knows a request. Stored accounts depend on its form."""
    envelope = site.envelope
    extractor = request.feature_extractor.digest
    fields = [planned.model_dump(), envelope.history, site.request.values, envelope.digests, extractor]
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _deviation(site: Site) -> float:
    privacy = site.settings.privacy
    return noise.deviation_for(privacy.epsilon, privacy.delta)


def _planned(site: Site, cells: list[Cell]) -> Release:
    """Return what an answer would cost. A class is also charged under each name that the server says it once had."""
    envelope, data = site.envelope, site.settings.data
    former = [(domain, old) for domain, name in cells for old, new in envelope.aliases.items() if new == name]
    reading = json.dumps([data.image_size, data.bits, data.domains])
    cost = noise.cost_of(_deviation(site))
    return Release(run=envelope.run, stage=envelope.stage, reading=reading, cells=[*cells, *former], cost=cost)


def _affordable(site: Site) -> float:
    """Return the most that an image may ever cost."""
    if not (site.policy and site.policy.epsilon):
        return np.inf
    return ROUNDING * noise.cost_of(noise.deviation_for(site.policy.epsilon, site.policy.delta))


def _require_budget(site: Site, planned: Release, exempt: list[str]) -> None:
    """Refuse a release that the policy's budget cannot pay for. The ``exempt`` stages' images are not used again."""
    total = Account(site.account).most_spent_on_a_class(planned, exempt) + planned.cost
    if site.policy and total > _affordable(site):
        epsilon = noise.epsilon_of(total, site.policy.delta)
        cause = f"with this run a class's images would have cost {epsilon:.3g}, and {site.policy.epsilon:g} is allowed"
        raise RefusalError.by_policy("epsilon", cause)


def _affordable_images(site: Site, account: Account, name: str, planned: Release) -> ImageSet:
    """Return the task's images that have budget left, once the account has noted them."""
    images = site.training_images
    pixels = images.pixels.cpu().numpy()
    hashes = hashes_of(pixels[row] for row in images.rows.tolist())
    within = account.spent_on_images(hashes, planned.reading) + planned.cost <= _affordable(site)
    if not within.all():  # A refusal would tell the server that they are here.
        warn(f"{(~within).sum()} images have spent their privacy budget under another class's name, and are left out.")
    account.note_images(name, hashes[within])
    if site.node.name:
        epsilon = site.settings.privacy.epsilon
        say(f"{within.sum():,} images enter noisy sums, at a cost of epsilon {epsilon:g} each.")
    return images.subset(torch.from_numpy(within).nonzero()[:, 0])
