"""A strategy among sites whose answers the test makes up. They travel through the loop that a run uses."""

import torch
from flwr.app import Context, Error, Message

from can_flower.data.tasks import Task
from can_flower.messages import ANSWER, COMPANION, MODEL, Bundle, Payload, decode, encode
from can_flower.messages.envelope import PROTOCOL, Envelope
from can_flower.methods.table import method_of
from can_flower.models.classifier import Classifier
from server_app.runtimes.in_process import InProcessGrid
from server_app.settings.reading import build
from strategies.federation.delivery import Delivery
from strategies.federation.roster import Roster
from tests.support import CPU


def strategy_among(names, history, answer=None, holdings=None, declaring=(), **overrides):
    """``answer(site, exchange, request)`` gives the payload, or the answer's tensors, that a site replies with.

    A site that is not in ``holdings`` has one image of each class. ``declaring`` has the test's own exchanges.
    """
    plain = {"federation.sites": len(names), "federation.secure_sums": False, "federation.defence": "none"}
    settings = build([{"model.name": "cnn", "data.image_size": 8} | plain, overrides])
    task = Task(history)

    def client(message: Message, context: Context):
        site, (request, envelope) = context.node_config["name"], decode(message.content)
        if message.metadata.message_type == "query.describe":
            counts = (holdings or {}).get(site) or dict.fromkeys(task.names, 1)
            payload = Payload({"name": site, "device": "cpu", "gpu": False, "counts": counts, "notes": []})
        elif message.metadata.message_type == "train":
            payload = strategy.made_up_replies[site]
        else:
            payload = answer(site, envelope["exchange"], request) if answer else Payload()
        if isinstance(payload, Error):
            return Message(payload, reply_to=message)
        if not isinstance(payload, Payload):
            payload = Payload(bundles={ANSWER: Bundle.of(payload)})
        return Message(encode(payload, {"protocol": PROTOCOL, "site": site}), reply_to=message)

    grid = InProcessGrid({node: {"name": name} for node, name in enumerate(names, start=2)}, client)
    model = Classifier(settings)
    model.head.grow(len(task.names))
    strategy = method_of(settings).strategy_class(settings, model, CPU)
    strategy.task = task
    strategy.connect(Roster(Delivery(grid, Envelope(settings=settings, run="0" * 32)), {}))
    strategy.sites.exchanges |= dict.fromkeys(declaring, "the test")
    strategy.sites.roster.connect()
    strategy.sites.begin(task)
    return strategy


def run_round(strategy, number, replies):
    """Run a round of the sites that have these replies, and return the new weights and the round's figures."""
    strategy.made_up_replies = dict(replies)
    strategy.choose_sites = lambda: sorted(strategy.made_up_replies)
    weights, figures = strategy.run_round(number, strategy.model.pack())
    return weights.tensors(), figures


def doubles(**lists):
    return {name: torch.tensor(each, dtype=torch.float64) for name, each in lists.items()}


def filled(strategy, value):
    return {name: torch.full_like(tensor, value) for name, tensor in strategy.model.state_dict().items()}


def reply(site, weights, examples=1, loss=1.0, companion=None):
    payload = Payload({"examples": examples, "loss": loss}, {MODEL: Bundle.of(weights)})
    if companion:
        payload.bundles[COMPANION] = Bundle.of({name: each.clone() for name, each in companion.items()})
    return site, payload


def failure(site, reason):
    return site, Error(2, reason)
