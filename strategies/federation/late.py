"""Rounds that go on once they have their quorum, and in which late replies count (FedBuff, Nguyen et al., 2022)."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

from can_flower.messages import COMPANION, MODEL, Bundle, Payload, Tensors
from can_flower.messages.training import Update
from can_flower.training.seeds import derive_seed
from strategies.defence.sizes import is_statistic
from strategies.federation.arrivals import ATTEMPTS, Outbox, Punctual, Reader, Reply
from strategies.federation.attempt import Attempt, Requests
from strategies.federation.delivery import MALFORMED
from strategies.federation.roster import Roster

UNDER_WAY = "model/under way"
"""In the strategy's state: the simulated clock, and the replies that it has not reached yet."""
JITTER = 0.1


def arrivals_for(roster: Roster, state: Payload) -> Punctual:
    """Return the kind of arrivals that the settings ask for."""
    if roster.federation.staleness:
        return Late(roster, state)
    return Timed(roster, state) if roster.federation.slow_sites else Punctual(roster)


def discount(lateness: int) -> float:
    """Return the weight of a change that is so many rounds late: s(τ) = 1 / √(1 + τ), as in FedBuff."""
    return (1 + lateness) ** -0.5


def rebased(trained: Tensors, sent: Tensors, current: Tensors, scale: float) -> Tensors:
    """Return the current weights, moved by a multiple of the site's change.

    BatchNorm's statistics move towards the site's own instead, since a change could take a variance below zero.
    """
    moved = {}
    for name, tensor in trained.items():
        start = current[name] if is_statistic(name) else sent[name]
        step = scale * (tensor.double() - start.double())
        moved[name] = (current[name] + (step if tensor.is_floating_point() else step.round())).to(tensor.dtype)
    return moved


def duration(attempt: Attempt, site: str) -> float:
    """Return a simulated site's time for a round: about 1, or ``slowdown`` for the first ``slow_sites`` by name."""
    settings = attempt.roster.delivery.envelope.settings
    slow = site in sorted(attempt.roster.nodes)[: settings.federation.slow_sites]
    random = Random(derive_seed(settings.seed, attempt.task.index, attempt.round, site, "delay"))
    return (settings.federation.slowdown if slow else 1) * random.lognormvariate(0, JITTER)


class Timed(Punctual):
    """Waits for every site, and counts on a simulated clock how long the slowest takes."""

    def __init__(self, roster: Roster, state: Payload) -> None:
        super().__init__(roster)
        self.clock = SimulatedOutbox(roster, state)

    def replies(self, attempt: Attempt, requests: Requests) -> Iterator[Reply]:
        if attempt.round:
            self.clock.stored["clock"] += max(duration(attempt, site) for site in requests)
        return super().replies(attempt, requests)

    def end_task(self) -> float | None:
        return self.clock.stop()


