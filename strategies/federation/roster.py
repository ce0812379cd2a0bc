"""Which sites there are, and on which Flower node each can be reached just now."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from flwr.app import Message

from can_flower.console import say, warn
from can_flower.data.tasks import Cell, Task
from can_flower.errors import FederationError, InputError, NotFiniteError
from can_flower.messages import BAD_INPUT, Payload
from can_flower.messages.envelope import PROTOCOL, SiteInfo
from can_flower.messages.reports import Close, Describe
from strategies.federation.delivery import MALFORMED, Delivery, WorkerDiedError, open_reply, was_lost
from strategies.federation.site_kinds import Deployed, SiteKind, simulated_sites

FIRST_RETRY_SECONDS = 20
SECONDS_AFTER_A_LOST_PROBE = 2
SECONDS_TO_ABANDON = 10


def quorum_size(fraction: float, sites: int) -> int:
    """Return how many of so many sites make up this fraction, rounded up and at least one."""
    return max(1, math.ceil(round(fraction * sites, 9)))


@dataclass
class UnknownNode:
    """An online node that is not, or is no longer, known to be a working site."""

    next_probe: float = 0
    patience: float = FIRST_RETRY_SECONDS
    complaint: str = ""


class Roster:
    """Keeps track of the sites, by name. One that fails is absent until its node describes itself again.

    Nobody waits for that description unless the quorum needs it, so a site that hangs
    costs one deadline, and not one in every round. ``remembered`` has each task's holders before a resume.
    """

    def __init__(self, delivery: Delivery, remembered: Mapping[int, Sequence[str]]) -> None:
        self.delivery, self.federation = delivery, delivery.envelope.settings.federation
        self.task, self._remembered = Task([]), remembered
        self.nodes: dict[str, int] = {}
        self.descriptions: dict[str, SiteInfo] = {}
        self.kind: SiteKind = Deployed()
        """It stays so unless the first node to answer is a simulated one."""
        self._unknown: dict[int, UnknownNode] = {}
        self._probes: dict[str, int] = {}
        self._left: dict[str, float] = {}
        """When each site that is offline was found to be so."""
        self._simulated_node: SiteInfo | None = None
        """What a simulated node says before it plays any site."""
        self._connected = False

    @property
    def simulated(self) -> bool:
        return self.kind.simulated

    @property
    def grouped(self) -> bool:
        """Whether any site counts persons for the minimum count, and not images."""
        return any(each.grouped for each in self.descriptions.values())

    def too_few(self, minimum_count: int, what: str, outcome: str = "") -> str:
        """Say that no sum has the minimum count of something, and how to do without it."""
        cause = f"The sites have too few {'persons' if self.grouped else 'images'} of {what}"
        allowed = "" if self.simulated else " Each site's policy must allow it, by `minimum_count: 1`."
        remedy = "start again with method.minimum_count=1, which reveals more of each image"
        return f"{cause} for method.minimum_count={minimum_count}{outcome}. To learn from so few, {remedy}.{allowed}"

    def holders_of(self, task: int, cells: list[Cell]) -> list[str]:
        """Return the sites known to have images of a task, whether or not they are present."""
        described = {name for name, each in self.descriptions.items() if not each.cells.isdisjoint(cells)}
        return sorted(described | (set(self._remembered.get(task, ())) - self.descriptions.keys()))

    @property
    def holders(self) -> list[str]:
        """The sites that have images of the current task."""
        return self.holders_of(self.task.index, self.task.cells[-1])

    @property
    def present(self) -> list[str]:
        """The holders that can be reached just now."""
        return [name for name in self.holders if name in self.nodes]

    @property
    def quorum(self) -> int:
        return quorum_size(self.federation.quorum, len(self.holders))

    @property
    def round_size(self) -> int:
        """How many sites a round invites."""
        return max(1, math.floor(round(self.federation.participation * len(self.holders), 9) + 0.5))

    def noise_in(self, group: Collection[str]) -> float:
        """Return the variance of the noise in these sites' sum, as a multiple of what the privacy budget needs.

        A site that knows its peers adds its share, and any other site the whole.
        """
        return sum(1 / len(group) if self.descriptions[site].knows_peers else 1 for site in group)

    def connect(self) -> None:
        """Wait for the sites. Meanwhile a run stops for a fault that it would later only warn of."""
        federation, started = self.federation, time.monotonic()
        self.refresh()
        while not self._has_waited_enough(time.monotonic() - started):
            self.delivery.pause()
            self.refresh()
        self._connected = True
        if self._simulated_node:
            nodes = sorted(self.delivery.grid.get_node_ids())
            for place, name in enumerate(self.kind.names):
                self.nodes[name], self.descriptions[name] = nodes[place % len(nodes)], self._simulated_node
            for line in self._simulated_node.understood:
                say(line)
            for note in self._simulated_node.notes:
                warn(note)
        elif len(self.nodes) < federation.sites:
            came = f"{len(self.nodes)} of {federation.sites} sites (federation.sites) came: {sorted(self.nodes)}."
            if len(self.nodes) < quorum_size(federation.quorum, federation.sites):
                raise FederationError(f"Only {came}")
            warn(f"Starting although only {came}")

    def abandon(self) -> None:
        """Tell every node, admitted or not, that the run has failed, so that it deletes its decoded images."""
        request, nodes = Close(finished=False).request(), sorted(self.delivery.grid.get_node_ids())
        awaited = set(self.delivery.push([self.delivery.message(node, Close.kind, request) for node in nodes])) - {""}
        end = time.monotonic() + min(SECONDS_TO_ABANDON, self.federation.wait)
        while (awaited := awaited - self.delivery.pull(awaited).keys()) and time.monotonic() < end:
            self.delivery.pause()

    def refresh(self) -> None:
        """Note who has left, ask unknown nodes who they are, and admit those who have answered."""
        if not self.simulated:
            self._probe(set(self.delivery.grid.get_node_ids()))
        for identifier, reply in self.delivery.pull(self._probes).items():
            node = self._probes.pop(identifier)
            if node in self._unknown:
                self._read_description(node, reply)

    def wait_for_quorum(self) -> None:
        """Give absent sites up to ``federation.wait`` seconds."""
        end = time.monotonic() + self.federation.wait
        self.refresh()
        while len(self.present) < self.quorum and not self.simulated and time.monotonic() < end:
            self.delivery.pause()
            self.refresh()

    def require_quorum(self) -> None:
        self.wait_for_quorum()
        if len(self.present) < self.quorum:
            absent = ", ".join(name for name in self.holders if name not in self.nodes)
            raise FederationError(f"The quorum is {self.quorum} sites, and these did not come back: {absent}.")

    def may_be_restarting(self, name: str) -> bool:
        """Return whether a site went offline so lately that a message for it should wait."""
        patience = min(self.federation.wait, self.federation.deadline)
        return name in self._left and time.monotonic() - self._left[name] < patience

    def lose(self, name: str) -> None:
        """Count a deployed site as absent, and wait for it no longer. A simulated site cannot go away."""
        self._left.pop(name, None)
        if not self.simulated:
            self.nodes.pop(name, None)

    def refuse(self, name: str) -> None:
        """Leave a site out of this stage, and do not ask its node again."""
        node = self.nodes.pop(name)
        del self.descriptions[name]
        if not self.simulated:
            self._unknown[node] = UnknownNode(next_probe=math.inf)

    def keep_only(self, name: str) -> None:
        """Leave out every other simulated site, and forget what this one has said of itself."""
        self.nodes = {name: self.nodes[name]} if name in self.nodes else {}
        self.descriptions = {}

    def announce(self, name: str, description: SiteInfo, news: str) -> None:
        """Tell the user the news of a site, what it holds, and its warnings."""
        images, classes = sum(description.counts.values()), len(description.counts)
        counted = Describe.needed_by(self.delivery.envelope.settings)
        holding = f" with {images:,} images of {classes} classes" if counted else ""
        say(f"{name} {news}{holding}, on {description.device}.")
        for line in description.understood if self.simulated else ():
            say(f"  {line}")
        for note in description.notes:
            warn(f"{name} {note}")

    def _has_waited_enough(self, seconds: float) -> bool:
        """Return whether a run may start. A node that is still describing itself gets more time."""
        all_answered = not self._probes
        if self.simulated or len(self.nodes) >= self.federation.sites:
            return all_answered or seconds > self.federation.wait
        return seconds > self.federation.wait and (all_answered or seconds > self.federation.deadline)

    def _probe(self, online: set[int]) -> None:
        """Lose the sites that are offline, and ask each unknown node, ever less often, to describe itself."""
        for name in [name for name, node in self.nodes.items() if node not in online]:
            warn(f"{name} has gone offline.")
            self.lose(name)
            self._left[name] = time.monotonic()
        unknown = sorted(online - set(self.nodes.values()))
        self._unknown = {node: self._unknown.get(node, UnknownNode()) for node in unknown}
        self._probes = {identifier: node for identifier, node in self._probes.items() if node in unknown}
        due = [node for node, each in self._unknown.items() if each.next_probe <= time.monotonic()]
        for each in (self._unknown[node] for node in due):
            each.next_probe = time.monotonic() + each.patience
            each.patience = min(2 * each.patience, max(self.federation.deadline, FIRST_RETRY_SECONDS))
        probes = self.delivery.push([self.delivery.message(node, Describe.kind, Payload()) for node in due])
        self._probes |= {identifier: node for identifier, node in zip(probes, due, strict=True) if identifier}

    def _read_description(self, node: int, reply: Message) -> None:
        if was_lost(reply):
            unknown = self._unknown[node]
            unknown.next_probe = min(unknown.next_probe, time.monotonic() + SECONDS_AFTER_A_LOST_PROBE)
        try:
            self._admit(node, open_reply(reply)[0])
        except (InputError, FederationError, NotFiniteError) as error:
            ours = not reply.has_error() or reply.error.code >= BAD_INPUT or isinstance(error, WorkerDiedError)
            if ours and not self._connected:
                raise
            if self._unknown[node].complaint != str(error):
                self._unknown[node].complaint = str(error)
                warn(f"Refused node {node}: {error}" if ours else f"Node {node} does not answer: {error}")

    def _admit(self, node: int, answer: Payload) -> None:
        try:
            description = SiteInfo.model_validate(answer.values)
        except MALFORMED:
            raise InputError(f"Node {node} does not answer in protocol {PROTOCOL} of can-flower.") from None
        if (name := description.name) is None:
            if self.descriptions:
                raise InputError(f"Node {node} needs name, data and state in its --node-config.")
            self._simulated_node = description
            self.kind = simulated_sites(self.delivery.envelope.settings)
            return
        if name in self.nodes:
            raise InputError(f"Two sites are named {name!r}: the nodes {self.nodes[name]} and {node}.")
        if description.lost and self._connected:
            raise InputError(f"The ledger of {name} is lost, so its images would count twice.")
        self.delivery.interval = 0.05
        self.announce(name, description, "is back" if name in self.descriptions else "joined")
        self.nodes[name], self.descriptions[name] = node, description
        self._left.pop(name, None)
        del self._unknown[node]
