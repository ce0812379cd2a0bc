"""The ledgers that a message names, as a site finds them, and the new revisions of its own."""

import secrets
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from can_flower.data.marks import NUMBER
from can_flower.errors import RefusalError
from can_flower.messages.envelope import Envelope
from can_flower.storage.ledger import ENTRY, UNKNOWN, Batch, Ledger, LedgerStore, entries_of
from client_app.site import process_cache

LOST = "its ledger is lost, so its images would count twice."


@dataclass
class Ledgers:
    """A simulated site finds every site's ledger, so a picture that moves between their folders counts once."""

    store: LedgerStore
    envelope: Envelope
    site: str
    home: Path
    deployed: bool

    @cached_property
    def found(self) -> dict[str, Ledger]:
        """The revisions that the server names and that are here, by site."""
        named = self.envelope.ledgers.items()
        ledgers = {site: self._read(site, revision) for site, revision in named}
        return {site: ledger for site, ledger in ledgers.items() if ledger}

    @property
    def missing(self) -> list[str]:
        """The sites whose revisions are not here."""
        return sorted(self.envelope.ledgers.keys() - self.found.keys())

    @property
    def is_lost(self) -> bool:
        return self.site in self.missing

    @cached_property
    def own(self) -> Ledger:
        """The site's ledger. Until the server names one, that is what an earlier release has recorded."""
        if self.site in self.envelope.ledgers:
            return self.found.get(self.site, Ledger())
        return self._of_earlier_release(self.site, self.home)

    @cached_property
    def entries(self) -> np.ndarray:
        """The entries of all the ledgers that the site finds."""
        homes = [] if self.deployed else (Path(self.envelope.directory) / "sites").glob("*/")
        earlier = {home.name: self._of_earlier_release(home.name, home) for home in homes}
        return entries_of((earlier | self.found | {self.site: self.own}).values())

    def earlier(self) -> np.ndarray:
        """Return the entries of the pictures that the run had before this stage."""
        if not self.envelope.first_task:
            return np.empty(0, ENTRY)
        if self.is_lost:
            raise RefusalError(LOST)
        return self.entries[self.entries["since"] < self.envelope.first_task]

    def write(self, ledger: Ledger) -> str:
        """Store a revision of the site's own ledger, and return its hash. It counts only once the server names it."""
        own = {"site": self.site, "salt": secrets.token_hex(16) if self.deployed else ""}
        revision = self.store.put(Ledger(ledger.header.model_copy(update=own), ledger.entries))
        if self.deployed:
            self.prune(revision)
        return revision

    def prune(self, *new: str) -> None:
        """Delete the revisions that the server can no longer name."""
        self.store.keep_only({*new, *self.envelope.ledgers.values(), *self.envelope.kept_ledgers})

    def _read(self, site: str, revision: str) -> Ledger | None:
        key = (self.envelope.session, revision)
        return process_cache.keep(("ledger", self.store.folder, site), key, partial(self.store.get, revision))

    def _of_earlier_release(self, site: str, home: Path) -> Ledger:
        """Read a site's files ``learnt/STAGE-TASK``, which have only hashes. Lost answers do not count."""
        envelope, ledger = self.envelope, Ledger()
        uncounted = envelope.uncounted.get(site, ())
        for path in sorted((home / "learnt").glob("[!.]*-*")):
            stage, _, number = path.name.partition("-")
            task = int(number) - 1
            is_over = stage in envelope.earlier_stages or (stage == envelope.stage and task + 1 < len(envelope.history))
            if is_over and (stage, task) not in uncounted:
                pictures = np.frombuffer(path.read_bytes(), NUMBER)
                entries = np.zeros(len(pictures), ENTRY)
                entries["picture"], entries["label"], entries["since"] = pictures, UNKNOWN, task
                ledger = ledger.with_batch(Batch(task=task), entries)
        return ledger
