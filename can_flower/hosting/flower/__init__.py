"""All that this product uses of Flower beyond its supported interfaces. It is why Flower is pinned."""

from flwr.app import Message
from flwr.supercore.task_identity import TaskIdentity


def allow_messages() -> None:
    """Outside a Flower runtime, ``Message(...)`` raises until the task has an identity."""
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


def set_identifier(message: Message, identifier: str) -> None:
    message.metadata.__dict__["_message_id"] = identifier
