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
from can_flower.data.marks import HASH, hashes_of
from can_flower.data.tasks import Cell, listed_cells
from can_flower.errors import RefusalError
from can_flower.head.exchanges import NoisyMoments
from can_flower.messages import Bundle, Tensors
from can_flower.privacy import noise
from can_flower.training.transfers import on_host
from client_app.guard.account import Account, Release
from client_app.site.context import Site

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
        account, release = Account(site.account), _planned(site, site.task.cells[-1])
        sites = site.vouched
        if name := _answered_as(site, request, account, release):
            release = account.releases[name]
            sums, lacking = _stored_answer(site, account, release), 1 / sites - 1 / release.sites
        else:
            name = _request_name(site, request, release)
            _require_budget(site, release, site.envelope.earlier_stages)
            site.training_images = _affordable_images(site, account, name, release)
            sums, lacking = on_host(handler(site, request)), 1 / sites
        if lacking > 0:
            sums = noise.with_noise(sums, request.sensitivity(), lacking * noise.SENSITIVITY**2 / release.cost)
            release.variance = release.sensitivity**2 / release.cost / sites
            account.store(name, release, Bundle.of(sums))
        site.release = name
        site.disclosure |= {"epsilon": _epsilon_paid(site, release), "noise": release.variance**0.5}
        return sums

    return answer


def _answered_as(site: Site, request: NoisyMoments, account: Account, planned: Release) -> str | None:
    """Return the name of the release that has answered this request, at whatever cost it then had."""
    for cost in sorted({release.cost for release in account.releases.values()}):
        if (name := _request_name(site, request, planned.model_copy(update={"cost": cost}))) in account.releases:
            return name
    return None


def _request_name(site: Site, request: NoisyMoments, planned: Release) -> str:
    """Return the hash by which the account knows a request. Stored accounts depend on its form."""
    envelope = site.envelope
    extractor = request.feature_extractor.digest
    release = planned.model_dump(exclude={"sensitivity"})
    fields = [release, envelope.history, site.request.values, envelope.digests, extractor]
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _stored_answer(site: Site, account: Account, release: Release) -> Tensors:
    if release.sites > 1 and not site.envelope.masks:  # Less this site's answer, their sum would have too little noise.
        raise RefusalError("its noise is a part of a masked sum's, so its answer to this request never leaves alone.")
    if not (answer := account.answers.get(release.answer)):
        raise RefusalError("its stored answer to this request is lost, and a new one would cost privacy again.")
    return answer.tensors()


def _epsilon_paid(site: Site, release: Release) -> float | None:
    """Return the ε of a release at the run's δ. It is the run's own, unless the answer was stored under another."""
    privacy = site.settings.privacy
    as_asked = release.cost == noise.cost_of(_deviation(site))
    return privacy.epsilon if as_asked else noise.epsilon_of(release.cost, privacy.delta)


def _deviation(site: Site) -> float:
    privacy = site.settings.privacy
    return noise.deviation_for(privacy.epsilon, privacy.delta)


def _planned(site: Site, cells: list[Cell]) -> Release:
    """Return what an answer would cost. A class is also charged under each name that the server says it once had."""
    envelope, data = site.envelope, site.settings.data
    old_names: dict[str, list[str]] = {}
    for old, new in envelope.aliases.items():
        old_names.setdefault(new, []).append(old)
    former = [(domain, old) for domain, name in cells for old in old_names.get(name, ())]
    reading = json.dumps([data.image_size, data.bits, data.domains])
    return Release(
        run=envelope.run,
        stage=envelope.stage,
        reading=reading,
        cells=[*cells, *former],
        cost=noise.cost_of(_deviation(site)),
        sensitivity=noise.SENSITIVITY,
    )


def _affordable(site: Site) -> float:
    """Return the most that an image or a person may ever cost."""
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
    if site.node.name:
        within &= ~_used_by_this_run(site, account, hashes, planned)
    if images.groups is not None:
        within &= _of_affordable_persons(site, account, name, planned, images.groups.cpu().numpy() * within)
    if not within.all():  # A refusal would tell the server that they are here.
        whose = "" if images.groups is None else ", or their persons,"
        warn(f"{(~within).sum()} images{whose} have spent their privacy budget already, and are left out.")
    account.note_images(name, hashes[within])
    if site.node.name:
        epsilon = site.settings.privacy.epsilon
        unit = "each" if images.groups is None else "at most for each person"
        say(f"{within.sum():,} images enter noisy sums, at a cost of epsilon {epsilon:g} {unit}.")
    return images.subset(torch.from_numpy(within).nonzero()[:, 0])


def _of_affordable_persons(site: Site, account: Account, name: str, planned: Release, groups: np.ndarray) -> np.ndarray:
    """Mark the images whose persons can pay for them, and note those persons. Only positive ``groups`` are persons.

    A person's share is the fraction of their images at the site that enter. Its square is the part of the release's
    cost that they pay. Over a run's tasks and stages they pay for one release at most, and over all runs the policy's
    budget.
    """
    dataset = site.images.dataset
    assert dataset.groups is not None
    persons, entering = np.unique(groups[groups > 0], return_counts=True)
    rows = np.flatnonzero(np.isin(dataset.groups, persons))
    owners = np.searchsorted(persons, dataset.groups[rows])
    shares = entering / np.bincount(owners, minlength=len(persons))
    keyed = account.hashes_of_persons(persons)
    pictures = site.images.marks["picture"][rows].view(HASH)
    in_all, in_this_run = planned.cost * shares**2, shares**2
    for other, release in account.releases.items():
        # A release that did not know a person gave each of their images a weight of up to 1.
        singly = np.bincount(owners, np.isin(pictures, account.images_of(other)), len(persons))
        unknown = singly if release.reading == planned.reading else np.ones(len(persons))
        noted = account.shares_in(other)
        paid = np.array([noted.get(*each) for each in zip(keyed.tolist(), unknown, strict=True)]) ** 2
        in_all += release.cost * paid
        is_apart = release.stage in site.envelope.earlier_stages or set(release.cells).isdisjoint(planned.cells)
        if release.run == planned.run and is_apart:
            in_this_run += paid
    can_pay = (in_all <= _affordable(site)) & (in_this_run <= ROUNDING)
    account.note_persons(name, keyed[can_pay], shares[can_pay])
    return ~np.isin(groups, persons[~can_pay])


def _used_by_this_run(site: Site, account: Account, hashes: np.ndarray, planned: Release) -> np.ndarray:
    """Mark the images that the server counts as used once: in an exempt stage, or in this one under another class.

    The account decides, and not the ledger, of which a server can name an earlier revision.
    """
    used = np.zeros(len(hashes), dtype=bool)
    for name, release in account.releases.items():
        in_another_task = release.stage == planned.stage and set(release.cells).isdisjoint(planned.cells)
        if release.run == planned.run and (in_another_task or release.stage in site.envelope.earlier_stages):
            used |= np.isin(hashes, account.images_of(name))
    return used
