"""Rounds that go on once they have their quorum, and in which late replies count (FedBuff, Nguyen et al., 2022)."""

from collections.abc import Callable
from dataclasses import replace

from can_flower.console import warn
from can_flower.messages import COMPANION, MODEL, Bundle, Payload, Tensors
from strategies.defence.sizes import is_statistic
from strategies.federation.arrivals import DeployedArrivals, Reply, SimulatedArrivals
from strategies.federation.delivery import MALFORMED
from strategies.federation.roster import quorum_size
from strategies.federation.round import ATTEMPTS, QuorumError, cause_of
from strategies.federation.sites import Requests, Sites
from strategies.federation.totals import Update


def discount(lateness: int) -> float:
    """s(τ) = 1 / √(1 + τ), as in FedBuff."""
    return (1 + lateness) ** -0.5


def rebased(trained: Tensors, sent: Tensors, current: Tensors, share: float) -> Tensors:
    """The current weights, moved by a share of the site's change.

    BatchNorm's statistics move towards the site's own instead, since a change could take a variance below zero.
    """
    moved = {}
    for name, tensor in trained.items():
        start = current[name] if is_statistic(name) else sent[name]
        step = share * (tensor.double() - start.double())
        moved[name] = (current[name] + (step if tensor.is_floating_point() else step.round())).to(tensor.dtype)
    return moved


class LateRounds:
    """A site that is still at work is not invited. A task's last round waits for all, so no reply crosses a task."""

    def __init__(self, sites: Sites, state: Payload) -> None:
        self.sites, self.roster, self.staleness = sites, sites.roster, sites.settings.federation.staleness
        self.arrivals = SimulatedArrivals(sites, state) if self.roster.simulated else DeployedArrivals(sites)
        self.lateness: dict[str, int] = {}
        """Of the late replies that the last round counted."""

    def run(
        self, number: int, last: bool, invite: Callable[[], Requests], read: Callable[[Payload], Update]
    ) -> dict[str, Update]:
        """The round's updates in order of site name, each as if it had started from this round's model."""
        counted: dict[str, tuple[Reply, Update]] = {}
        arrivals, faults = self.arrivals, self.arrivals.faults
        for _ in range(ATTEMPTS):
            self.roster.require_quorum()
            needed, requests = quorum_size(self.roster.federation.quorum, self.roster.round_size), invite()
            arrivals.invite(
                number, {site: requests[site] for site in sorted(requests.keys() - arrivals.busy - counted.keys())}
            )
            while arrivals.busy and (last or len(counted) < needed):
                for reply in arrivals.wait():
                    if update := self._read(reply, number, read):
                        counted[reply.site] = reply, update
            if len(counted) >= needed:
                break
        else:
            lines = [f"{len(counted)} sites gave a usable reply, and the quorum is {needed}.", *sorted(faults)]
            raise QuorumError("\n  ".join(lines))
        while faults:
            warn(f"Dropped the reply of {faults.pop(0)}")
        self.roster.delivery.accept({site: reply.state for site, (reply, _) in counted.items()})
        self.lateness = {
            site: number - reply.round for site, (reply, _) in sorted(counted.items()) if reply.round < number
        }
        current = next(iter(requests.values())).bundles
        return {site: _as_of_now(*counted[site], current, self.lateness.get(site, 0)) for site in sorted(counted)}

    def _read(self, reply: Reply, number: int, read: Callable[[Payload], Update]) -> Update | None:
        try:
            if (lateness := number - reply.round) > self.staleness:
                raise ValueError(f"it is {lateness} rounds late, and federation.staleness is {self.staleness}")
            return read(reply.payload)
        except MALFORMED as error:
            self.arrivals.faults.append(f"{reply.site}: {cause_of(error)}")
            return None


def _as_of_now(reply: Reply, update: Update, current: dict[str, Bundle], lateness: int) -> Update:
    def moved(part: str, trained: Tensors) -> Tensors:
        return rebased(trained, reply.sent[part].tensors(), current[part].tensors(), discount(lateness))

    if not lateness:
        return update
    parts = {name: moved(name, part) if name == COMPANION else part for name, part in update.parts.items()}
    return replace(update, weights=moved(MODEL, update.weights), parts=parts)
