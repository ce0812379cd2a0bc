"""One short handler per message type."""

import logging
import shutil
import traceback
from collections.abc import Callable
from typing import Any

from flwr.app import Error, RecordDict

from can_flower.errors import InputError
from can_flower.messages import BAD_INPUT, MODEL, PROTOCOL, SITE_FAILED, Payload, decode, encode
from can_flower.models.classifier import freeze
from can_flower.models.committee import assemble
from can_flower.tally import tally
from can_flower.training import outputs
from client_app import warm
from client_app.site import MissingBundleError, Site


def describe(site: Site, request: Payload) -> Payload:
    values: dict[str, Any] = {
        "name": site.node.name,
        "device": str(site.compute),
        "gpu": site.compute.device.type == "cuda",
        "domains": site.images.domain_counts(),
    }
    if not site.name:  # A simulated node, asked what the source holds.
        values["fingerprints"] = site.images.collection.fingerprints()
    return Payload(values | {"counts": site.images.counts(), "notes": site.images.summarised_notes()})


def train(site: Site, request: Payload) -> Payload:
    return site.with_learner(request, lambda learner: learner.train())


def exchange(site: Site, request: Payload) -> Payload:
    return site.with_learner(request, lambda learner: learner.answer(site.envelope["exchange"]))


def evaluate(site: Site, request: Payload) -> Payload:
    model = freeze(assemble(site.settings, request.values, request.bundles[MODEL].tensors()), site.compute)
    logits = {cell: outputs(model, images) for cell, images in site.images.held_out(site.task).items() if len(images)}
    return Payload(tally(logits, site.task, site.settings.report.top_k).model_dump())


def close(site: Site, request: Payload) -> Payload:
    """Keep no decoded copy of images that the operator may now delete."""
    warm.clear()
    for folder in (site.images.cache, site.received.directory):
        shutil.rmtree(folder, ignore_errors=True)
    return Payload()


HANDLERS: dict[str, Callable[[Site, Payload], Payload]] = {
    "query.describe": describe,
    "train": train,
    "query.exchange": exchange,
    "evaluate": evaluate,
    "query.close": close,
}


def respond(kind: str, content: RecordDict, node: dict[str, Any]) -> RecordDict | Error:
    """Answer one message. A failure becomes one line that the server can show."""
    try:
        request, envelope = decode(content)
        if envelope.get("protocol") != PROTOCOL:
            raise InputError(f"it speaks protocol {PROTOCOL}, and the server {envelope.get('protocol')}.")
        site = Site(node, envelope)
        try:
            return encode(HANDLERS[kind](site, request), site.receipt)
        except MissingBundleError:
            return encode(Payload(), site.receipt | {"missing": True})
    except (InputError, OSError) as error:
        return Error(BAD_INPUT if isinstance(error, InputError) else SITE_FAILED, _named(node, str(error)))
    except Exception as error:
        logging.getLogger(__name__).debug("The handler failed.", exc_info=True)
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Error(SITE_FAILED, _named(node, f"{error!r} at {place.filename}:{place.lineno}"))


def _named(node: dict[str, Any], reason: str) -> str:
    """Until a node has described itself, only its errors tell the server which site it is."""
    return f"{node['name']}: {reason}" if "name" in node else reason
