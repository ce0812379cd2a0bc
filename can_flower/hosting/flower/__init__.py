"""All that this product uses of Flower beyond its supported interfaces. It is why Flower is pinned."""

from typing import Any

from flwr.app import Message
from flwr.supercore.task_identity import TaskIdentity


class Patch:
    """A function of Flower's that we replace. Make it on import, which then fails if Flower has renamed that."""

    def __init__(self, owner: object, name: str) -> None:
        if not hasattr(owner, name):
            raise ImportError(f"{owner!r} has no {name}. Install the release of Flower that can-flower requires.")
        self.owner, self.name = owner, name
        self.original = getattr(owner, name)

    def apply(self, replacement: Any, *, instance: object = None) -> None:
        """Replace the function for the rest of this process. With ``instance``, replace only that object's method."""
        setattr(self.owner if instance is None else instance, self.name, replacement)


def allow_messages() -> None:
    """Give this process a task identity, without which ``Message(...)`` raises outside a Flower runtime."""
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


def set_identifier(message: Message, identifier: str) -> None:
    """Set a message's id, for which Flower has no setter."""
    message.metadata.__dict__["_message_id"] = identifier
    assert message.metadata.message_id == identifier
