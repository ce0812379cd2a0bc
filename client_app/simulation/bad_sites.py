"""How a simulated site misbehaves, by the settings ``bad_sites``. A deployed site has dropped those on arrival."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from can_flower.config import Settings
from can_flower.data.images import ImageSet
from can_flower.data.tasks import Task
from can_flower.head import gaussian
from can_flower.head.exchanges import Moments
from can_flower.head.triangles import add_product, diagonal
from can_flower.messages import ANSWER, EVERY_ROUND, Bundle, Payload, Tensors
from can_flower.messages.exchange import QUERY, Exchange, Reveals
from can_flower.messages.reports import Describe
from can_flower.messages.training import Train
from can_flower.training import seeds
from client_app.site.context import Site

FACTORS = {"flipped": -1, "scaled": 100, "inflated": 1000, "shifted": 0.5}
"""The kinds that alter a reply, and by how much unless ``bad_sites.factor`` says."""


def misbehaving(answer: Callable[[Site, Exchange], Payload], site: Site, request: Exchange) -> Payload:
    """Return the reply of a bad site: what an honest one would ``answer`` with wrong labels, and then altered."""
    site.images.relabelled = partial(mislabelled, site.settings, site.name)
    return tampered(site, request, answer(site, request))


def mislabelled(settings: Settings, site: str, images: ImageSet, task: Task) -> ImageSet:
    """Return a task's training images with the labels that this site gives them."""
    kind, labels = settings.bad_sites.kind_of(site), images.labels
    if kind == "absent":  # A masked sum also asks the sites that say that they have nothing.
        return images.subset(torch.arange(0))
    if kind == "shuffled":
        random = seeds.generator(torch.device("cpu"), settings.seed, task.index, site, "shuffled")
        return replace(images, labels=labels[torch.randperm(len(labels), generator=random).to(labels.device)])
    if kind == "swapped":
        counts = images.class_counts(len(task.names)).tolist()
        names = settings.bad_sites.classes or sorted(task.history[-1], key=lambda name: -counts[task.labels[name]])[:2]
        if len(pair := [task.labels[name] for name in names if name in task.history[-1]]) == 2:
            return replace(
                images, labels=torch.where((labels == pair[0]) | (labels == pair[1]), sum(pair) - labels, labels)
            )
    return images


def tampered(site: Site, request: Exchange, reply: Payload) -> Payload:
    """Return the reply as this site sends it. It answers the defence's check of labels truly, as an attacker would."""
    bad = site.settings.bad_sites
    if bad.kind == "absent" and isinstance(request, Describe):
        return reply | Payload({"counts": {}, "domains": {}})
    if bad.kind not in FACTORS:
        return reply
    factor = bad.factor or FACTORS[bad.kind]
    if isinstance(request, Train) and bad.kind == "inflated":
        return reply | Payload({"examples": max(1, round(factor * reply.values["examples"]))})
    if isinstance(request, Train):
        sent = site.request.bundles
        trained = [name for name in EVERY_ROUND if name in reply.bundles]
        return reply | Payload(bundles={n: _weights(reply.bundles[n], sent[n], bad.kind, factor) for n in trained})
    if request.name == Moments.name:
        return Payload(bundles={ANSWER: Bundle.of(altered_sums(request.read(reply), bad.kind, factor))})
    if bad.kind == "scaled" and request.reveals == Reveals.SCORES and request.kind == QUERY:
        bounds, scores = request.layout(), request.read(reply)
        scaled = {name: (factor * each).clamp(bounds[name].low, bounds[name].high) for name, each in scores.items()}
        return request.reply(scaled)
    return reply


def _weights(trained: Bundle, received: Bundle, kind: str, factor: float) -> Bundle:
    """Return the altered weights. A shift lowers every weight by a fraction of its own change."""
    weights, before = trained.tensors(), received.tensors()
    for name, tensor in weights.items():
        if tensor.is_floating_point() and not (kind == "shifted" and name.endswith("running_var")):
            change = tensor - before[name]
            weights[name] = tensor - factor * change.abs() if kind == "shifted" else before[name] + factor * change
    return Bundle.of(weights)


def altered_sums(moments: Tensors, kind: str, factor: float) -> Tensors:
    """Return the sums of features as a site of this kind sends them."""
    if kind == "shifted":
        return _shifted(moments, factor)
    return {name: each if name == "counts" and kind != "inflated" else factor * each for name, each in moments.items()}


def _shifted(moments: gaussian.MomentSums, factor: float) -> gaussian.MomentSums:
    """Return the sums as if every feature of every image were lower by ``factor`` standard deviations."""
    count, total = moments["counts"].sum().clamp(min=1), moments["sums"].sum(0)
    variances = diagonal(moments["second"]) / count - (total / count).square()
    shift = -factor * variances.clamp(min=0).sqrt()
    halfway = total + count * shift / 2
    add_product(moments["second"], torch.stack([shift, halfway]), torch.stack([halfway, shift]))
    moments["sums"] += moments["counts"].outer(shift)
    if "cross" in moments:
        moments["cross"] += moments["old_sum"].outer(shift)
    return moments
