"""Which sites there are, and on which Flower node each can be reached just now."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from flwr.app import Message
from pydantic import BaseModel, PositiveInt

from can_flower.config import Settings
from can_flower.console import say, warn
from can_flower.data.tasks import Cell
from can_flower.errors import FederationError, InputError
from can_flower.messages import BAD_INPUT, PROTOCOL, Payload, decode
from strategies.post import Post
from strategies.replies import MALFORMED, quorum_size

FIRST_RETRY_SECONDS = 20


class Description(BaseModel):
    name: str | None
    """``None`` from a simulated node, which can play any site."""
    device: str
    gpu: bool
    counts: dict[str, PositiveInt]
    notes: list[str]
    fingerprints: dict[str, int] = {}
    domains: dict[str, dict[str, PositiveInt]] = {}
    """The counts by domain, if its images are sorted by domain."""

    @cached_property
    def cells(self) -> set[Cell]:
        return {(domain, name) for domain, counts in (self.domains or {"": self.counts}).items() for name in counts}


@dataclass
class Stranger:
    """An online node that is not, or is no longer, known to be a working site."""

    next_probe: float = 0
    patience: float = FIRST_RETRY_SECONDS
    complaint: str = ""


class Roster:
    """Sites go by name. One that fails is absent until its node describes itself again.

    Nobody waits for that description unless the quorum needs it, so a site that hangs
    costs one deadline, and not one in every round.
    """

    def __init__(self, post: Post, settings: Settings) -> None:
        self.post, self.federation = post, settings.federation
        self.nodes: dict[str, int] = {}
        self.descriptions: dict[str, Description] = {}
        self.shares: dict[str, int] = {}
        self._strangers: dict[int, Stranger] = {}
        self._probes: dict[str, int] = {}
        self._source: Description | None = None
        self._connected = False

    @property
    def simulated(self) -> bool:
        return self._source is not None

    def connect(self) -> None:
        """Wait for the sites. While it starts, a run stops for a fault that it would later only warn of."""
        federation, started = self.federation, time.monotonic()
        while True:
            self.refresh()
            waited, answered = time.monotonic() - started, not self._probes
            complete = self.simulated or len(self.nodes) >= federation.sites
            if complete and (answered or waited > federation.wait):
                break
            if waited > federation.wait and (answered or waited > federation.deadline):
                break
            self.post.pause()
        self._connected = True
        if self._source:
            nodes = sorted(self.post.grid.get_node_ids())
            for share in range(federation.sites):
                name = f"site-{share + 1}"
                self.nodes[name], self.shares[name] = nodes[share % len(nodes)], share
                self.descriptions[name] = self._source
            for note in self._source.notes:
                warn(note)
        elif len(self.nodes) < federation.sites:
            came = f"{len(self.nodes)} of {federation.sites} sites (federation.sites) came: {sorted(self.nodes)}."
            if len(self.nodes) < quorum_size(federation.quorum, federation.sites):
                raise FederationError(f"Only {came}")
            warn(f"Starting although only {came}")

    def refresh(self) -> None:
        """Note who has left, ask strangers who they are, and admit those who have answered."""
        if not self.simulated:
            self._probe(set(self.post.grid.get_node_ids()))
        for identifier, reply in self.post.pull(self._probes).items():
            node = self._probes.pop(identifier)
            if node in self._strangers:
                self._hear(node, reply)

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Give absent sites up to ``federation.wait`` seconds to make ``ready`` true."""
        end = time.monotonic() + self.federation.wait
        self.refresh()
        while not (ready() or self.simulated) and time.monotonic() < end:
            self.post.pause()
            self.refresh()

    def lose(self, name: str) -> None:
        if not self.simulated:
            self.nodes.pop(name, None)

    def _probe(self, online: set[int]) -> None:
        for name in [name for name, node in self.nodes.items() if node not in online]:
            warn(f"{name} has gone offline.")
            self.lose(name)
        unknown = sorted(online - set(self.nodes.values()))
        self._strangers = {node: self._strangers.get(node, Stranger()) for node in unknown}
        self._probes = {identifier: node for identifier, node in self._probes.items() if node in unknown}
        due = [node for node, stranger in self._strangers.items() if stranger.next_probe <= time.monotonic()]
        for stranger in (self._strangers[node] for node in due):
            stranger.next_probe = time.monotonic() + stranger.patience
            stranger.patience = min(2 * stranger.patience, max(self.federation.deadline, FIRST_RETRY_SECONDS))
        probes = self.post.push([self.post.message(node, "query.describe", Payload()) for node in due])
        self._probes |= {identifier: node for identifier, node in zip(probes, due, strict=True) if identifier}

    def _hear(self, node: int, reply: Message) -> None:
        try:
            self._admit(node, self._read(node, reply))
        except (InputError, FederationError) as error:
            ours = not reply.has_error() or reply.error.code >= BAD_INPUT or "ActorDied" in str(error)
            if ours and not self._connected:
                raise
            if self._strangers[node].complaint != str(error):
                self._strangers[node].complaint = str(error)
                warn(f"Refused node {node}: {error}" if ours else f"Node {node} does not answer: {error}")

    def _read(self, node: int, reply: Message) -> Description:
        if reply.has_error():
            raise (InputError if reply.error.code == BAD_INPUT else FederationError)(reply.error.reason)
        try:
            payload, receipt = decode(reply.content)
            if receipt["protocol"] != PROTOCOL:
                raise InputError(f"{receipt['site']} speaks protocol {receipt['protocol']}, and the server {PROTOCOL}.")
            return Description.model_validate(payload.values)
        except MALFORMED:
            raise InputError(f"Node {node} does not answer in protocol {PROTOCOL} of can-flower.") from None

    def _admit(self, node: int, description: Description) -> None:
        name = description.name
        if name is None:
            if self.descriptions:
                raise InputError(f"Node {node} needs name, data and state in its --node-config.")
            self._source = description
            return
        if name in self.nodes:
            raise InputError(f"Two sites are named {name!r}: the nodes {self.nodes[name]} and {node}.")
        self.post.interval = 0.2
        images, classes = sum(description.counts.values()), len(description.counts)
        news = "is back" if name in self.descriptions else "joined"
        say(f"{name} {news} with {images:,} images of {classes} classes, on {description.device}.")
        for note in description.notes:
            warn(f"{name} {note}")
        self.nodes[name], self.descriptions[name] = node, description
        del self._strangers[node]
