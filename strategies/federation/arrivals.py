"""Sending an attempt's messages, and waiting for the replies."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from flwr.app import Message

from can_flower.console import say, warn
from can_flower.errors import FederationError, InputError, NotFiniteError
from can_flower.messages import EVERY_ROUND, Bundle, Payload
from strategies.federation.attempt import Attempt, Requests
from strategies.federation.delivery import MALFORMED, ShortageError, WorkerDiedError, open_reply, was_lost
from strategies.federation.roster import Roster

ATTEMPTS = 3
SENDINGS = 3
"""A site may first ask for bundles that it has lost, and then for the model."""
LOSSES = 2
"""How often a lost message is sent again. It may be the message itself that makes a site crash."""

Reader = Callable[[Payload], Any]
"""Turns a reply into an answer, or raises ``ValueError`` to drop it."""


class Reply(NamedTuple):
    site: str
    round: int
    sent: dict[str, Bundle]
    """The model and the companion that the site started from."""
    payload: Payload
    state: str | None


class Invitation(NamedTuple):
    attempt: Attempt
    site: str
    request: Payload
    sendings: int = 1
    losses: int = 0
    sent_at: float = 0


class Punctual:
    """Waits for every invited site until the deadline. A reply that comes later never counts."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster

    def attempts(self, attempt: Attempt) -> int:
        """Return how often a missed quorum is tried. A simulated site that fails would fail again."""
        return 1 if self.roster.simulated else ATTEMPTS

    def collect(self, attempt: Attempt, requests: Requests, read: Reader) -> Iterator[tuple[str, Any]]:
        """Yield the usable answers in order of site name, and note the others in the attempt."""
        for reply in self.replies(attempt, requests):
            try:
                answer = read(reply.payload)
            except MALFORMED as error:
                attempt.drop(reply.site, error.with_traceback(None))
                continue
            site, attempt.states[reply.site] = reply.site, reply.state
            del reply
            yield site, answer
            del answer

    def replies(self, attempt: Attempt, requests: Requests) -> Iterator[Reply]:
        """Yield the replies in order of site name, each as soon as none before it is awaited."""
        outbox = Outbox(self.roster)
        outbox.send(attempt, requests)
        arrived: dict[str, Reply] = {}
        while outbox.busy:
            arrived |= {reply.site: reply for reply in outbox.wait(attempt)}
            first_awaited = min(outbox.busy, default=None)
            for site in sorted(arrived):
                if first_awaited is None or site < first_awaited:
                    yield arrived.pop(site)

    def end_round(self) -> dict[str, Any]:
        """Return what the round's line in rounds.jsonl says of its arrivals."""
        return {}

    def end_task(self) -> float | None:
        """Return the time that the task's rounds took, if a simulated clock has measured it."""
        return None


class Delivered(Punctual):
    """The replies to messages that the caller has delivered itself, by the node that each came from."""

    def __init__(self, roster: Roster, messages: Iterable[Message]) -> None:
        super().__init__(roster)
        self.messages = list(messages)

    def attempts(self, attempt: Attempt) -> int:
        return 1

    def replies(self, attempt: Attempt, requests: Requests) -> Iterator[Reply]:
        messages, self.messages = self.messages, []
        sites = {self.roster.nodes.get(site): site for site in requests}
        replies = {}
        for message in messages:
            try:
                payload, receipt = open_reply(message)
                replies[receipt.site] = Reply(receipt.site, attempt.round, {}, payload, receipt.state)
                attempt.ledgers |= {receipt.site: receipt.ledger} if receipt.ledger else {}
            except (InputError, FederationError, NotFiniteError) as error:
                attempt.lose(sites.get(message.metadata.src_node_id, "a site"), error)
        return (replies[site] for site in sorted(replies.keys() & requests.keys()))


