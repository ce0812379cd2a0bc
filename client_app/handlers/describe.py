"""A site's first answer and its last: what it holds, and clearing up after the run."""

import shutil

import torch

from can_flower.console import say, warn
from can_flower.messages import Tensors
from can_flower.messages.envelope import SiteInfo
from can_flower.messages.exchange import answers
from can_flower.messages.reports import Close, Describe, DescribeClasses, DescribePublicly, ImageTotal
from client_app.guard import masks, noise, peers
from client_app.site import process_cache
from client_app.site.context import Site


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
    public = isinstance(request, DescribePublicly) and site.name
    counts = noise.public_counts(site) if public else images.counts()
    if isinstance(request, DescribeClasses) and site.name:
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
    if not site.name and (groups := images.dataset.groups) is not None:
        labels = images.dataset.labels
        description.persons = {
            name: len(set(groups[labels == label])) for label, name in enumerate(images.dataset.names)
        }
    return description


@answers(ImageTotal)
def image_total(site: Site, request: ImageTotal) -> Tensors:
    """Count the site's images of these classes that are left to learn."""
    classes = set(request.classes)
    return {"images": torch.tensor(sum(count for (_, name), count in site.images.counts().items() if name in classes))}


@answers(Close)
def close(site: Site, request: Close) -> None:
    """Delete every decoded copy of the images, which the operator may now want gone."""
    process_cache.clear()
    for folder in (site.images.cache, site.received.directory):
        shutil.rmtree(folder, ignore_errors=True)
