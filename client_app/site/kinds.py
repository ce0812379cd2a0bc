"""The three kinds of site, as a site sees itself: its settings, its folders and its images.

``strategies.federation.site_kinds`` has the server's view of them.
"""

from abc import ABC, abstractmethod
from pathlib import Path

from can_flower.config import BadSites, Settings
from can_flower.data.partition import site_folders
from can_flower.messages.envelope import Envelope
from can_flower.storage.instructions import INSTRUCTIONS, Instructions
from can_flower.storage.ledger import LEDGER, LedgerStore
from can_flower.training.compute import Compute
from client_app.guard.grouping import OwnGrouping
from client_app.guard.policy import Policy
from client_app.site import decoded
from client_app.site.images import DeployedImages, PartitionImages, SharedImages, SiteImages
from client_app.site.ledgers import Ledgers
from client_app.site.node import Node


class SiteKind(ABC):
    envelope: Envelope
    """The message's envelope, without what this kind of site does not take from a server."""
    settings: Settings
    """The run's settings, with the site's own in their place."""
    sites_per_machine: int
    home: Path
    """The folder of what the site stores for this run."""
    decoded: Path
    """The folder of its decoded images."""
    received: Path
    """The folder of the bundles that the server sends only once."""
    secrets: Path
    """The folder of its masking key."""
    account: Path
    """The folder of its privacy account."""
    ledgers: Ledgers
    instructions: Instructions

    @abstractmethod
    def images(self, compute: Compute) -> SiteImages: ...


def kind_of(node: Node, envelope: Envelope, policy: Policy | None = None) -> SiteKind:
    """Return the kind of site that this node is, or that the message has it play."""
    if node.name and node.state:
        return DeployedSite(node, node.name, node.state, envelope, policy)
    if envelope.settings.data.site_folders and envelope.site:
        return FolderSite(envelope.site, envelope)
    return PartitionSite(envelope.site or "", envelope)


class SimulatedSite(SiteKind):
    """A site whose files lie in the run directory."""

    def __init__(self, name: str, envelope: Envelope) -> None:
        run = Path(envelope.directory)
        self.envelope = envelope
        self.settings = envelope.settings
        self.sites_per_machine = envelope.settings.federation.sites
        self.home = run / "sites" / name
        self.decoded = run / "cache/train"
        self.received = run / "cache/sites" / name
        self.secrets = self.received
        self.account = self.home / "privacy"
        self.ledgers = Ledgers(LedgerStore(run / LEDGER), envelope, name, self.home, deployed=False)
        self.instructions = Instructions(run / INSTRUCTIONS)


class PartitionSite(SimulatedSite):
    """A simulated site with a part of one source. A node that plays no site yet sees the whole source."""

    def images(self, compute: Compute) -> SiteImages:
        kind = SharedImages if self.envelope.partition is None else PartitionImages
        return kind(self.settings, self.ledgers, self.instructions, self.decoded, compute)


class FolderSite(SimulatedSite):
    """A simulated site with a folder of its own under ``data.path``."""

    def __init__(self, name: str, envelope: Envelope) -> None:
        super().__init__(name, envelope)
        self.settings = self.settings.model_copy(update={"data": site_folders(self.settings.data)[name]})
        self.decoded /= name

    def images(self, compute: Compute) -> SiteImages:
        return SiteImages(self.settings, self.ledgers, self.instructions, self.decoded, compute)


class DeployedSite(SiteKind):
    """A site on its operator's machine. No message can choose its images, persons or device, or make it misbehave."""

    def __init__(self, node: Node, name: str, state: Path, envelope: Envelope, policy: Policy | None) -> None:
        honest = envelope.settings.model_copy(update={"bad_sites": BadSites()})
        self.envelope = envelope.model_copy(update={"partition": None, "settings": honest})
        self.settings = node.own_settings(honest, holdout=envelope.split.scoring)
        self.sites_per_machine = 1
        self.home = state / envelope.run
        self.decoded = self.home / decoded.IMAGES
        self.received = self.home / decoded.RECEIVED
        decoded.note_use(self.home)
        self.secrets = state
        self.account = state / "privacy"
        self.grouping = OwnGrouping(policy, state / "grouping.json")
        self.ledgers = Ledgers(LedgerStore(self.home / LEDGER), self.envelope, name, self.home, deployed=True)
        self.instructions = Instructions(state / INSTRUCTIONS)

    def images(self, compute: Compute) -> SiteImages:
        return DeployedImages(self.settings, self.ledgers, self.instructions, self.decoded, compute, self.grouping)
