"""A site's ledger: its one record of which pictures a run has learnt, under which labels, and what they add up to.

A revision is a file that never changes, named by its hash. The run's checkpoint names the one that counts, so a
kill on either side counts nothing twice, and ``undo`` goes back by naming the one before.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from can_flower.config import DataSettings
from can_flower.data.marks import MARK, NUMBER
from can_flower.errors import InputError
from can_flower.head.gaussian import MomentSums
from can_flower.messages import Bundle
from can_flower.messages.envelope import EMPTY_LEDGER
from can_flower.storage.files import BundleStore
from can_flower.storage.instructions import Instructions

LEDGER = "ledger"
"""The folder of the revisions: in a deployed site's state for the run, or in a simulated run's directory."""
UNKNOWN = -1
"""The label of a picture that an earlier release has learnt."""
ENTRY = np.dtype(
    [*MARK.descr, ("group", NUMBER), ("label", "<i4"), ("state", "u1"), ("since", "<i4"), ("batch", "<i4")]
)
"""A picture's mark, its group or 0, its label and ``State``, the task that first had it, and its last ``Batch``."""


class State(IntEnum):
    LEARNT = 0
    HELD_OUT = 1
    """It scores or calibrates the model, which never learns it."""
    TAKEN_OUT = 2
    """It has left the model to hide an erased picture, and comes back with new pictures of its class."""


class Batch(BaseModel):
    """Pictures that were learnt together, with what it takes to compute their features once more."""

    task: int
    network: str = ""
    """The hash of the feature extractor, if they were summed without noise."""
    bfloat16: bool = False
    zeroed: str = ""
    """The features that were left out of the sum, as bits in hexadecimal."""
    mixed: list[int] = []
    """The labels of which another site had the minimum count in the same masked sum."""

    def kept_features(self, width: int) -> Tensor:
        """Return whether each feature entered the sum."""
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(self.zeroed), np.uint8))
        return torch.from_numpy(np.pad(bits, (0, width))[:width] == 0)

    @staticmethod
    def zeroed_of(kept: Tensor | None) -> str:
        return "" if kept is None or kept.all() else np.packbits(~kept.numpy()).tobytes().hex()


class Header(BaseModel):
    site: str = ""
    salt: str = ""
    """Random at a deployed site, so that a revision's hash tells the server nothing of the pictures."""
    reading: DataSettings | None = None
    """How the site last read its pictures."""
    batches: list[Batch] = []
    total: str | None = None
    """The hash of the site's own ``MomentSums``, with a row for each label, if the backbone never changes."""


@dataclass(frozen=True)
class Ledger:
    """One revision. It has an entry for each time that a picture was learnt, and no single picture's features."""

    header: Header = field(default_factory=Header)
    entries: np.ndarray = field(default_factory=lambda: np.empty(0, ENTRY))
    revision: str = field(default="", compare=False)
    """Its hash, if it is just as it was read."""

    @property
    def learnt(self) -> np.ndarray:
        """The hashes of the pictures that are in the model."""
        return self.entries["picture"][self.entries["state"] == State.LEARNT]

    @property
    def erasable(self) -> np.ndarray:
        """The hashes of those of them that can be subtracted: the ones that the last network has summed."""
        networks = [batch.network for batch in self.header.batches]
        last = next(filter(None, reversed(networks)), None)
        is_summed = np.array([each == last for each in networks], dtype=bool)[self.entries["batch"]]
        return self.entries["picture"][(self.entries["state"] == State.LEARNT) & is_summed]

    def with_batch(self, batch: Batch, entries: np.ndarray) -> "Ledger":
        """Return the ledger with these entries as a new batch."""
        entries = entries.copy()
        entries["batch"] = len(self.header.batches)
        header = self.header.model_copy(update={"batches": [*self.header.batches, batch]})
        return Ledger(header, np.concatenate([self.entries, entries]))

    def without(self, removed: np.ndarray) -> "Ledger":
        """Return the ledger without the marked entries."""
        return Ledger(self.header, self.entries[~removed])


class LedgerStore:
    """A folder of revisions, and of the totals that they name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.revisions = BundleStore(folder / "revisions")
        self.totals = BundleStore(folder / "totals")

    def get(self, revision: str) -> Ledger | None:
        """Return a revision, or ``None`` if it is lost."""
        if revision == EMPTY_LEDGER:
            return Ledger()
        if not (bundle := self.revisions.get(revision)):
            return None
        parts = {name: each.numpy().tobytes() for name, each in bundle.tensors().items()}
        ledger = Ledger(Header.model_validate_json(parts["header"]), np.frombuffer(parts["entries"], ENTRY), revision)
        return ledger if not ledger.header.total or self.totals.path(ledger.header.total).exists() else None

    def put(self, ledger: Ledger) -> str:
        """Store a revision, and return its hash."""
        parts = {"header": ledger.header.model_dump_json().encode(), "entries": ledger.entries.tobytes()}
        return self.revisions.put(Bundle.of({name: _as_tensor(data) for name, data in parts.items()}))

    def all(self) -> list[Ledger]:
        """Return every revision that is here."""
        return list(filter(None, (self.get(path.stem) for path in sorted(self.revisions.directory.glob("[!.]*")))))

    def total_of(self, ledger: Ledger) -> MomentSums | None:
        if not ledger.header.total:
            return None
        if not (bundle := self.totals.get(ledger.header.total)):
            raise InputError(f"{self.totals.path(ledger.header.total)} is damaged. Restore it from a backup.")
        return {name: each for name, each in bundle.tensors().items() if name != "site"}

    def put_total(self, total: MomentSums, site: str) -> str | None:
        """Store a site's total, unless it is of no image. Its name keeps two sites from writing one file at once."""
        return (
            self.totals.put(Bundle.of(total | {"site": _as_tensor(site.encode())})) if total["counts"].any() else None
        )

    def keep_only(self, revisions: Collection[str]) -> None:
        """Delete every other revision, and the totals that only those name."""
        self.revisions.keep_only(revisions)
        self.totals.keep_only([ledger.header.total for ledger in self.all()])
        for folder in (self.revisions.directory, self.totals.directory, self.folder):
            with suppress(OSError):
                folder.rmdir()


def settle(instructions: Instructions, run: str, ledgers: Collection[Ledger]) -> int:
    """Delete the instructions that these ledgers show a run to have followed. Return how many pictures it erased."""
    learnt = {picture for ledger in ledgers for picture in ledger.erasable.tolist()} if instructions.copies(run) else ()
    return instructions.settle(run, learnt, has_total=any(ledger.header.total for ledger in ledgers))


def entries_of(ledgers: Iterable[Ledger]) -> np.ndarray:
    """Return the entries of several ledgers together."""
    return np.concatenate([np.empty(0, ENTRY), *(ledger.entries for ledger in ledgers)])


def _as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())
