"""All that this product uses of Flower beyond its supported interface. It is why Flower is pinned."""

import logging

from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.supercore.task_identity import TaskIdentity


def allow_messages() -> None:
    """Outside a Flower runtime, ``Message(...)`` raises until the task has an identity."""
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


def set_identifier(message: Message, identifier: str) -> None:
    message.metadata.__dict__["_message_id"] = identifier


def simulate(server: ServerApp, client: ClientApp, nodes: int, gpus: float) -> None:
    """Flower's simulation engine, on a Ray that is already running, without Flower's own log."""
    from flwr.simulation import run_simulation

    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    resources = {"client_resources": {"num_cpus": 1, "num_gpus": gpus}}
    run_simulation(server, client, nodes, backend_config=resources)  # type: ignore[arg-type]
