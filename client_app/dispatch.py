"""The one path of a message through a site: admit, handle, check, add noise, mask, and log."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from flwr.app import Error, RecordDict

from can_flower.messages import Payload, decode
from can_flower.messages.envelope import Envelope, MissingError
from can_flower.messages.exchange import Exchange, handler_name
from can_flower.messages.reports import Close
from client_app.guard import admission, clipping, masks, noise, outbound, peers, requests
from client_app.guard.policy import read_policy
from client_app.handlers import adaptation, amendments, describe, labels, learning, moments, patches, scores
from client_app.site import decoded, recording
from client_app.site.context import Site
from client_app.site.node import Node

HANDLERS: dict[str, Callable[[Site, Any], Any]] = {
    name: handler
    for module in (adaptation, amendments, describe, labels, masks, moments, patches, scores)
    for name, handler in vars(module).items()
    if hasattr(handler, "exchange")
}
"""The answers that need no learner. Every other exchange goes to the method's."""


def respond(kind: str, content: RecordDict, node: dict[str, Any]) -> RecordDict | Error:
    """Answer one message. A failure becomes one line that the server can show."""
    fields: dict[str, Any] = {}
    try:
        payload, fields = decode(content)
        envelope = requests.read_envelope(fields)
        return _respond(Node.read(node), kind, envelope, payload)
    except Exception as error:
        logging.getLogger(__name__).debug("The handler failed.", exc_info=True)
        return outbound.failure(node, error, kind, fields if isinstance(fields, dict) else {})


def _respond(node: Node, kind: str, envelope: Envelope, payload: Payload) -> RecordDict:
    if kind == Close.kind and node.state:  # Even for a run that the policy refuses.
        decoded.keep_networks(node.state / envelope.run)
        decoded.clear(node.state / envelope.run)
    policy = read_policy(node.policy) if node.policy else None
    exchange = admission.admit(policy, kind, envelope)
    site = Site(node, envelope, policy)
    if envelope.masks:
        site.vouched = peers.admit_group(site, envelope.masks)
    try:
        site.receive(payload)
        request = requests.read_request(site, exchange)
        admission.admit_request(policy, request)
        answer = _answerer(site)
        reply = masks.masked(answer, site, request) if envelope.masks and request.combine else answer(site, request)
    except MissingError as error:
        site.receipt.missing = error.args[0]
        return outbound.reply(site, kind, Payload())
    return outbound.reply(site, kind, reply)


def _answerer(site: Site) -> Callable[[Site, Exchange], Payload]:
    """Return ``_answer``, wrapped if the site is to misbehave. A deployed site has dropped those settings."""
    if site.settings.bad_sites.kind_of(site.name) == "none":
        return _answer
    from client_app.simulation.bad_sites import misbehaving

    return partial(misbehaving, _answer)


def _answer(site: Site, request: Exchange) -> Payload:
    """Return the checked reply, with any noise that the exchange declares."""
    name = handler_name(type(request), HANDLERS)
    handler = HANDLERS[name] if name else learning.by_learner
    if request.sensitivity():
        handler = noise.with_noise(handler)
    answer = handler(site, request)
    if site.node.name and isinstance(answer, dict):  # A simulated site has no secrets, so it names the fault.
        answer = clipping.clipped(request, answer)
    reply = request.reply(answer)
    if request.teaches:
        recording.record_taught(site)
    # The next round of training would use the same memory again, and on a CPU so would the next simulated site.
    if not site.envelope.round and (site.node.name or site.compute.device.type == "cuda"):
        site.compute.empty_cache()
    return reply
