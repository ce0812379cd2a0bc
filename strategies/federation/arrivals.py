"""Replies as they come in, while later rounds have begun: from deployed sites, or after simulated delays."""

import time
from random import Random
from typing import Any, NamedTuple

from flwr.app import Message

from can_flower.messages import EVERY_ROUND, Bundle, Payload
from can_flower.training.seeds import derive_seed
from strategies.federation.round import SENDINGS, Round
from strategies.federation.sites import Requests, Sites

UNDER_WAY = "model/under way"
"""In a method's state, the simulated replies that have not arrived yet."""
JITTER = 0.1


class Reply(NamedTuple):
    site: str
    round: int
    sent: dict[str, Bundle]
    """The model and the companion that the site started from."""
    payload: Payload
    state: str | None


class Invitation(NamedTuple):
    round: Round[Payload]
    site: str
    request: Payload
    deadline: float
    sendings: int = 1


class DeployedArrivals:
    """Nothing here is stored: after a resume, a site whose reply was under way is invited again."""

    def __init__(self, sites: Sites) -> None:
        self.sites, self.delivery = sites, sites.roster.delivery
        self.faults: list[str] = []
        self._waiting: dict[str, Invitation] = {}

    @property
    def busy(self) -> dict[str, int]:
        """The round that each site is working on."""
        return {each.site: each.round.fields["round"] for each in self._waiting.values()}

    def invite(self, number: int, requests: Requests) -> None:
        asking = self.sites.round("train", lambda reply: reply, True, round=number)
        asking.faults, deadline = self.faults, time.monotonic() + self.sites.settings.federation.deadline
        self._send([Invitation(asking, site, request, deadline) for site, request in requests.items()])

    def wait(self) -> list[Reply]:
        """The replies that are in, or else none, after a short pause."""
        now, messages = time.monotonic(), self.delivery.pull(self._waiting)
        replies = [self._open(self._waiting.pop(identifier), message) for identifier, message in messages.items()]
        for identifier in [identifier for identifier, each in self._waiting.items() if now > each.deadline]:
            overdue = self._waiting.pop(identifier)
            overdue.round.miss_deadline(overdue.site)
        if not messages:
            self.delivery.pause()
        return [reply for reply in replies if reply]

    def _send(self, invitations: list[Invitation]) -> None:
        identifiers = self.delivery.push([each.round.message(each.site, each.request) for each in invitations])
        for identifier, invitation in zip(identifiers, invitations, strict=True):
            if identifier:
                self._waiting[identifier] = invitation
            else:
                invitation.round.fail(invitation.site, "absent")

    def _open(self, invitation: Invitation, message: Message) -> Reply | None:
        asking, site, request, _, sendings = invitation
        asking.receive(message, site)
        if site not in asking.replies:
            return None
        payload, receipt = asking.take(site)
        if not receipt.missing:
            return Reply(site, asking.fields["round"], _trained_parts(request), payload, receipt.state)
        if sendings < SENDINGS:
            self.delivery.held.pop(site, None)
            self._send([invitation._replace(sendings=sendings + 1)])
        else:
            asking.fail(site, "it keeps asking for what it was sent")
        return None


class SimulatedArrivals:
    """A site works at once, and its reply waits in the method's ``state`` until the simulated clock reaches it."""

    def __init__(self, sites: Sites, state: Payload) -> None:
        self.sites, self._state = sites, state
        self.faults: list[str] = []

    @property
    def _stored(self) -> dict[str, Any]:
        return self._state.values.setdefault(UNDER_WAY, {"clock": 0, "replies": {}})

    @property
    def busy(self) -> dict[str, int]:
        return {site: each["round"] for site, each in self._stored["replies"].items()}

    def invite(self, number: int, requests: Requests) -> None:
        """A site's state counts only once its reply has."""
        asking = self.sites.round("train", lambda reply: reply, False, round=number)
        asking.faults = self.faults
        for site in asking.collect(dict(requests)):
            payload, receipt = asking.take(site)
            arrives = self._stored["clock"] + duration(self.sites, number, site)
            entry = {"round": number, "arrives": arrives, "values": payload.values, "state": receipt.state}
            self._stored["replies"][site] = entry
            for way, bundles in (("sent", _trained_parts(requests[site])), ("reply", payload.bundles)):
                self._state.bundles |= {f"{UNDER_WAY}/{way}/{site}/{name}": each for name, each in bundles.items()}

    def wait(self) -> list[Reply]:
        """The next replies to arrive."""
        replies = self._stored["replies"]
        now = self._stored["clock"] = min(each["arrives"] for each in replies.values())
        return [self._arrive(site) for site in sorted(replies) if replies[site]["arrives"] == now]

    def pass_round(self, number: int, invited: list[str]) -> None:
        """The time of a round that has waited for every site."""
        self._stored["clock"] += max(duration(self.sites, number, site) for site in invited)

    def end_task(self) -> float:
        """The time that its rounds took."""
        return self._state.values.pop(UNDER_WAY)["clock"]

    def _arrive(self, site: str) -> Reply:
        entry = self._stored["replies"].pop(site)
        sent, bundles = (self._take(f"{UNDER_WAY}/{way}/{site}/") for way in ("sent", "reply"))
        return Reply(site, entry["round"], sent, Payload(entry["values"], bundles), entry["state"])

    def _take(self, prefix: str) -> dict[str, Bundle]:
        bundles = self._state.bundles
        return {name.removeprefix(prefix): bundles.pop(name) for name in list(bundles) if name.startswith(prefix)}


def duration(sites: Sites, number: int, site: str) -> float:
    """Of a simulated site's round: about 1, or ``federation.slowdown`` for the first ``slow_sites`` by name."""
    settings, federation = sites.settings, sites.settings.federation
    slow = site in sorted(sites.roster.nodes)[: federation.slow_sites]
    random = Random(derive_seed(settings.seed, sites.task.index, number, site, "delay"))
    return (federation.slowdown if slow else 1) * random.lognormvariate(0, JITTER)


def _trained_parts(request: Payload) -> dict[str, Bundle]:
    return {name: bundle for name, bundle in request.bundles.items() if name in EVERY_ROUND}
