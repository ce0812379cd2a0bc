"""A site's own images: a folder of its own, or its share of a simulated source."""

import zlib
from functools import partial, reduce
from itertools import chain
from pathlib import Path

import numpy as np

from can_flower.config import Settings
from can_flower.data import sources
from can_flower.data.collection import Collection
from can_flower.data.images import ImageSet
from can_flower.data.partition import partition
from can_flower.data.tasks import Cell, Task, path_of
from can_flower.errors import InputError
from can_flower.messages.envelope import Envelope
from can_flower.training.compute import Compute
from client_app.simulation.bad_sites import mislabelled
from client_app.site import process_cache
from client_app.site.learnt import LearntImages, hashes_of

NOTES_SHOWN = 5


class SiteImages:
    """``share`` is a site's number if it has a part of a source. Otherwise it has all that its folder holds."""

    def __init__(
        self, settings: Settings, envelope: Envelope, cache: Path, compute: Compute, learnt: LearntImages | None = None
    ) -> None:
        self.settings, self.envelope, self.cache, self.compute, self.learnt = settings, envelope, cache, compute, learnt
        self.share, self.task = envelope.share, Task(envelope.history, envelope.domains) if envelope.history else None
        self.key = (envelope.session, settings.data)

    @property
    def collection(self) -> Collection:
        return process_cache.keep(
            ("collection", self.cache), self.key, lambda: self._source.renamed(self.envelope.aliases)
        )

    @property
    def _source(self) -> Collection:
        return process_cache.keep(("source", self.cache), self.key, self._load)

    def counts(self) -> dict[Cell, int]:
        """The images that are left to learn: all that there are, or a site's share of its task."""
        if self.settings.bad_sites.kind_of(self.envelope.site) == "absent":
            return {}
        if self.share is None or self.task is None:
            order = {name: label for label, name in enumerate(self.collection.names)}
            return {cell: len(self._fresh()[cell]) for cell in sorted(self._fresh(), key=lambda cell: order[cell[1]])}
        counts = self.training(self.task).class_counts(len(self.task.names)).tolist()  # Without those held out.
        domain = (*self.task.domains, "")[0]  # The share of a task of several domains counts under the first.
        return {(domain, name): count for name, count in zip(self.task.names, counts, strict=True) if count}

    def fingerprints(self) -> dict[str, int]:
        """A checksum of the images of each class, or ``domain/class``. Those of merged folders add up."""
        pixels, sums = self._source.pixels, dict[str, int]()
        for (domain, name), rows in self._source.cells.items():
            key = path_of((domain, self.envelope.aliases.get(name, name)))
            sums[key] = sums.get(key, 0) + reduce(lambda total, row: zlib.crc32(pixels[row].data, total), rows, 0)
        return sums

    def counted_notes(self) -> list[str]:
        """Without the name of any file."""
        skipped, warnings = len(self.collection.notes), len(self.collection.warnings)
        notes = {
            f"skipped {skipped} of its files or folders": skipped,
            f"has {warnings} warnings on its images": warnings,
        }
        return [f"{note}, which `can-flower check` lists there" for note, count in notes.items() if count]

    def summarised_notes(self) -> list[str]:
        notes = self.collection.notes
        if len(notes) > NOTES_SHOWN:
            notes = (f"{len(notes)} files or folders, which `can-flower check` lists; first {notes[0]}",)
        return [*(f"skipped {note}" for note in notes), *self.collection.warnings]

    def training(self, task: Task) -> ImageSet:
        key = (self.key, self.envelope.split, task)
        labels, shares = process_cache.keep(("shares", self.cache), key, lambda: self._shares(task))
        select = partial(self.collection.select, shares[self.share or 0], labels, self.settings.data, self.compute)
        images = process_cache.keep(("training", self.cache, self.share), key, select)
        return mislabelled(images, self.settings, task, self.envelope.site)

    def held_out(self, task: Task) -> dict[Cell, ImageSet]:
        """The held-out images of every task so far that are still here, for each cell that has some."""
        collection, labels = self.collection, self.collection.relabel(task.labels)
        cells = [cell for cell in dict.fromkeys(chain(*task.cells)) if cell in collection.cells]
        mine = np.zeros(len(labels), dtype=bool)
        mine[self._held_rows(cells)] = True
        parts = {cell: rows for cell in cells if len(rows := collection.cells[cell][mine[collection.cells[cell]]])}
        return {cell: collection.select(rows, labels, self.settings.data, self.compute) for cell, rows in parts.items()}

    def held_together(self, task: Task, cells: list[Cell]) -> ImageSet:
        labels = self.collection.relabel(task.labels)
        return self.collection.select(self._held_rows(cells), labels, self.settings.data, self.compute)

    def note_learnt(self, task: Task, minimum_count: int = 1) -> None:
        """A class with fewer training images than the minimum entered no sum, so it is still left to learn."""
        if not self.learnt or self.learnt.has(self.envelope.stage, task.index):
            return
        counts = self.training(task).class_counts(len(task.names)).tolist()
        cells = [cell for cell in task.cells[-1] if counts[task.labels[cell[1]]] >= minimum_count]
        images = (self.collection.pixels[row] for row in self.collection.rows_of(cells))
        self.learnt.note(self.envelope.stage, task.index, hashes_of(images))

    def _load(self) -> Collection:
        collection = sources.load(self.settings.data, "train", self.cache)
        if collection is None:
            raise InputError(f"{self.settings.data.path} has no train/ folder. Images go in train/<class>/.")
        return collection

    def _held(self) -> np.ndarray:
        """Which images are kept out of training: for scoring, or else only for calibration."""
        share = self.settings.data.holdout or self.envelope.split.calibration
        return process_cache.keep(("held", self.cache), (self.key, share), partial(self.collection.held_out, share))

    def _held_rows(self, cells: list[Cell]) -> np.ndarray:
        rows = self.collection.rows_of(cells)
        rows = rows[self._held()[rows]]
        return rows if self.share is None else rows[self.share :: self.settings.federation.sites]

    def _fresh(self) -> dict[Cell, np.ndarray]:
        """The rows that no earlier stage has learnt, of each cell in which some of those can be trained on."""

        def find() -> dict[Cell, np.ndarray]:
            if not (self.learnt and len(learnt := self.learnt.of_stages(self.envelope.earlier_stages))):
                return self.collection.cells
            known = np.isin(hashes_of(self.collection.pixels), learnt)
            cells = {cell: rows[~known[rows]] for cell, rows in self.collection.cells.items()}
            return {cell: rows for cell, rows in cells.items() if not self._held()[rows].all()}

        return process_cache.keep(("fresh", self.cache), (self.key, self.envelope.split), find)

    def _shares(self, task: Task) -> tuple[np.ndarray, list[np.ndarray]]:
        labels = self.collection.relabel({name: task.labels[name] for name in task.history[-1]})
        fresh = [self._fresh()[cell] for cell in task.cells[-1] if cell in self._fresh()]
        rows = np.sort(np.concatenate([np.empty(0, dtype=np.int64), *fresh]))
        held, federation = self._held(), self.settings.federation
        if self.share is None:
            return labels, [rows[~held[rows]]]
        if self.settings.data.holdout:  # Images that only calibrate leave afterwards, so they change no partition.
            rows = rows[~held[rows]]
        rows = rows[np.argsort(labels[rows], kind="stable")]
        shares = partition(labels[rows], federation.sites, federation.dirichlet, federation.partition_seed)
        return labels, [rows[share][~held[rows[share]]] for share in shares]
