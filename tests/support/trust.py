"""Deployed sites with policies, and a server that may change its requests."""

import json

import numpy as np
from flwr.app import Error, Message
from flwr.common.constant import ErrorCode

from can_flower.messages import decode, encode
from client_app.site import process_cache
from tests.support import grids

DEPLOYED = ("data.source=folders", "data.path=null", "tasks.count=1", "training.rounds=1", "training.epochs=1")
CLOSED_FORM = (*DEPLOYED, "method.name=closed-form", "method.descriptor=features")
FOUR = ["east", *grids.SITES]


def renyi_epsilon(deviation, delta):
    """The least ε over all Rényi orders, for a sensitivity of √1.25 (Canonne et al., 2020)."""
    rho, order = 1.25 / deviation**2 / 2, 1 + np.geomspace(1e-3, 1e5, 100_000)
    return (rho * order + np.log1p(-1 / order) - np.log(delta * order) / (order - 1)).min()


class Sites(grids.Hosts):
    """``lose(envelope)`` says whether a reply is lost for good. ``exchanged`` has every message with its reply."""

    def __init__(self, root, sites=grids.SITES, **policies):
        super().__init__(root, sites)
        self.exchanged, self.lose = [], lambda envelope: False
        for site, text in policies.items():
            self.set_policy(site, text)

    def node(self, site):
        return next(node for node, config in self.nodes.items() if config["name"] == site)

    def set_policy(self, site, text):
        (path := self.root / site / "policy.yaml").write_text(text)
        self.nodes[self.node(site)]["policy"] = str(path)

    def deliver(self, message):
        reply = super().deliver(message)
        self.exchanged.append((message, reply))
        if self.lose(decode(message.content)[1]):
            return Message(error=Error(ErrorCode.CLIENT_APP_CRASHED, "its process has died"), reply_to=message)
        return reply

    def sent(self, site, kind):
        """The requests of a kind that a site got, with its replies."""
        wanted = (self.node(site), kind)
        return [
            each for each in self.exchanged if (each[0].metadata.dst_node_id, each[0].metadata.message_type) == wanted
        ]

    def again(self, message, change=lambda payload, envelope: None, kind=None):
        """The reply to a recorded request, after ``change`` has had its way with it."""
        payload, envelope = decode(message.content)
        change(payload, envelope)
        process_cache.clear()
        node = message.metadata.dst_node_id
        return super().deliver(Message(encode(payload, envelope), node, kind or message.metadata.message_type))

    def whole(self, message):
        """A recorded request with the bundles that it left out, since the site then had them."""
        payload, envelope = decode(message.content)
        sent = (bundle for request, _ in self.exchanged for bundle in decode(request.content)[0].bundles.values())
        by_digest = {bundle.digest: bundle for bundle in sent}
        payload.bundles |= {name: by_digest[digest] for name, digest in envelope["digests"].items()}
        return Message(encode(payload, envelope), message.metadata.dst_node_id, message.metadata.message_type)

    def first(self, name):
        """The first request of this exchange, or of this kind, whole."""
        for request, _ in self.exchanged:
            if name in (decode(request.content)[1]["exchange"], request.metadata.message_type):
                return self.whole(request)
        raise LookupError(name)

    @staticmethod
    def masks_of(request):
        return decode(request.content)[1]["masks"]

    def audit(self, site):
        return [json.loads(line) for line in (self.root / site / "state/audit.jsonl").read_text().splitlines()]
