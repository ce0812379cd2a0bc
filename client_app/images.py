"""A site's own images: a folder of its own, or its share of a simulated source."""

from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from can_flower.compute import Compute
from can_flower.config import Settings
from can_flower.data import sources
from can_flower.data.collection import Collection
from can_flower.data.images import ImageSet
from can_flower.data.partition import partition
from can_flower.data.tasks import Cell, Task
from can_flower.errors import InputError
from can_flower.protocol.envelope import Envelope
from client_app import warm

NOTES_SHOWN = 5


class SiteImages:
    """``share`` is a simulated site's number; a deployed site has all that its folder holds."""

    def __init__(self, settings: Settings, envelope: Envelope, cache: Path, compute: Compute) -> None:
        self.settings, self.envelope, self.cache, self.compute = settings, envelope, cache, compute
        self.share, self.task = envelope.share, Task(envelope.history, envelope.domains) if envelope.history else None
        self.key = (envelope.session, settings.data)

    @property
    def collection(self) -> Collection:
        return warm.keep("collection", self.key, self._load)

    def counts(self) -> dict[str, int]:
        """Images by class: all that there are, or a simulated site's share of its task."""
        if self.share is None or self.task is None:
            return self.collection.counts()
        counts = self.training(self.task).class_counts(len(self.task.names)).tolist()
        return {name: count for name, count in zip(self.task.names, counts, strict=True) if count}

    def domain_counts(self) -> dict[str, dict[str, int]]:
        """The same by domain, if the images are sorted by domain."""
        if self.share is None or self.task is None:
            return self.collection.domain_counts()
        return dict.fromkeys(self.task.domains, self.counts())

    def summarised_notes(self) -> list[str]:
        notes = self.collection.notes
        if len(notes) <= NOTES_SHOWN:
            return [f"skipped {note}" for note in notes]
        return [f"skipped {len(notes)} files or folders, which `can-flower check` lists; first {notes[0]}"]

    def training(self, task: Task) -> ImageSet:
        labels, shares = warm.keep("shares", (self.key, task), lambda: self._shares(task))
        select = partial(self.collection.select, shares[self.share or 0], labels, self.settings.data, self.compute)
        return warm.keep(("training", self.share), (self.key, task), select)

    def held_out(self, task: Task) -> dict[Cell, ImageSet]:
        """The held-out images of every task so far that are still here."""
        collection, labels = self.collection, self.collection.relabel(task.labels)
        cells = [cell for cell in dict.fromkeys(chain(*task.cells)) if cell in collection.cells]
        rows = collection.rows_of(cells)
        rows = rows[self._held()[rows]]
        if self.share is not None:
            rows = rows[self.share :: self.settings.federation.sites]
        parts = {cell: np.intersect1d(rows, collection.cells[cell]) for cell in cells}
        return {cell: collection.select(part, labels, self.settings.data, self.compute) for cell, part in parts.items()}

    def _load(self) -> Collection:
        collection = sources.load(self.settings.data, "train", self.cache)
        if collection is None:
            raise InputError(f"{self.settings.data.path} has no train/ folder. Images go in train/<class>/.")
        return collection.renamed(self.envelope.aliases)

    def _held(self) -> np.ndarray:
        return warm.keep("held", self.key, lambda: self.collection.held_out(self.settings.data.holdout or 0))

    def _shares(self, task: Task) -> tuple[np.ndarray, list[np.ndarray]]:
        labels = self.collection.relabel({name: task.labels[name] for name in task.history[-1]})
        rows = self.collection.rows_of(task.cells[-1])
        rows = rows[~self._held()[rows]]
        if self.share is None:
            return labels, [rows]
        federation = self.settings.federation
        rows = rows[np.argsort(labels[rows], kind="stable")]
        shares = partition(labels[rows], federation.sites, federation.dirichlet, federation.partition_seed)
        return labels, [rows[share] for share in shares]
