"""A strategy among sites whose answers the test makes up. No network, no images."""

import torch
from flwr.app import Context, Error, Message, RecordDict

from can_flower.data.tasks import Task
from can_flower.messages import ANSWER, COMPANION, MODEL, Bundle, Payload, decode, encode
from can_flower.messages.envelope import PROTOCOL, Envelope
from can_flower.models.classifier import Classifier
from server_app.methods import find_method
from server_app.runtimes.in_process import InProcessGrid
from server_app.settings.reading import build
from strategies.federation.delivery import Delivery
from strategies.federation.roster import Roster
from strategies.federation.sites import Sites
from tests.support import CPU


def strategy_among(names, history, answer=None, holdings=None, **overrides):
    """``answer(site, exchange, request)`` gives the payload, or the answer's tensors, that a site replies with.

    A site that is not in ``holdings`` has one image of each class.
    """
    settings = build([{"model.name": "cnn", "data.image_size": 8, "federation.sites": len(names)}, overrides])
    task = Task(history)

    def client(message: Message, context: Context):
        site, (request, envelope) = context.node_config["name"], decode(message.content)
        if message.metadata.message_type == "query.describe":
            counts = (holdings or {}).get(site) or dict.fromkeys(task.names, 1)
            payload = Payload({"name": site, "device": "cpu", "gpu": False, "counts": counts, "notes": []})
        elif not isinstance(payload := answer(site, envelope["exchange"], request), Payload):
            payload = Payload(bundles={ANSWER: Bundle.of(payload)})
        return Message(encode(payload, {"protocol": PROTOCOL, "site": site}), reply_to=message)

    grid = InProcessGrid({node: {"name": name} for node, name in enumerate(names, start=2)}, client)
    model = Classifier(settings)
    model.head.grow(len(task.names))
    strategy = find_method(settings.method["name"]).strategy_class(settings, model, CPU)
    delivery = Delivery(grid, Envelope(settings=settings, run="0" * 32))
    strategy.task, strategy.sites = task, Sites(Roster(delivery, {}), model, strategy.state)
    strategy.sites.roster.connect()
    strategy.sites.begin(task)
    return strategy


def doubles(**lists):
    return {name: torch.tensor(each, dtype=torch.float64) for name, each in lists.items()}


def filled(strategy, value):
    return {name: torch.full_like(tensor, value) for name, tensor in strategy.model.state_dict().items()}


def reply(site, weights, examples=1, loss=1.0, companion=None):
    payload = Payload({"examples": examples, "loss": loss}, {MODEL: Bundle.of(weights)})
    if companion:
        payload.bundles[COMPANION] = Bundle.of({name: each.clone() for name, each in companion.items()})
    return Message(encode(payload, {"protocol": PROTOCOL, "site": site}), reply_to=Message(RecordDict(), 2, "train"))


def failure(reason):
    return Message(Error(2, reason), reply_to=Message(RecordDict(), 2, "train"))
