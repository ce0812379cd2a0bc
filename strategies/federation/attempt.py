"""One attempt at an exchange: its messages, the answers that were usable, and what went wrong with the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from flwr.app import Message
from pydantic import ValidationError

from can_flower.console import warn
from can_flower.data.tasks import Task
from can_flower.errors import FederationError, NotFiniteError
from can_flower.messages import Payload
from can_flower.messages.envelope import Masks
from can_flower.messages.exchange import Exchange
from strategies.federation.roster import Roster

Requests = Mapping[str, Payload]


class DeadEndError(FederationError):
    """A failure that a resumed run would meet again."""


class QuorumError(FederationError):
    """Too few sites gave a usable reply."""


class DivergedError(QuorumError):
    """Too few sites gave a usable reply, and some sent numbers that are not finite."""


@dataclass
class Attempt:
    roster: Roster
    exchange: Exchange
    task: Task
    required: bool
    global_model: Callable[[], Payload]
    """For a site that turns out to need it."""
    round: int = 0
    repeat: int | None = None
    in_turn: bool = False
    """Whether a reply is fetched only once those before it are added, so that a sum holds one at a time."""
    invited: int = 0
    quorum: int = 0
    void: bool = field(default=False, init=False)
    """Whether a lost site has spoilt the others' answers, so that they must be asked again without it."""
    masks: dict[str, Masks] = field(default_factory=dict, init=False)
    states: dict[str, str | None] = field(default_factory=dict, init=False)
    """The sites whose answers were usable, each with the state that it goes on from if the attempt counts."""
    ledgers: dict[str, str] = field(default_factory=dict, init=False)
    """The revisions that the sites' replies have made."""
    faults: list[tuple[str, Exception | str]] = field(default_factory=list, init=False)

    def step(self, exchange: Exchange) -> "Attempt":
        """Return a step before or after this attempt's own exchange, among the same sites and under the same masks."""
        step = replace(self, exchange=exchange, in_turn=False)
        step.masks, step.faults = self.masks, self.faults
        return step

    def message(self, site: str, request: Payload) -> Message:
        """Return the message that carries a request to a site."""
        fields: dict[str, Any] = {
            "partition": self.roster.kind.partitions.get(site),
            "history": self.task.history,
            "domains": self.task.domain_history,
            "round": self.round,
            "exchange": self.exchange.label(),
            "repeat": self.repeat,
            "masks": self.masks.get(site),
        }
        return self.roster.delivery.message(self.roster.nodes.get(site, 0), self.exchange.kind, request, site, **fields)

    def group_of(self, site: str) -> tuple[str, ...]:
        """Return the sites whose answers the server sees only together with this one's."""
        return tuple(self.masks[site].keys) if site in self.masks and self.exchange.combine else (site,)

    def drop(self, site: str, fault: Exception | str) -> None:
        """Note that a site's reply is of no use."""
        self.faults.append((site, fault))

    def lose(self, site: str, fault: Exception | str) -> None:
        """Note that a site has failed. It is absent until it describes itself again."""
        self.drop(site, fault)
        self.roster.lose(site)
        self.roster.delivery.held.pop(site, None)

    def require_quorum(self) -> None:
        """Raise ``QuorumError`` if too few answers were usable, and otherwise name those that were not."""
        if len(self.states) < self.quorum:
            raise self.shortfall(f"{len(self.states)} sites gave a usable reply, and the quorum is {self.quorum}.")
        for line in self._fault_lines():
            warn(f"Dropped the reply of {line}")

    def shortfall(self, cause: str) -> QuorumError:
        """Return the error for too few sites, with each site's fault."""
        diverged = any(isinstance(fault, NotFiniteError) for _, fault in self.faults)
        return (DivergedError if diverged else QuorumError)("\n  ".join([cause, *self._fault_lines()]))

    def _fault_lines(self) -> list[str]:
        return sorted(f"{site}: {_cause(fault).removeprefix(f'{site}: ')}" for site, fault in self.faults)


def _cause(fault: Exception | str) -> str:
    if isinstance(fault, ValidationError):
        first = fault.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return f"{fault} is missing" if isinstance(fault, KeyError) else str(fault)
