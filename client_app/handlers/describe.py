"""A site's first answer and its last: what it holds, and clearing up after the run."""

import torch

from can_flower.console import say, warn
from can_flower.messages import Tensors
from can_flower.messages.envelope import SiteInfo
from can_flower.messages.exchange import answers
from can_flower.messages.reports import Close, Describe, DescribeClasses, DescribePublicly, ImageTotal
from can_flower.storage.ledger import settle
from client_app.guard import masks, noise, peers
from client_app.site.context import Site
from client_app.site.differences import Differences
from client_app.site.images import SharedImages


@answers(Describe)
def describe(site: Site, request: Describe) -> SiteInfo:
    """Say what the site holds. With ``data.site_folders``, a node has no images until it is told which site to play."""
    images, compute = site.images, site.compute
    description = SiteInfo(
        name=site.node.name, device=str(compute), gpu=compute.device.type == "cuda", counts={}, notes=[]
    )
    if site.name:
        description.public_key = masks.public_key(site.secrets)
        description.proof = peers.own_proof(site)
        description.knows_peers = peers.knows_peers(site)
    if site.settings.data.site_folders:
        return description
    description.declared = site.instructions.declared() is not None
    if site.envelope.first_task and (lost := images.lost_ledgers()):
        if site.node.name:
            warn("This site's ledger of the run is lost. Restore its state folder, or see `can-flower rebuild --help`.")
        return description.model_copy(update={"lost": lost})
    is_whole_source = isinstance(images, SharedImages) and not images.task
    public = isinstance(request, DescribePublicly) and not is_whole_source
    if site.name and site.envelope.first_task and not site.envelope.history:
        _describe_ledger(site, description)
    counts = noise.public_counts(site) if public else images.counts()
    if isinstance(request, DescribeClasses) and not is_whole_source:
        counts = dict.fromkeys(counts, 1)
    for (domain, name), count in counts.items():
        description.counts[name] = description.counts.get(name, 0) + count
        if domain:
            description.domains.setdefault(domain, {})[name] = count
    if site.node.name:
        for line in images.dataset.understood:
            say(line)
        for note in images.summarised_notes():
            warn(note)
    else:
        description.understood = list(images.dataset.understood)
    if not public:
        description.grouped = images.dataset.groups is not None
        description.notes = images.counted_notes() if site.node.name else images.summarised_notes()
    if not (public or site.node.name or images.task):
        description.fingerprints = images.fingerprints()
    if is_whole_source:
        description.classes = list(images.dataset.counts())
    if is_whole_source and (groups := images.dataset.groups) is not None:
        labels = images.dataset.labels
        description.persons = {
            name: len(set(groups[labels == label])) for label, name in enumerate(images.dataset.names)
        }
    return description


def _describe_ledger(site: Site, description: SiteInfo) -> None:
    """Add the ledger's former name, and between which classes labels were corrected. A private run follows none."""
    ledgers = site.ledgers
    description.former_name = site.images.former_name()
    description.leaving = site.instructions.is_leaving(site.envelope.run)
    own = ledgers.found.get(description.former_name or "", ledgers.own)
    corrections = Differences(site.images, own).corrections()
    if not site.settings.privacy.epsilon:
        description.corrections = corrections
    elif corrections:
        warn("Some labels were corrected, which a private run does not follow: that would cost their images again.")


@answers(ImageTotal)
def image_total(site: Site, request: ImageTotal) -> Tensors:
    """Count the site's images of these classes that are left to learn."""
    classes = set(request.classes)
    return {"images": torch.tensor(sum(count for (_, name), count in site.images.counts().items() if name in classes))}


@answers(Close)
def close(site: Site, request: Close) -> None:
    """Delete the revisions and instructions that a finished run no longer needs. Its images are gone by now."""
    if site.node.name:
        say(f"The run {site.envelope.run[:8]} is done with this site for now.")
    if site.node.name and request.finished and not site.ledgers.is_lost:
        site.ledgers.prune()
        ledgers = [site.ledgers.own, *site.ledgers.store.all()]
        if erased := settle(site.instructions, site.envelope.run, ledgers):
            site.disclosure["erased"] = erased
