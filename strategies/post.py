"""Sending messages over a Flower Grid, and matching the replies to them."""

import time
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from can_flower.config import Settings
from can_flower.errors import FederationError
from can_flower.messages import PROTOCOL, Payload, encode, size_of

TTL_GRACE_SECONDS = 5
"""A message outlives the deadline a little, so that the cause we report is ours and not Flower's expiry."""


class Post:
    """``common`` is the part of the envelope that is the same for every site."""

    def __init__(self, grid: Grid, settings: Settings, common: Mapping[str, Any]) -> None:
        self.grid = grid
        self.deadline = settings.federation.deadline
        self.interval = 0.01
        self.traffic: Counter[str] = Counter()
        blank: dict[str, Any] = {"site": None, "share": None, "history": [], "domains": [], "round": 0, "exchange": ""}
        self.common = {"protocol": PROTOCOL, "settings": settings.model_dump(mode="json"), **blank, **common}

    def message(self, node: int, kind: str, payload: Payload, **envelope: Any) -> Message:
        return Message(encode(payload, self.common | envelope), node, kind, ttl=self.deadline + TTL_GRACE_SECONDS)

    def push(self, messages: list[Message]) -> list[str]:
        self.traffic["down"] += sum(size_of(message.content) for message in messages)
        identifiers = list(self.grid.push_messages(messages)) if messages else []
        if len(identifiers) != len(messages):
            raise FederationError("The SuperLink refused a message. Its log says why.")
        return identifiers

    def pull(self, identifiers: Collection[str]) -> dict[str, Message]:
        """The replies that are in, by the id of the message that each answers."""
        replies = list(self.grid.pull_messages(list(identifiers))) if identifiers else []
        self.traffic["up"] += sum(size_of(reply.content) for reply in replies if reply.has_content())
        return {reply.metadata.reply_to_message_id: reply for reply in replies}

    def pause(self) -> None:
        time.sleep(self.interval)
