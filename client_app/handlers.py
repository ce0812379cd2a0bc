"""One short handler per message type."""

import logging
import shutil
from typing import Any

from flwr.app import Error, RecordDict

from can_flower.errors import InputError
from can_flower.messages import Payload, decode
from can_flower.models.classifier import freeze
from can_flower.models.committee import assemble
from can_flower.protocol.envelope import PROTOCOL, Description, Envelope, MissingError
from can_flower.protocol.exchanges import Hits, tally
from can_flower.training import outputs
from client_app import outbound, warm
from client_app.site import Site


def describe(site: Site, request: Payload) -> Payload:
    images, compute = site.images, site.compute
    held: dict[str, Any] = {"counts": images.counts(), "domains": images.domain_counts()}
    held |= {"notes": images.summarised_notes(), "fingerprints": {} if site.name else images.collection.fingerprints()}
    description = Description(name=site.node.name, device=str(compute), gpu=compute.device.type == "cuda", **held)
    return Payload(description.model_dump())


def evaluate(site: Site, request: Payload) -> Payload:
    question = Hits.of(request)
    weights = question.scored_backbone.tensors() | question.scored_head.tensors()
    model = freeze(assemble(site.settings, question.blueprint, weights), site.compute)
    logits = {cell: outputs(model, images) for cell, images in site.images.held_out(site.task).items() if len(images)}
    return question.answer({"tally": tally(logits, site.task, site.settings.report.top_k)})


def close(site: Site, request: Payload) -> Payload:
    """Keep no decoded copy of images that the operator may now delete."""
    warm.clear()
    for folder in (site.images.cache, site.received.directory):
        shutil.rmtree(folder, ignore_errors=True)
    return Payload()


HANDLERS = {"query.describe": describe, "evaluate": evaluate, "query.close": close}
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
