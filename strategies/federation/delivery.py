"""Messages over a Flower Grid: their envelopes, the bundles that travel once, and the replies."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from safetensors import SafetensorError

from can_flower.errors import OUT_OF_MEMORY, FederationError, InputError, NotFiniteError
from can_flower.messages import (
    BAD_INPUT,
    CENSUS,
    EVERY_ROUND,
    NOT_FINITE,
    Payload,
    decode,
    encode,
    size_of,
    with_frozen_apart,
)
from can_flower.messages.envelope import PROTOCOL, Envelope, Receipt

MALFORMED = (KeyError, TypeError, ValueError, OverflowError, RecursionError, SafetensorError)

LOST = (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE, ErrorCode.NODE_UNAVAILABLE)

TTL_GRACE_SECONDS = 5
"""A message outlives the deadline a little, so that the cause we report is ours and not Flower's expiry."""


class ShortageError(FederationError):
    """A site has run out of memory."""


class WorkerDiedError(FederationError):
    """The Ray process that played a site has died."""


def was_lost(reply: Message) -> bool:
    """Return whether this is Flower's word that a message or its reply did not arrive, or that its node is gone."""
    return reply.has_error() and reply.error.code in LOST


def open_reply(reply: Message) -> tuple[Payload, Receipt]:
    """Return a reply's content, or raise the site's failure."""
    if reply.has_error():
        raise _failure(reply.error)
    try:
        payload, receipt = decode(reply.content)
        if receipt["protocol"] != PROTOCOL:
            raise InputError(f"{receipt['site']} speaks protocol {receipt['protocol']}, and the server {PROTOCOL}.")
        return payload, Receipt.model_validate(receipt)
    except MALFORMED:
        raise InputError(f"The reply is not in protocol {PROTOCOL} of can-flower.") from None


class Delivery:
    """``checkpointed`` gives the sites' states in the checkpoint that is on disk, which they must keep too.

    ``kept_ledgers`` gives the revisions that deployed sites must keep, besides those that count now.
    """

    def __init__(self, grid: Grid, envelope: Envelope, checkpointed: Callable[[], Mapping[str, str]] = dict) -> None:
        self.grid, self.envelope, self.checkpointed = grid, envelope, checkpointed
        self.kept_ledgers: Callable[[], list[str]] = list
        self.ledgers: dict[str, str] = {}
        """The revision of each site's ledger that counts."""
        self.taught: dict[int, list[str]] = {}
        """For each task of this stage, the sites whose images have counted."""
        self.interval = 0.01
        self.traffic: Counter[str] = Counter()
        self.states = dict(checkpointed())
        """The hash of each site's last accepted state."""
        self.held: dict[str, dict[str, str]] = {}
        """The hashes of the bundles that each site should have."""

    def message(self, node: int, kind: str, payload: Payload, site: str | None = None, **fields: Any) -> Message:
        """``fields`` are those of the envelope. Bundles that the site has already are left out."""
        settings = self.envelope.settings
        bundles = with_frozen_apart(payload.bundles) if settings.model.frozen else payload.bundles
        if site is not None:
            held = self.held.setdefault(site, {})
            kept = [name for name in bundles if name not in EVERY_ROUND and not name.startswith(CENSUS)]
            digests = {name: bundles[name].digest for name in kept}
            bundles = {name: each for name, each in bundles.items() if held.get(name, "") != digests.get(name)}
            held.update(digests)
            states = {"state": self.states.get(site), "checkpointed_state": self.checkpointed().get(site)}
            fields |= {"site": site, "digests": digests, **states}
        own = {name: revision for name, revision in self.ledgers.items() if self.envelope.first_task or name == site}
        fields |= {"ledgers": own, "kept_ledgers": self.kept_ledgers()}
        envelope = self.envelope.model_copy(update=fields).model_dump(mode="json")
        content = encode(Payload(payload.values, bundles), envelope)
        return Message(content, node, kind, ttl=settings.federation.deadline + TTL_GRACE_SECONDS)

    def accept(self, states: Mapping[str, str | None]) -> None:
        """These sites' replies have counted."""
        self.states = {site: state for site, state in {**self.states, **states}.items() if state}

    def commit(self, ledgers: Mapping[str, str], task: int | None) -> None:
        """These revisions count from now on. They have the sites' images of this task, if one is given."""
        self.ledgers |= ledgers
        if ledgers and task is not None:
            self.taught[task] = sorted({*self.taught.get(task, ()), *ledgers})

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


def _failure(error: Error) -> Exception:
    """Return the exception for an error reply. Ray's and torch's failures reach the server only as text."""
    reason = error.reason or f"Flower error {error.code}"
    if "ActorDied" in reason:
        return WorkerDiedError(reason)
    if OUT_OF_MEMORY.search(reason):
        return ShortageError(reason)
    return {BAD_INPUT: InputError, NOT_FINITE: NotFiniteError}.get(error.code, FederationError)(reason)