class Late(Punctual):
    """Ends a round at its quorum, and invites no site that is still at work.

    A task's last round waits for all, so no reply crosses a task. Nothing is stored of a deployed site's reply that
    is under way: after a resume, the site is invited again.
    """

    def __init__(self, roster: Roster, state: Payload) -> None:
        super().__init__(roster)
        self._deployed = Outbox(roster)
        self._simulated = SimulatedOutbox(roster, state)
        self._arrived: dict[str, tuple[Reply, Update]] = {}
        self._lateness: dict[str, int] = {}

    def attempts(self, attempt: Attempt) -> int:
        """A site whose reply was too late can be invited again, in simulation too."""
        return ATTEMPTS if attempt.round else super().attempts(attempt)

    def collect(self, attempt: Attempt, requests: Requests, read: Reader) -> Iterator[tuple[str, Any]]:
        if not attempt.round:
            yield from super().collect(attempt, requests, read)
            return
        outbox = self._simulated if self.roster.simulated else self._deployed
        last = attempt.round == self.roster.delivery.envelope.settings.training.rounds
        idle = sorted(requests.keys() - outbox.busy - self._arrived.keys())
        outbox.send(attempt, {site: requests[site] for site in idle})
        while outbox.busy and (last or len(self._arrived) < attempt.quorum):
            for reply in outbox.wait(attempt):
                self._admit(attempt, reply, read)
        current = attempt.exchange.request().bundles
        for site, (reply, update) in sorted(self._arrived.items()):
            attempt.states[site] = reply.state
            if lateness := attempt.round - reply.round:
                self._lateness[site] = lateness
            yield site, _as_of_now(update, reply.sent, current, lateness)

    def end_round(self) -> dict[str, Any]:
        lateness = self._lateness
        self._arrived = {}
        self._lateness = {}
        return {"late": lateness} if lateness else {}

    def end_task(self) -> float | None:
        return self._simulated.stop() if self.roster.simulated else None

    def _admit(self, attempt: Attempt, reply: Reply, read: Reader) -> None:
        lateness = attempt.round - reply.round
        staleness = self.roster.federation.staleness
        if lateness > staleness:
            attempt.drop(reply.site, f"it is {lateness} rounds late, and federation.staleness is {staleness}")
            return
        try:
            self._arrived[reply.site] = reply, read(reply.payload)
        except MALFORMED as error:
            attempt.drop(reply.site, error.with_traceback(None))


class SimulatedOutbox:
    """A simulated site works at once, and its reply waits in the strategy's state until the clock reaches it."""

    def __init__(self, roster: Roster, state: Payload) -> None:
        self._sites = Punctual(roster)
        self._state = state

    @property
    def stored(self) -> dict[str, Any]:
        return self._state.values.setdefault(UNDER_WAY, {"clock": 0, "replies": {}})

    @property
    def busy(self) -> set[str]:
        return set(self.stored["replies"])

    def send(self, attempt: Attempt, requests: Requests) -> None:
        """Have the sites work, and store their replies with the times at which they arrive."""
        for site, number, sent, payload, state in self._sites.replies(attempt, requests):
            arrives = self.stored["clock"] + duration(attempt, site)
            entry = {"round": number, "arrives": arrives, "values": payload.values, "state": state}
            self.stored["replies"][site] = entry
            for way, bundles in (("sent", sent), ("reply", payload.bundles)):
                self._state.bundles |= {f"{UNDER_WAY}/{way}/{site}/{name}": each for name, each in bundles.items()}

    def wait(self, attempt: Attempt) -> list[Reply]:
        """Move the clock on to the next replies, and return them."""
        replies = self.stored["replies"]
        now = self.stored["clock"] = min(each["arrives"] for each in replies.values())
        return [self._arrive(site) for site in sorted(replies) if replies[site]["arrives"] == now]

    def stop(self) -> float:
        """Return the time on the clock, and start it afresh."""
        return self._state.values.pop(UNDER_WAY)["clock"]

    def _arrive(self, site: str) -> Reply:
        entry = self.stored["replies"].pop(site)
        sent = self._take(f"{UNDER_WAY}/sent/{site}/")
        payload = Payload(entry["values"], self._take(f"{UNDER_WAY}/reply/{site}/"))
        return Reply(site, entry["round"], sent, payload, entry["state"])

    def _take(self, prefix: str) -> dict[str, Bundle]:
        bundles = self._state.bundles
        return {name.removeprefix(prefix): bundles.pop(name) for name in list(bundles) if name.startswith(prefix)}


def _as_of_now(update: Update, sent: dict[str, Bundle], current: dict[str, Bundle], lateness: int) -> Update:
    """Return the update as if the site had started from this round's model."""

    def moved(part: str, trained: Tensors) -> Tensors:
        return rebased(trained, sent[part].tensors(), current[part].tensors(), discount(lateness))

    if not lateness:
        return update
    parts = {name: moved(name, part) if name == COMPANION else part for name, part in update.parts.items()}
    return replace(update, weights=moved(MODEL, update.weights), parts=parts)
