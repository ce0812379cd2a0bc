"""The sites as a strategy sees them: names that can be asked things."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from flwr.app import Error, Message

from can_flower.config import Settings
from can_flower.console import warn
from can_flower.data.tasks import Task
from can_flower.errors import FederationError
from can_flower.messages import EVERY_ROUND, PROTOCOL, SITE_FAILED, Payload, decode
from strategies.post import Post
from strategies.replies import MALFORMED, QuorumError, quorum_size, sift
from strategies.roster import Description, Roster

Answer = TypeVar("Answer")

ATTEMPTS = 3


@dataclass(frozen=True)
class Exchange(Generic[Answer]):
    """A question besides training. The learner's ``answer_<name>`` replies.

    ``read`` turns a reply into an answer, or raises ``ValueError`` to drop it.
    A ``required`` exchange needs the quorum; any other makes do with the answers that come.
    """

    name: str
    read: Callable[[Payload], Answer]
    required: bool = False


class Sites:
    """Owns deadlines, retries, the bundles that travel once, and which state of each site counts."""

    def __init__(self, post: Post, settings: Settings, states: Mapping[str, str]) -> None:
        self.post, self.federation = post, settings.federation
        self.roster = Roster(post, settings)
        self.task = Task([])
        self.states = dict(states)
        """The hash of each site's last accepted state."""
        self.checkpointed_states = dict(states)
        self._pending_states: dict[str, str | None] = {}
        self._digests: dict[str, dict[str, str]] = {}
        self._requests: dict[str, tuple[str, Payload, dict[str, Any]]] = {}

    @property
    def holders(self) -> list[str]:
        """The sites known to have images of this task, whether or not they are present."""
        known = sorted(self.roster.descriptions.items())
        return [name for name, description in known if not description.cells.isdisjoint(self.task.cells[-1])]

    @property
    def names(self) -> list[str]:
        """The sites that are present and have images of this task, in order of name."""
        return [name for name in self.holders if name in self.roster.nodes]

    @property
    def quorum(self) -> int:
        return quorum_size(self.federation.quorum, len(self.holders))

    @property
    def round_size(self) -> int:
        """How many sites a round invites."""
        return max(1, math.floor(round(self.federation.participation * len(self.holders), 9) + 0.5))

    def begin(self, task: Task) -> None:
        self.task = task
        if self.roster.simulated:
            requests = dict.fromkeys(self.roster.nodes, Payload())
            replies = self.request("query.describe", requests)
            shares = sift(replies, lambda payload: Description.model_validate(payload.values), len(requests))
            self.roster.descriptions.update(shares)
        self.roster.wait_until(lambda: len(self.names) >= self.quorum)
        if not self.holders:
            raise FederationError(f"No site has images of task {task.index + 1}, such as {task.history[-1][0]!r}.")

    def ask(self, exchange: Exchange[Answer], requests: Mapping[str, Payload]) -> dict[str, Answer]:
        """Send each named site its request, and return the usable answers in order of name."""

        def attempt() -> dict[str, Answer]:
            replies = self.request("query.exchange", requests, exchange=exchange.name)
            answers = sift(replies, exchange.read, min(self.quorum, len(requests)) if exchange.required else 0)
            self.accept(answers)
            return answers

        return self.insist(attempt) if exchange.required else attempt()

    def insist(self, attempt: Callable[[], Answer]) -> Answer:
        """Wait for the quorum and try; in a deployment, where sites come back, try again if it is missed."""
        for remaining in reversed(range(1 if self.roster.simulated else ATTEMPTS)):
            self.roster.wait_until(lambda: len(self.names) >= self.quorum)
            if len(self.names) < self.quorum:
                absent = ", ".join(name for name in self.holders if name not in self.names)
                raise FederationError(f"The quorum is {self.quorum} sites, and these did not come back: {absent}.")
            try:
                return attempt()
            except QuorumError as error:
                if not remaining:
                    raise
                warn(f"{error}\nTrying again when enough sites are present.")
        raise AssertionError

    def close(self) -> None:
        """Have the sites delete their decoded images. Any that does not is named."""
        self.roster.refresh()
        requests = dict.fromkeys(self.roster.descriptions, Payload())
        sift(self.request("query.close", requests), lambda payload: payload, needed=0)

    def accept(self, names: Iterable[str]) -> None:
        """These sites' last replies counted, so their next messages start from the state that they left."""
        for name in names:
            if state := self._pending_states.pop(name, None):
                self.states[name] = state
            else:
                self.states.pop(name, None)

    def request(self, kind: str, requests: Mapping[str, Payload], **envelope: Any) -> list[Message]:
        return self.send([self.message(name, kind, payload, **envelope) for name, payload in requests.items()])

    def message(self, name: str, kind: str, payload: Payload, **envelope: Any) -> Message:
        """A message for a site, without the bundles that the site already has."""
        self._requests[name] = (kind, payload, envelope)
        digests = {key: bundle.digest for key, bundle in payload.bundles.items() if key not in EVERY_ROUND}
        held = self._digests.get(name, {})
        bundles = {key: each for key, each in payload.bundles.items() if key not in held or held[key] != digests[key]}
        return self.post.message(
            self.roster.nodes.get(name, 0),
            kind,
            Payload(payload.values, bundles),
            site=name,
            share=self.roster.shares.get(name),
            history=self.task.history,
            domains=self.task.domain_history,
            digests=digests,
            state=self.states.get(name),
            checkpointed_state=self.checkpointed_states.get(name),
            **envelope,
        )

    def send(self, messages: Iterable[Message]) -> list[Message]:
        """One reply for each message, by the deadline. An error reply's reason starts with the site's name."""
        sent = {decode(message.content)[1]["site"]: message for message in messages}
        replies = self._collect(sent)
        if again := [name for name, reply in replies.items() if self._receipt(reply).get("missing")]:
            for name in again:
                self._digests.pop(name, None)
                kind, payload, envelope = self._requests[name]
                sent[name] = self.message(name, kind, payload, **envelope)
            replies |= self._collect({name: sent[name] for name in again})
        self._requests.clear()
        return [self._judge(name, message, replies.get(name)) for name, message in sent.items()]

    def _collect(self, messages: Mapping[str, Message]) -> dict[str, Message]:
        names = [name for name in messages if name in self.roster.nodes]
        identifiers = self.post.push([messages[name] for name in names])
        waiting = {identifier: name for identifier, name in zip(identifiers, names, strict=True) if identifier}
        replies, end = {}, time.monotonic() + self.federation.deadline
        while True:
            for identifier, reply in self.post.pull(waiting).items():
                replies[waiting.pop(identifier)] = reply
            if not waiting or time.monotonic() > end:
                return replies
            self.post.pause()

    @staticmethod
    def _receipt(reply: Message) -> dict[str, Any]:
        try:
            return dict(decode(reply.content)[1])
        except MALFORMED:
            return {}

    def _judge(self, name: str, message: Message, reply: Message | None) -> Message:
        if reply is None:
            present = name in self.roster.nodes
            fault = f"no reply within {self.federation.deadline:g} s (federation.deadline)" if present else "absent"
        elif reply.has_error():
            fault = (reply.error.reason or f"Flower error {reply.error.code}").removeprefix(f"{name}: ")
            if "ActorDied" in fault:  # Flower does not replace it, and it would fail most later messages.
                raise FederationError(f"The Ray process that played {name} died, perhaps for lack of memory.")
        elif (receipt := self._receipt(reply)).get("protocol") != PROTOCOL or receipt.get("site") != name:
            fault = f"its reply is not from that site in protocol {PROTOCOL}"
        else:
            if note := receipt.get("note"):
                warn(f"{name}: {note}.")
            self._pending_states[name] = receipt.get("state")
            self._digests.setdefault(name, {}).update(decode(message.content)[1]["digests"])
            return reply
        self.roster.lose(name)
        self._digests.pop(name, None)
        return Message(Error(SITE_FAILED, f"{name}: {fault}"), reply_to=message)
