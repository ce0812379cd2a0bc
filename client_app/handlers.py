"""One short handler per message type."""

import logging
import shutil
from typing import Any

from flwr.app import Error, RecordDict

from can_flower.errors import InputError
from can_flower.messages import Payload, decode
from can_flower.protocol.envelope import PROTOCOL, Description, Envelope, MissingError
from client_app import outbound, warm
from client_app.scoring import calibrate, evaluate
from client_app.site import Site


def describe(site: Site, request: Payload) -> Payload:
    """With ``data.site_folders``, a simulated node has no images until a message says which site it plays."""
    images, compute = site.images, site.compute
    description = Description(
        name=site.node.name, device=str(compute), gpu=compute.device.type == "cuda", counts={}, notes=[]
    )
    if not site.settings.data.site_folders:
        for (domain, name), count in images.counts().items():
            description.counts[name] = description.counts.get(name, 0) + count
            if domain:
                description.domains.setdefault(domain, {})[name] = count
        description.notes = images.summarised_notes()
        if not (site.node.name or images.task):
            description.fingerprints = images.fingerprints()
    return Payload(description.model_dump())


def close(site: Site, request: Payload) -> Payload:
    """Keep no decoded copy of images that the operator may now delete."""
    warm.clear()
    for folder in (site.images.cache, site.received.directory):
        shutil.rmtree(folder, ignore_errors=True)
    return Payload()


HANDLERS = {"query.describe": describe, "evaluate": evaluate, "query.calibrate": calibrate, "query.close": close}
"""Training and exchanges go to the method's learner."""


def respond(kind: str, content: RecordDict, node: dict[str, Any]) -> RecordDict | Error:
    """Answer one message. A failure becomes one line that the server can show."""
    try:
        request, envelope = decode(content)
        if envelope.get("protocol") != PROTOCOL:
            raise InputError(f"it speaks protocol {PROTOCOL}, and the server {envelope.get('protocol')}.")
        site = Site(node, Envelope.model_validate(envelope))
        try:
            return outbound.reply(site, HANDLERS.get(kind, Site.run_learner)(site, site.complete(request)))
        except MissingError as error:
            site.receipt.missing = error.args[0]
            return outbound.reply(site, Payload())
    except Exception as error:
        logging.getLogger(__name__).debug("The handler failed.", exc_info=True)
        return outbound.failure(node, error)