class Outbox:
    """The messages that await a reply.

    A site is sent its message again if it lacks a bundle, if the message or the reply was lost, or if it restarts.
    """

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.delivery = roster.delivery
        self.deadline = roster.federation.deadline
        self._waiting: dict[str, Invitation] = {}
        self._unsent: list[Invitation] = []
        """Those that go out as soon as their sites are online."""

    @property
    def busy(self) -> set[str]:
        """The sites that are at work, or are waited for."""
        return {invitation.site for invitation in [*self._waiting.values(), *self._unsent]}

    def send(self, attempt: Attempt, requests: Requests) -> None:
        """Send the requests. The largest sites get theirs first, so that those which share cores end together."""
        present = [site for site in requests if site in self.roster.nodes]
        for site in requests.keys() - present:
            if attempt.required and self.roster.may_be_restarting(site):
                self._unsent.append(Invitation(attempt, site, requests[site], sent_at=time.monotonic()))
            else:
                attempt.lose(site, "absent")
        if attempt.round:
            present.sort(key=lambda site: -sum(self.roster.descriptions[site].images_of(attempt.task)))
        self._push(attempt, [Invitation(attempt, site, requests[site]) for site in present])

    def wait(self, attempt: Attempt) -> list[Reply]:
        """Return the replies that are in, or none after a short pause. Failures are noted in this attempt."""
        now = time.monotonic()
        messages = self.delivery.pull(self._wanted(attempt, now))
        replies = [self._open(attempt, self._waiting.pop(key), message) for key, message in messages.items()]
        for key in [key for key, each in self._waiting.items() if now - each.sent_at > self.deadline]:
            attempt.lose(self._waiting.pop(key).site, f"no reply within {self.deadline:g} s (federation.deadline)")
        if self._unsent:
            self._send_unsent(attempt)
        if not messages:
            self.delivery.pause()
        return [reply for reply in replies if reply]

    def _wanted(self, attempt: Attempt, now: float) -> Mapping[str, Invitation] | list[str]:
        """Replies expire soon after the deadline, so from half-way a slow site no longer holds up the others."""
        oldest = min((each.sent_at for each in self._waiting.values()), default=-math.inf)
        if attempt.in_turn and now - oldest < self.deadline / 2:
            return [min(self._waiting, key=lambda key: self._waiting[key].site)]
        return self._waiting

    def _push(self, attempt: Attempt, invitations: list[Invitation]) -> None:
        keys = self.delivery.push([each.attempt.message(each.site, each.request) for each in invitations])
        for key, invitation in zip(keys, invitations, strict=True):
            sent = invitation._replace(sent_at=time.monotonic())
            if key:
                self._waiting[key] = sent
            elif not self._keep_for_later(sent):
                attempt.lose(invitation.site, "absent")

    def _is_in_time(self, invitation: Invitation) -> bool:
        return time.monotonic() - invitation.sent_at < self.deadline

    def _keep_for_later(self, invitation: Invitation) -> bool:
        """Have a lost message sent again, with all its bundles, and return whether it will be."""
        if self.roster.simulated or invitation.losses == LOSSES:
            return False
        self.delivery.held.pop(invitation.site, None)
        self._unsent.append(invitation._replace(losses=invitation.losses + 1))
        return True

    def _send_unsent(self, attempt: Attempt) -> None:
        """Send to the sites that are online, go on waiting for those that may be restarting, and lose the others."""
        self.roster.refresh()
        unsent, self._unsent = self._unsent, []
        for invitation in unsent:
            if invitation.site in self.roster.nodes:
                say(f"Sending {invitation.site} the message that it missed.")
                self._push(attempt, [invitation])
            elif self.roster.may_be_restarting(invitation.site) and self._is_in_time(invitation):
                self._unsent.append(invitation)
            else:
                attempt.lose(invitation.site, "it went offline, and did not come back in time (federation.wait)")

    def _open(self, attempt: Attempt, invitation: Invitation, message: Message) -> Reply | None:
        site = invitation.site
        if was_lost(message) and self._is_in_time(invitation) and self._keep_for_later(invitation):
            return None
        try:
            payload, receipt = open_reply(message)
            if receipt.site != site:
                raise FederationError("its reply is not from that site")
        except WorkerDiedError:  # Flower does not replace it, and it would fail most later messages.
            raise FederationError(f"The Ray process that played {site} died, perhaps for lack of memory.") from None
        except (InputError, FederationError, NotFiniteError) as error:
            if isinstance(error, ShortageError) and self.roster.simulated:  # Or the run would go on without it.
                raise ShortageError(f"{site} ran out of memory: {error}") from None
            attempt.lose(site, error.with_traceback(None))
            return None
        if receipt.missing:
            self._send_again(attempt, invitation, receipt.missing)
            return None
        if receipt.ledger:
            attempt.ledgers[site] = receipt.ledger
        if receipt.note:
            warn(f"{site}: {receipt.note}.")
        sent = {name: bundle for name, bundle in invitation.request.bundles.items() if name in EVERY_ROUND}
        return Reply(site, invitation.attempt.round, sent, payload, receipt.state)

    def _send_again(self, attempt: Attempt, invitation: Invitation, missing: str) -> None:
        if invitation.sendings == SENDINGS:
            attempt.lose(invitation.site, "it keeps asking for what it was sent")
            return
        if missing == "model":
            invitation = invitation._replace(request=attempt.global_model() | invitation.request)
        else:
            self.delivery.held.pop(invitation.site, None)
        self._push(attempt, [invitation._replace(sendings=invitation.sendings + 1)])
