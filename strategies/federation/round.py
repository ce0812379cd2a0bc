"""The one owner of a round, whether of training or of an exchange."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from flwr.app import Message
from pydantic import ValidationError

from can_flower.console import warn
from can_flower.errors import FederationError, InputError
from can_flower.messages import Payload
from can_flower.messages.envelope import Receipt
from can_flower.training.compute import OUT_OF_MEMORY
from strategies.federation.delivery import MALFORMED, open_reply
from strategies.federation.roster import Roster, quorum_size

Answer = TypeVar("Answer")
Result = TypeVar("Result")

ATTEMPTS = 3
SENDINGS = 3
"""A site may first ask for bundles that it has lost, and then for the model."""


class QuorumError(FederationError):
    """Too few sites gave a usable reply."""


@dataclass
class Round(Generic[Answer]):
    """Invites, collects until the deadline, checks each reply, applies the quorum, and says whose state counts.

    ``read`` turns a reply into an answer, or raises ``ValueError`` to drop it. ``model`` gives the global model,
    for a site that turns out to need it. ``fields`` go into the envelope. With ``in_turn``, a reply is
    fetched only when those before it have been gathered, so that a sum holds one at a time.
    """

    roster: Roster
    model: Callable[[], Payload]
    kind: str
    read: Callable[[Payload], Answer]
    required: bool
    fields: dict[str, Any]
    in_turn: bool = False

    def __post_init__(self) -> None:
        self.delivery = self.roster.delivery
        self.replies: dict[str, tuple[Payload, Receipt]] = {}
        self.faults: list[str] = []
        self.counted: list[str] = []
        """The sites whose answers were gathered."""

    def run(
        self, invite: Callable[[], Mapping[str, Payload]], gather: Callable[[Iterator[tuple[str, Answer]]], Result]
    ) -> Result:
        """``gather`` takes every usable answer in turn. Where sites can come back, a missed quorum is tried again."""
        attempts = 1 if self.roster.simulated else ATTEMPTS
        while True:
            if self.required:
                self.roster.require_quorum()
            requests, self.faults = dict(invite()), []
            try:
                return self.attempt(requests, gather)
            except QuorumError as error:
                if not (attempts := attempts - 1):
                    raise
                warn(f"{error}\nTrying again when enough sites are present.")

    def attempt(self, requests: dict[str, Payload], gather: Callable[[Iterator[tuple[str, Answer]]], Result]) -> Result:
        return gather(self.answers(len(requests), self.collect(requests)))

    def message(self, site: str, request: Payload) -> Message:
        roster, task = self.roster, self.roster.task
        place = {"share": roster.shares.get(site), "history": task.history, "domains": task.domain_history}
        return self.delivery.message(roster.nodes.get(site, 0), self.kind, request, site, **place, **self.fields)

    def receive(self, reply: Message, site: str = "") -> None:
        """Decode a reply, which must be from this site if one is named."""
        try:
            payload, receipt = open_reply(reply)
            if site and site != receipt.site:
                raise FederationError("its reply is not from that site")
            self.replies[receipt.site] = payload, receipt
        except (InputError, FederationError) as error:
            if "ActorDied" in str(error):  # Flower does not replace it, and it would fail most later messages.
                raise FederationError(f"The Ray process that played {site} died, perhaps for lack of memory.") from None
            if self.roster.simulated and OUT_OF_MEMORY.search(str(error)):  # Or the run would go on without it.
                raise FederationError(f"{site} ran out of memory: {error}") from None
            self.fail(site, str(error).removeprefix(f"{site}: "))

    def take(self, site: str) -> tuple[Payload, Receipt]:
        payload, receipt = self.replies.pop(site)
        if receipt.note:
            warn(f"{site}: {receipt.note}.")
        return payload, receipt

    def answers(self, invited: int, sites: Iterable[str] | None = None) -> Iterator[tuple[str, Answer]]:
        """The usable answers, in order of site name. After the last, the quorum decides whether any of them counts."""
        states = {}
        for site in sorted(self.replies) if sites is None else sites:
            payload, receipt = self.take(site)
            try:
                answer = self.read(payload)
            except MALFORMED as error:
                self.faults.append(f"{site}: {cause_of(error)}")
                continue
            states[site] = receipt.state
            yield site, answer
            del payload, answer
        if len(states) < (needed := self._needed(invited)):
            lines = [f"{len(states)} sites gave a usable reply, and the quorum is {needed}.", *sorted(self.faults)]
            raise QuorumError("\n  ".join(lines))
        for fault in sorted(self.faults):
            warn(f"Dropped the reply of {fault}")
        self.counted = list(states)
        self.delivery.accept(states)

    def _needed(self, invited: int) -> int:
        if self.kind == "train":
            return quorum_size(self.roster.federation.quorum, self.roster.round_size)
        if self.kind == "query.describe":
            return invited
        return min(self.roster.quorum, invited) if self.required else 0

    def collect(self, requests: dict[str, Payload]) -> Iterator[str]:
        """The sites that reply, in order of name, each as soon as none before it is awaited."""
        for _ in range(SENDINGS):
            for awaited in self._send(requests):
                awaited += [site for site, (_, receipt) in self.replies.items() if receipt.missing]
                first = min(awaited, default=None)
                yield from sorted(site for site in self.replies if first is None or site < first)
            missing = {site: receipt.missing for site, (_, receipt) in self.replies.items() if receipt.missing}
            requests = {site: requests[site] for site in missing}
            for site, lack in missing.items():
                del self.replies[site]
                if lack == "model":
                    requests[site] = self.model() | requests[site]
                else:
                    self.delivery.held.pop(site)
        for site in requests:
            self.fail(site, "it keeps asking for what it was sent")
        yield from sorted(self.replies)

    def _send(self, requests: Mapping[str, Payload]) -> Iterator[list[str]]:
        """After each look for replies, the sites that are still awaited."""
        present, deadline = [site for site in requests if site in self.roster.nodes], self.roster.federation.deadline
        if not self.in_turn:
            present.sort(key=lambda site: -self.delivery.images.get(site, 0))
        identifiers = self.delivery.push([self.message(site, requests[site]) for site in present])
        waiting = {identifier: site for identifier, site in zip(identifiers, present, strict=True) if identifier}
        silent, started = set(requests), time.monotonic()
        while waiting:
            waited = time.monotonic() - started
            # Replies expire soon after the deadline, so from half-way a slow site no longer holds up the others.
            in_turn = self.in_turn and waited < deadline / 2
            replies = self.delivery.pull([min(waiting, key=waiting.__getitem__)] if in_turn else waiting)
            arrived = list(replies)
            for identifier in arrived:
                silent.remove(waiting[identifier])
                self.receive(replies.pop(identifier), waiting.pop(identifier))
            yield list(waiting.values())
            if waited > deadline:
                break
            if not arrived:
                self.delivery.pause()
        for site in silent:
            if site in present:
                self.miss_deadline(site)
            else:
                self.fail(site, "absent")

    def miss_deadline(self, site: str) -> None:
        self.fail(site, f"no reply within {self.roster.federation.deadline:g} s (federation.deadline)")

    def fail(self, site: str, fault: str) -> None:
        self.faults.append(f"{site}: {fault}" if site else fault)
        self.roster.lose(site)
        self.delivery.held.pop(site, None)


def cause_of(error: Exception) -> str:
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)
