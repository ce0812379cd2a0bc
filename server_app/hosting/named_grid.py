"""The Grid under `serve`, where a site's name belongs to its key."""

from collections.abc import Iterable
from contextlib import suppress

from flwr.app import Message

from can_flower.hosting.flower.grid import CheckedGrid, HttpGrid, error_reply
from can_flower.messages import BAD_INPUT, decode
from strategies.federation.delivery import MALFORMED


def require_name(name: str, reply: Message) -> Message:
    """Return a node's description of itself if it has the registered name, and otherwise an error reply."""
    if reply.has_error():
        reason = (reply.error.reason or "").removeprefix(f"{name}: ")
        return error_reply(reply.metadata, reply.error.code, f"{name}: {reason}")
    with suppress(*MALFORMED, AttributeError):
        description, receipt = decode(reply.content)
        if receipt["site"] == description.values["name"] == name:
            return reply
    return error_reply(reply.metadata, BAD_INPUT, f"The site with {name}'s key does not describe itself by that name.")


class NamedGrid(CheckedGrid):
    """Checks each node's description against its key's name. The server checks later replies against that."""

    def __init__(self, grid: HttpGrid) -> None:
        super().__init__(grid)
        self._registered: dict[int, str] = {}
        self._described: dict[str, str] = {}

    def get_node_ids(self) -> Iterable[int]:
        online = {node.node_id: node.name for node in self.get_nodes()}
        self._registered |= online
        return list(online)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        identifiers = list(super().push_messages(messages))
        for identifier, asked in zip(identifiers, (each.metadata for each in messages), strict=False):
            if asked.message_type == "query.describe":
                self._described[identifier] = self._registered[asked.dst_node_id]
        return identifiers

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        replies = super().pull_messages(message_ids)
        named = [(self._described.pop(reply.metadata.reply_to_message_id, None), reply) for reply in replies]
        return [require_name(name, reply) if name else reply for name, reply in named]
