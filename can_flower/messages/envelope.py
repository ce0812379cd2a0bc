"""What every message and reply says besides its payload, and what a site says of itself."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, model_validator

from can_flower.config import MAXIMUM_CLASSES, Settings
from can_flower.data.split import DataSplit
from can_flower.data.tasks import Cell, Task, path_of
from can_flower.messages import MOST_IMAGES

PROTOCOL = 7
EMPTY_LEDGER = "0" * 64
"""The revision of a site that has been withdrawn."""
MOST_CELLS = 2**21
"""The most pairs of a domain and a class that a message's tasks may have together."""

Item = TypeVar("Item")


def distinct(items: list[Item]) -> list[Item]:
    """Return the items, or raise ``ValueError`` if two are the same."""
    if len(set(items)) < len(items):
        raise ValueError("it names one thing twice")
    return items


Names = Annotated[list[str], Field(max_length=MAXIMUM_CLASSES), AfterValidator(distinct)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
StageName = Annotated[str, Field(pattern="^[0-9a-f]{0,32}$")]
KeyText = Annotated[str, Field(max_length=300)]
ImageCount = Annotated[int, Field(gt=0, le=MOST_IMAGES)]
Label = Annotated[int, Field(ge=0, lt=MAXIMUM_CLASSES)]
Correction = tuple[Label, str]
"""The label under which some pictures were learnt, and the class that they have now."""


class KeyProof(BaseModel):
    """Shows that a masking key is a peer's. ``can_flower.hosting.peers`` makes and checks it."""

    site_key: KeyText
    """The public half of the key in the site's kit."""
    admission: KeyText
    """The federation's signature on the site's name and that key, if its kit has one."""
    signature: KeyText
    """That key's signature on the site's name and its masking key."""


class Masks(BaseModel):
    """The terms of one attempt at a secure sum."""

    attempt: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    keys: dict[str, Digest]
    """The public key of each site in the sum."""
    proofs: dict[str, KeyProof] = {}
    """Of those that have one."""


class Envelope(BaseModel):
    """From the server. The fields down to ``split`` are the same in all of its messages."""

    protocol: int = PROTOCOL
    settings: Settings
    run: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    session: str = ""
    declarations: str = ""
    """The digest of the method's exchanges, as the server has them."""
    directory: str = ""
    stage: StageName = ""
    earlier_stages: Annotated[list[StageName], AfterValidator(distinct)] = []
    uncounted: dict[str, list[tuple[StageName, int]]] = {}
    """For each site, the tasks that its sums never reached, in those stages that an earlier release has recorded."""
    first_task: NonNegativeInt = 0
    """How many tasks came before this stage. Their images are not learnt again."""
    merged: list[tuple[Label, Label]] = []
    """Each label that was merged, with the label that has its images now."""
    on_tests: bool = False
    """Whether a site that has test images scores those, in place of held-out ones."""
    classes: list[str] = []
    """The run's classes as far as they are planned. A site gives its own labels these spellings."""
    aliases: dict[str, str] = {}
    """Each name that a class once had, and its name now."""
    split: DataSplit = DataSplit()
    site: str | None = None
    partition: NonNegativeInt | None = None
    """The number of a simulated site's part of the source."""
    history: list[Names] = []
    domains: list[Names] = []
    round: NonNegativeInt = 0
    exchange: str = ""
    repeat: NonNegativeInt | None = None
    """Numbers the repeats of an exchange within a task, so that each has its own randomness."""
    digests: dict[str, Digest] = {}
    """The request's bundles that a site keeps. Those that it has already are left out of the message."""
    state: Digest | None = None
    checkpointed_state: Digest | None = None
    ledgers: dict[str, Digest] = {}
    """The revision of each site's ledger that counts. In the first stage a site is told only its own."""
    kept_ledgers: list[Digest] = []
    """Other revisions that a deployed site must keep, for ``resume`` and ``undo``."""
    masks: Masks | None = None

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.domains and len(self.domains) != len(self.history):
            raise ValueError("history and domains have different numbers of tasks")
        most_domains = max([1, *map(len, self.domains)])
        if most_domains * sum(map(len, self.history)) > MOST_CELLS:
            raise ValueError(f"its tasks have over {MOST_CELLS:,} pairs of a domain and a class")
        if self.stage in self.earlier_stages:
            raise ValueError("its stage is among the earlier ones")
        return self


class MissingError(Exception):
    """A site needs ``"model"``, or ``"bundles"`` that it was sent before. The server then asks again, with them."""


class Receipt(BaseModel):
    """From a site."""

    protocol: int = PROTOCOL
    site: str
    state: Digest | None = None
    """What its next message starts from, if this reply counts."""
    ledger: Digest | None = None
    """The new revision of its ledger, if this reply has made one."""
    missing: Literal["bundles", "model"] | None = None
    note: str = ""


class SiteInfo(BaseModel):
    name: str | None
    """``None`` from a simulated node, which can play any site."""
    device: str
    gpu: bool
    counts: dict[str, ImageCount]
    notes: list[str]
    understood: list[str] = []
    """How a simulated site has read its images. A deployed site says that only to its operator."""
    fingerprints: dict[str, int] = {}
    domains: dict[str, dict[str, ImageCount]] = {}
    """The counts by domain, if its images are sorted by domain."""
    grouped: bool = False
    """Whether its images have groups, so that the minimum count is of persons. A private site does not say."""
    persons: dict[str, int] = {}
    """In a whole simulated source with groups, the number of persons in each class."""
    classes: list[str] = []
    """In a whole simulated source, all its classes in order. ``counts`` has only the images that are left to learn."""
    corrections: list[Correction] = []
    lost: list[str] = []
    """The sites whose ledgers it needs and lacks: itself, or in a whole simulated source any."""
    declared: bool = False
    """Whether its operator has declared pictures as learnt, from which its ledger can be rebuilt."""
    leaving: bool = False
    former_name: str | None = None
    """The name under which the run knows its ledger, if that is another."""
    public_key: Annotated[str, Field(pattern="^([0-9a-f]{64})?$")] = ""
    """For secure sums."""
    proof: KeyProof | None = None
    knows_peers: bool = False
    """Whether it can check its peers' keys. Only then does it share the noise of a masked sum with them."""

    def images_of(self, task: Task) -> list[int]:
        """Of each of the task's classes."""
        domains = [self.domains.get(domain, {}) for domain in task.domains] or [self.counts]
        return [sum(counts.get(name, 0) for counts in domains) for name in task.history[-1]]

    def renamed(self, names: Mapping[str, str]) -> "SiteInfo":
        """Return the description with each of its classes under the name that ``names`` gives it."""

        def summed(numbers: Mapping[str, int], keys: Mapping[str, str]) -> dict[str, int]:
            sums = Counter[str]()
            for key, number in numbers.items():
                sums[keys.get(key, key)] += number
            return dict(sums)

        paths = {path_of((domain, name)): path_of((domain, names.get(name, name))) for domain, name in self.cells}
        changed: dict[str, Any] = {
            "counts": summed(self.counts, names),
            "classes": list(dict.fromkeys(names.get(name, name) for name in self.classes)),
            "corrections": [(former, names.get(name, name)) for former, name in self.corrections],
            "persons": summed(self.persons, names),
            "domains": {domain: summed(counts, names) for domain, counts in self.domains.items()},
            "fingerprints": summed(self.fingerprints, paths),
        }
        return SiteInfo.model_construct(**dict(self) | changed)

    @cached_property
    def cells(self) -> set[Cell]:
        return {(domain, name) for domain, counts in (self.domains or {"": self.counts}).items() for name in counts}
