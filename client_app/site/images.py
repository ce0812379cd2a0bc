"""A site's training images: a whole source, a partition of one, or a folder of the site's own."""

import zlib
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from pathlib import Path

import numpy as np

from can_flower.config import DataSettings, Settings
from can_flower.data import sources
from can_flower.data.class_names import Naming
from can_flower.data.dataset import Dataset
from can_flower.data.images import ImageSet
from can_flower.data.partition import partition, sites_of_groups
from can_flower.data.tasks import Cell, Task, path_of, registry
from can_flower.errors import InputError
from can_flower.messages.envelope import Envelope
from can_flower.training.compute import Compute
from client_app.guard.grouping import OwnGrouping
from client_app.site import process_cache
from client_app.site.learnt import LearntImages, hashes_of

NOTES_SHOWN = 5


class SiteImages:
    """All training images of the source that ``settings.data`` names. They are decoded into ``cache``."""

    secret = False
    """Whether the server must not learn of a single file that does not suit its settings."""

    def __init__(self, settings: Settings, envelope: Envelope, cache: Path, compute: Compute) -> None:
        self.settings, self.envelope, self.cache, self.compute = settings, envelope, cache, compute
        self.task = Task(envelope.history, envelope.domains) if envelope.history else None
        self.split = replace(envelope.split, scoring=settings.data.holdout or 0)
        self.relabelled: Callable[[ImageSet, Task], ImageSet] = lambda images, task: images
        """How a simulated bad site changes its labels."""
        classes = registry([envelope.classes, *envelope.history])
        self._naming = Naming(settings.data.spellings, classes, envelope.aliases)
        self._data = self._naming.reading(settings.data)
        self._source_key: object = (envelope.session, self._data)
        self._key: object = (self._source_key, classes, envelope.aliases, envelope.earlier_stages, envelope.uncounted)

    @property
    def dataset(self) -> Dataset:
        """The images, under the run's names for their classes."""
        return process_cache.keep(("dataset", self.cache), self._key, lambda: self._source.renamed(self._names()))

    def counts(self) -> dict[Cell, int]:
        """Count the images that are left to learn, in each cell that has some."""
        unlearnt = self._unlearnt()
        labels = {name: label for label, name in enumerate(self.dataset.names)}
        return {cell: len(unlearnt[cell]) for cell in sorted(unlearnt, key=lambda cell: labels[cell[1]])}

    def fingerprints(self) -> dict[str, int]:
        """Return a checksum of the images of each class, or ``domain/class``. Those of merged folders add up."""
        pixels, names, sums = self._source.pixels, self._names(), dict[str, int]()
        for (domain, name), rows in self._source.cells.items():
            key = path_of((domain, names[name]))
            sums[key] = sums.get(key, 0) + reduce(lambda total, row: zlib.crc32(pixels[row].data, total), rows, 0)
        return sums

    def counted_notes(self) -> list[str]:
        """Say how many files were skipped and how many warnings there are, without naming a file."""
        skipped, warnings = len(self.dataset.notes), len(self.dataset.warnings)
        notes = {
            f"skipped {skipped} of its files or folders": skipped,
            f"has {warnings} warnings on its images": warnings,
        }
        return [f"{note}, which `can-flower check` lists there" for note, count in notes.items() if count]

    def summarised_notes(self) -> list[str]:
        """List the warnings and the skipped files, or only the first file if there are many."""
        notes = self.dataset.notes
        if len(notes) > NOTES_SHOWN:
            notes = (f"{len(notes)} files or folders, which `can-flower check` lists; first {notes[0]}",)
        return [*(f"skipped {note}" for note in notes), *self.dataset.warnings]

    def training(self, task: Task) -> ImageSet:
        """Return the images that the site trains on in this task."""

        def select() -> ImageSet:
            return self._select(self._training_rows(task), self._labels_within(task))

        slot = ("training", self.cache, self.envelope.partition)
        images = process_cache.keep(slot, (self._key, self.split, task), select)
        return self.relabelled(images, task)

    def held_out(self, task: Task) -> dict[Cell, ImageSet]:
        """Return the held-out images of every task so far, for each cell that still has some."""
        dataset, labels = self.dataset, self.dataset.relabel(task.labels)
        cells = [cell for cell in dict.fromkeys(chain(*task.cells)) if cell in dataset.cells]
        mine = np.zeros(len(labels), dtype=bool)
        mine[self._held_out_rows(cells)] = True
        parts = {cell: dataset.cells[cell][mine[dataset.cells[cell]]] for cell in cells}
        return {cell: self._select(rows, labels) for cell, rows in parts.items() if len(rows)}

    def held_together(self, task: Task, cells: list[Cell]) -> ImageSet:
        """Return the held-out images of these cells as one set."""
        return self._select(self._held_out_rows(cells), self.dataset.relabel(task.labels))

    def note_learnt(self, task: Task, labels: Collection[int] | None = None, *, again: bool = False) -> None:
        """Record that the run has learnt the task's images. Only a site with a folder of its own keeps a record."""

    @property
    def _source(self) -> Dataset:
        return process_cache.keep(("source", self.cache), self._source_key, self._load)

    def _load(self) -> Dataset:
        return self._read(self._data)

    def _read(self, data: DataSettings) -> Dataset:
        dataset = sources.load(data, "train", self.cache, secret=self.secret)
        if dataset is None:
            raise InputError(f"{self.settings.data.path} has no train/ folder. Images go in train/<class>/.")
        return dataset

    def _names(self) -> dict[str, str]:
        return self._naming.names_of(self._source.names)

    def _select(self, rows: np.ndarray, labels: np.ndarray) -> ImageSet:
        return self.dataset.select(rows, labels, self.settings.data, self.compute)

    def _labels_within(self, task: Task) -> np.ndarray:
        """Return each image's label, which is negative unless its class is in this task."""
        return self.dataset.relabel({name: task.labels[name] for name in task.history[-1]})

    def _is_held_out(self) -> np.ndarray:
        fraction, data = self.split.held_out, self.settings.data
        # A deployed site has its own groups for counting persons, even in a run that splits without any.
        dataset = replace(self.dataset, groups=None) if data.group == "none" else self.dataset
        with_copies = data.separate_copies and data.source in ("folders", "npz")
        choose = partial(dataset.held_out, fraction, with_copies=with_copies)
        return process_cache.keep(("held", self.cache), (self._key, fraction), choose)

    def _unlearnt(self) -> dict[Cell, np.ndarray]:
        """Return the rows of each cell that are left to learn."""
        return self.dataset.cells

    def _task_rows(self, task: Task) -> np.ndarray:
        unlearnt = self._unlearnt()
        parts = [unlearnt[cell] for cell in task.cells[-1] if cell in unlearnt]
        return np.unique(np.concatenate([np.empty(0, dtype=np.int64), *parts]))

    def _training_rows(self, task: Task) -> np.ndarray:
        rows = self._task_rows(task)
        return rows[~self._is_held_out()[rows]]

    def _held_out_rows(self, cells: list[Cell]) -> np.ndarray:
        rows = self.dataset.rows_of(cells)
        return rows[self._is_held_out()[rows]]


