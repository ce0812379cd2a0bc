"""A strategy among sites whose answers the test makes up. No network, no images."""

import torch
from flwr.app import Context, Error, Message, RecordDict

from can_flower.data.tasks import Task
from can_flower.messages import COMPANION, MODEL, PROTOCOL, Bundle, Payload, decode, encode
from can_flower.models.classifier import Classifier
from server_app.cli.in_process import InProcessGrid
from server_app.methods import find_method
from server_app.settings import build
from strategies.post import Post
from strategies.sites import Sites
from tests.support import CPU


def strategy_among(names, history, answer=None, **overrides):
    """``answer(site, exchange, request)`` gives the values or the payload that a site replies with."""
    settings = build([{"model.name": "cnn", "data.image_size": 8, "federation.sites": len(names)}, overrides])
    task = Task(history)

    def client(message: Message, context: Context):
        site, (request, envelope) = context.node_config["name"], decode(message.content)
        if message.metadata.message_type == "query.describe":
            values = {"name": site, "device": "cpu", "gpu": False, "counts": dict.fromkeys(task.names, 1), "notes": []}
        else:
            values = answer(site, envelope["exchange"], request)
        payload = values if isinstance(values, Payload) else Payload(values)
        return Message(encode(payload, {"protocol": PROTOCOL, "site": site}), reply_to=message)

    grid = InProcessGrid({node: {"name": name} for node, name in enumerate(names, start=2)}, client)
    model = Classifier(settings)
    model.head.grow(len(task.names))
    strategy = find_method(settings.method["name"]).strategy_class(settings, model, CPU)
    strategy.task, strategy.sites = task, Sites(Post(grid, settings, {}), settings, {})
    strategy.sites.roster.connect()
    strategy.sites.begin(task)
    return strategy


def filled(strategy, value):
    return {name: torch.full_like(tensor, value) for name, tensor in strategy.model.state_dict().items()}


def reply(site, weights, examples=1, loss=1.0, companion=None):
    payload = Payload({"examples": examples, "loss": loss}, {MODEL: Bundle.of(weights)})
    if companion:
        payload.bundles[COMPANION] = Bundle.of({name: each.clone() for name, each in companion.items()})
    return Message(encode(payload, {"site": site}), reply_to=Message(RecordDict(), 2, "train"))


def failure(reason):
    return Message(Error(2, reason), reply_to=Message(RecordDict(), 2, "train"))
