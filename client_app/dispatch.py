"""One short handler per message type."""

import logging
import shutil
from typing import Any

from flwr.app import Error, RecordDict

from can_flower.console import warn
from can_flower.errors import RefusalError
from can_flower.messages import Payload, decode
from can_flower.messages.envelope import PROTOCOL, Description, Envelope, MissingError
from client_app.guard import masks, outbound, private
from client_app.guard.admission import admit
from client_app.guard.policy import read_policy
from client_app.handlers.scores import calibrate, evaluate
from client_app.simulation.bad_sites import tampered
from client_app.site import process_cache
from client_app.site.context import Site
from client_app.site.node import Node


def describe(site: Site, request: Payload) -> Payload:
    """With ``data.site_folders``, a simulated node has no images until a message says which site it plays."""
    images, compute = site.images, site.compute
    description = Description(
        name=site.node.name, device=str(compute), gpu=compute.device.type == "cuda", counts={}, notes=[]
    )
    if site.settings.federation.secure_sums and site.name:
        description.public_key = masks.public_key(site.secrets)
    if not site.settings.data.site_folders:
        public = site.settings.privacy.epsilon and site.name
        for (domain, name), count in (private.public_counts(site) if public else images.counts()).items():
            description.counts[name] = description.counts.get(name, 0) + count
            if domain:
                description.domains.setdefault(domain, {})[name] = count
        if site.node.name:
            for note in images.summarised_notes():
                warn(note)
        if not public:
            description.notes = images.counted_notes() if site.node.name else images.summarised_notes()
        if not (public or site.node.name or images.task):
            description.fingerprints = images.fingerprints()
    return Payload(description.model_dump())


def close(site: Site, request: Payload) -> Payload:
    """Keep no decoded copy of images that the operator may now delete."""
    process_cache.clear()
    for folder in (site.images.cache, site.received.directory):
        shutil.rmtree(folder, ignore_errors=True)
    return Payload()


HANDLERS = {"query.describe": describe, "evaluate": evaluate, "query.calibrate": calibrate, "query.close": close}
"""Training and exchanges go to the method's learner."""


def respond(kind: str, content: RecordDict, node: dict[str, Any]) -> RecordDict | Error:
    """Answer one message. A failure becomes one line that the server can show."""
    envelope: dict[str, Any] = {}
    try:
        request, fields = decode(content)
        envelope = dict(fields)
        if envelope.get("protocol") != PROTOCOL:
            raise RefusalError(f"it speaks protocol {PROTOCOL}, and the server {envelope.get('protocol')}.")
        site = _admitted(Node.read(node), kind, Envelope.model_validate(envelope), request)
        handler = HANDLERS.get(kind, private.release if site.settings.privacy.epsilon else Site.run_learner)
        try:
            request = site.complete(request)
            answer = tampered(handler(site, request), request, site.envelope)
            if not site.envelope.round:  # Only the next round of training would use the same memory again.
                site.compute.empty_cache()
            return outbound.reply(site, kind, answer)
        except MissingError as error:
            site.receipt.missing = error.args[0]
            return outbound.reply(site, kind, Payload())
    except Exception as error:
        logging.getLogger(__name__).debug("The handler failed.", exc_info=True)
        return outbound.failure(node, error, kind, envelope)


def _admitted(node: Node, kind: str, envelope: Envelope, request: Payload) -> Site:
    policy = read_policy(node.policy) if node.policy else None
    admit(policy, kind, envelope, request)
    site = Site(node, envelope, policy)
    if envelope.masks:
        masks.require_known(site.secrets, site.name, envelope.masks.keys, policy, pin=bool(node.name))
    return site