class PartitionImages(SiteImages):
    """The part numbered ``index`` of a source that is divided among the sites.

    Images are divided anew for each task. Groups are divided once, so that a person is at one site.
    """

    def __init__(self, settings: Settings, envelope: Envelope, cache: Path, compute: Compute, index: int) -> None:
        super().__init__(settings, envelope, cache, compute)
        self.index = index

    def counts(self) -> dict[Cell, int]:
        """Count the site's training images of the task. Before the first task, count the whole source."""
        if self.task is None:
            return super().counts()
        counts = self.training(self.task).class_counts(len(self.task.names)).tolist()
        domain = (*self.task.domains, "")[0]  # The partition of a task of several domains counts under the first.
        return {(domain, name): count for name, count in zip(self.task.names, counts, strict=True) if count}

    def _training_rows(self, task: Task) -> np.ndarray:
        if self.dataset.groups is not None:
            return self._of_own_groups(super()._training_rows(task), self.dataset.groups)
        key = (self._key, self.split, task)
        return process_cache.keep(("partitions", self.cache), key, partial(self._partitions, task))[self.index]

    def _partitions(self, task: Task) -> list[np.ndarray]:
        """Divide the task's rows among the sites. Those that only calibrate leave last, and so move no other."""
        rows, labels, held_out = self._task_rows(task), self._labels_within(task), self._is_held_out()
        if self.split.scoring:
            rows = rows[~held_out[rows]]
        rows = rows[np.argsort(labels[rows], kind="stable")]
        federation = self.settings.federation
        parts = partition(labels[rows], federation.sites, federation.dirichlet, federation.partition_seed)
        return [rows[part][~held_out[rows[part]]] for part in parts]

    def _held_out_rows(self, cells: list[Cell]) -> np.ndarray:
        rows = super()._held_out_rows(cells)
        if self.dataset.groups is not None:
            return self._of_own_groups(rows, self.dataset.groups)
        return rows[self.index :: self.settings.federation.sites]

    def _of_own_groups(self, rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return those of the rows whose groups are at this site."""
        divide = partial(sites_of_groups, groups, self._source.labels, self.settings.federation)
        sites = process_cache.keep(("sites", self.cache), self._source_key, divide)
        return rows[sites[rows] == self.index]


class FolderImages(SiteImages):
    """The images in a site's own folder. Those that an earlier stage has learnt are not trained on again."""

    def __init__(
        self, settings: Settings, envelope: Envelope, cache: Path, compute: Compute, site: str, home: Path
    ) -> None:
        super().__init__(settings, envelope, cache, compute)
        self.learnt = LearntImages(home / "learnt", envelope.uncounted.get(site, ()))

    def note_learnt(self, task: Task, labels: Collection[int] | None = None, *, again: bool = False) -> None:
        """Record the task's images as learnt, or those of these classes. The first record stays unless ``again``."""
        if self.learnt.has(self.envelope.stage, task.index) and not again:
            return
        learnt = set(self.training(task).labels.tolist() if labels is None else labels)
        cells = [cell for cell in task.cells[-1] if task.labels[cell[1]] in learnt]
        images = (self.dataset.pixels[row] for row in self.dataset.rows_of(cells))
        self.learnt.note(self.envelope.stage, task.index, hashes_of(images))

    def _unlearnt(self) -> dict[Cell, np.ndarray]:
        return process_cache.keep(("unlearnt", self.cache), (self._key, self.split), self._find_unlearnt)

    def _find_unlearnt(self) -> dict[Cell, np.ndarray]:
        """Return the rows that no earlier stage has learnt, of each cell in which some of those can be trained on."""
        learnt = self.learnt.of_stages(self.envelope.earlier_stages)
        if not len(learnt):
            return self.dataset.cells
        is_learnt = np.isin(hashes_of(self.dataset.pixels), learnt)
        cells = {cell: rows[~is_learnt[rows]] for cell, rows in self.dataset.cells.items()}
        return {cell: rows for cell, rows in cells.items() if not self._is_held_out()[rows].all()}


class DeployedImages(FolderImages):
    """The images of a site on its operator's machine."""

    secret = True

    def __init__(
        self,
        settings: Settings,
        envelope: Envelope,
        cache: Path,
        compute: Compute,
        site: str,
        home: Path,
        grouping: OwnGrouping,
    ) -> None:
        super().__init__(settings, envelope, cache, compute, site, home)
        self.grouping = grouping
        self._source_key = (self._source_key, grouping)
        self._key = (self._key, grouping)

    def _load(self) -> Dataset:
        return self.grouping.load(self._data, self._read)
