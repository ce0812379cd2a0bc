"""A site in a private run. It gives one noisy answer for each task, and nothing else that depends on its images."""

import hashlib
import json

import numpy as np
import torch

from can_flower.console import say, warn
from can_flower.data.tasks import Cell
from can_flower.errors import RefusalError
from can_flower.head.exchanges import NoisyMoments
from can_flower.messages import Bundle, Payload, Tensors
from can_flower.models.classifier import Classifier, freeze
from can_flower.privacy import noise
from can_flower.privacy.coverage import UNLISTED, listed_cells
from client_app.guard.account import Account, Release
from client_app.handlers.moments import task_moments
from client_app.site.context import Site
from client_app.site.learnt import hashes_of

ROUNDING = 1 + 1e-9


def public_counts(site: Site) -> dict[Cell, int]:
    """One image of every listed class, whatever the site holds."""
    cells = site.task.cells[-1] if site.envelope.history else listed_cells(site.settings)
    if not cells:
        raise RefusalError(UNLISTED)
    _require_budget(site, _planned(site, cells), [*site.envelope.earlier_stages, site.envelope.stage])
    return dict.fromkeys(cells, 1)


def release(site: Site, request: Payload) -> Payload:
    """A repeated request gets the stored answer. Noise is added to that only if fewer sites now share the noise."""
    envelope, account, asked = site.envelope, Account(site.account), NoisyMoments.of(request)
    planned = _planned(site, site.task.cells[-1])
    fields = [planned.model_dump(), envelope.history, request.values, envelope.digests, asked.describer.digest]
    name = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
    variance = _deviation(site) ** 2 / (len(envelope.masks.keys) if envelope.masks else 1)
    if stored := account.releases.get(name):
        if not (answer := account.answers.get(stored.answer)):
            raise RefusalError("its stored answer to this request is lost, and a new one would cost privacy again.")
        sums, planned = answer.tensors(), stored
    else:
        _require_budget(site, planned, envelope.earlier_stages)
        sums = _exact_sums(site, asked, account, name, planned)
    if planned.variance < variance:
        sums, planned.variance = noise.with_noise(sums, variance - planned.variance), variance
        account.store(name, planned, Bundle.of(sums))
    site.images.note_learnt(site.task)
    site.disclosure |= {"epsilon": site.settings.privacy.epsilon, "noise": planned.variance**0.5}
    return asked.answer(sums)


def _deviation(site: Site) -> float:
    privacy = site.settings.privacy
    return noise.deviation_for(privacy.epsilon, privacy.delta)


def _planned(site: Site, cells: list[Cell]) -> Release:
    """A class is also charged under each name that the server says it once had, since a folder may have that name."""
    envelope, data = site.envelope, site.settings.data
    former = [(domain, old) for domain, name in cells for old, new in envelope.aliases.items() if new == name]
    reading = json.dumps([data.image_size, data.bits, data.domains])
    cost = noise.cost_of(_deviation(site))
    return Release(run=envelope.run, stage=envelope.stage, reading=reading, cells=[*cells, *former], cost=cost)


def _affordable(site: Site) -> float:
    """The most that an image may ever cost."""
    if not (site.policy and site.policy.epsilon):
        return np.inf
    return ROUNDING * noise.cost_of(noise.deviation_for(site.policy.epsilon, site.policy.delta))


def _require_budget(site: Site, planned: Release, exempt: list[str]) -> None:
    """No image of the run's earlier stages is learnt again, and a stage that resumes has its stored answers."""
    total = Account(site.account).most_spent_on_a_class(planned, exempt) + planned.cost
    if site.policy and total > _affordable(site):
        epsilon = noise.epsilon_of(total, site.policy.delta)
        cause = f"with this run a class's images would have cost {epsilon:.3g}, and {site.policy.epsilon:g} is allowed"
        raise RefusalError.by_policy("epsilon", cause)


def _exact_sums(site: Site, asked: NoisyMoments, account: Account, name: str, planned: Release) -> Tensors:
    """With no minimum count, which would let one image decide about others."""
    data = site.images.training(site.task)
    pixels = data.pixels.cpu().numpy()
    hashes = hashes_of(pixels[row] for row in data.rows.tolist())
    within = account.spent_on_images(hashes, planned.reading) + planned.cost <= _affordable(site)
    if not within.all():  # A refusal would tell the server that they are here.
        warn(f"{(~within).sum()} images have spent their privacy budget under another class's name, and are left out.")
    account.note_images(name, hashes[within])
    model = freeze(Classifier(site.settings, asked.descriptor).load(asked.describer.tensors()), site.compute)
    model.backbone.register_forward_hook(lambda module, inputs, features: noise.bounded(features))
    if (model.width, len(site.task.classes)) != (asked.width, asked.classes):
        raise RefusalError("the sums that the server asks for do not fit its network or its task.")
    data = data.subset(torch.from_numpy(within).nonzero()[:, 0])
    if site.node.name:
        say(f"{len(data):,} images enter noisy sums, at a cost of epsilon {site.settings.privacy.epsilon:g} each.")
    sums = task_moments(data, site.task, model.backbone, None, asked.width, 1, torch.float64)
    return {key: each.cpu() for key, each in sums.items()}
