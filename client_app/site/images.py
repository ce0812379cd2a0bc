"""A site's training images: a whole source, a partition of one, or a folder of the site's own."""

import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from pathlib import Path

import numpy as np

from can_flower.config import DataSettings, Settings
from can_flower.data import sources
from can_flower.data.class_names import Naming
from can_flower.data.dataset import Dataset
from can_flower.data.images import ImageSet
from can_flower.data.marks import NUMBER, labelled, marks_in
from can_flower.data.partition import partition, sites_of_groups, with_small_classes_whole
from can_flower.data.tasks import Cell, Task, path_of, registry
from can_flower.errors import InputError, RefusalError
from can_flower.storage.files import file_digest, stamp
from can_flower.storage.instructions import Instructions, reading_of
from can_flower.storage.ledger import ENTRY, UNKNOWN, State
from can_flower.training.compute import Compute
from client_app.guard.grouping import OwnGrouping
from client_app.site import process_cache
from client_app.site.ledgers import Ledgers

NOTES_SHOWN = 5


class SiteImages:
    """The training images in a site's own folder. They are decoded into ``cache``.

    Those that an earlier stage has learnt are not trained on again, and are decoded only if they are needed.
    """

    secret = False
    """Whether the server must not learn of a single file that does not suit its settings."""

    def __init__(
        self, settings: Settings, ledgers: Ledgers, instructions: Instructions, cache: Path, compute: Compute
    ) -> None:
        self.settings, self.cache, self.compute = settings, cache, compute
        self.ledgers, self.instructions = ledgers, instructions
        self.envelope = envelope = ledgers.envelope
        self.task = Task(envelope.history, envelope.domains) if envelope.history else None
        self.split = replace(envelope.split, scoring=settings.data.holdout or 0)
        self.relabelled: Callable[[ImageSet, Task], ImageSet] = lambda images, task: images
        """How a simulated bad site changes its labels."""
        classes = registry([envelope.classes, *envelope.history])
        self._naming = Naming(settings.data.spellings, classes, envelope.aliases)
        self._data = self._naming.reading(settings.data)
        self._erased = instructions.erased()
        self._source_key: object = (envelope.session, self._data)
        self._names_key: object = (self._source_key, classes, envelope.aliases)
        named = (envelope.earlier_stages, envelope.uncounted, envelope.ledgers) if envelope.first_task else ()
        self._known_key = (envelope.first_task, named, self._erased, instructions.is_away)

    @property
    def dataset(self) -> Dataset:
        """The images, under the run's names for their classes."""
        slot = ("dataset", self.cache)
        return process_cache.keep(slot, self._names_key, lambda: self._source.renamed(self._names()))

    @property
    def marks(self) -> np.ndarray:
        """The mark of each row of the dataset."""
        return self._source.marks

    @property
    def erased_pictures(self) -> np.ndarray:
        """The hashes of the pictures that were named to ``erase``."""
        return process_cache.keep(("erased", self.cache), (self._source_key, self._erased), self._find_erased)

    @cached_property
    def is_erased(self) -> np.ndarray:
        """Whether each row is of a picture that the site no longer lets any run use."""
        if not self._erased:
            return np.full(len(self._source.labels), self.instructions.is_away)
        return np.isin(self.marks["picture"], self.erased_pictures) | self.instructions.is_away

    def copies(self) -> dict[int, Path]:
        """Return the file that has each erased picture's pixels, by its hash."""
        return self.instructions.copies(self.envelope.run)

    def counts(self) -> dict[Cell, int]:
        """Count the images that are left to learn, in each cell that has some."""
        unlearnt = self._unlearnt()
        labels = {name: label for label, name in enumerate(self.dataset.names)}
        return {cell: len(unlearnt[cell]) for cell in sorted(unlearnt, key=lambda cell: labels[cell[1]])}

    def count_unlearnt(self, classes: Collection[str]) -> int:
        """Count the images of these classes that the model should have and lacks."""
        names, is_held_out = set(classes), self._is_held_out()
        new = sum(int((~is_held_out[rows]).sum()) for (_, name), rows in self._unlearnt().items() if name in names)
        return new + len(self._taken_out(self.ledgers.own.entries))

    def fingerprints(self) -> dict[str, int]:
        """Return a checksum of the images that no ledger has, by class or ``domain/class``. Merged folders add up."""
        earlier, names, sums = self.ledgers.earlier(), self._names(), dict[str, int]()
        is_known = self._among(earlier[earlier["label"] != UNKNOWN])
        pixels = self._source.decoded(np.flatnonzero(~is_known))
        for (domain, name), every in self._source.cells.items():
            if len(rows := every[~is_known[every]]):
                key = path_of((domain, names[name]))
                sums[key] = sums.get(key, 0) + reduce(lambda total, row: zlib.crc32(pixels[row].data, total), rows, 0)
        return sums

    def lost_ledgers(self) -> list[str]:
        """Return the sites without whose ledgers these images might count twice."""
        return [self.ledgers.site] if self.ledgers.is_lost else []

    def former_name(self) -> str | None:
        """Return the site whose ledger is for the most part of these very pictures, if this one has none."""
        if self.ledgers.site in self.envelope.ledgers:
            return None
        shared = {site: self._among(each.entries).sum() for site, each in self.ledgers.found.items()}
        best = max(shared, key=shared.__getitem__, default=None)
        return best if best and 2 * shared[best] > min(len(self.marks), len(self.ledgers.found[best].entries)) else None

    def present_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return these labels of a ledger as they are after the run's merges."""
        labels = labels.copy()
        for merged, heir in self.envelope.merged:
            labels[labels == merged] = heir
        return labels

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
        slot = ("training", self.cache, self.envelope.partition)
        images = process_cache.keep(slot, (self._key, task), lambda: self.select(self.training_rows(task), task))
        return self.relabelled(images, task)

    def training_rows(self, task: Task) -> np.ndarray:
        rows = self._task_rows(task)
        return rows[~self._is_held_out()[rows]]

    def taken_out(self, task: Task, classes: np.ndarray) -> np.ndarray:
        """Return the rows of the task, in the marked classes, that an earlier stage took out to hide an erasure."""
        ledger = self.ledgers.own
        tasks = np.array([batch.task for batch in ledger.header.batches], dtype=int)
        rows = self._taken_out(ledger.entries[tasks[ledger.entries["batch"]] < self.envelope.first_task])
        rows = np.intersect1d(rows, self.dataset.rows_of(task.cells[-1])) if len(rows) else rows
        return rows[classes[self.dataset.relabel(task.labels)[rows]]]

    def newly_held_out(self, task: Task) -> np.ndarray:
        """Return the task's rows that are held out, and that no earlier stage has seen."""
        rows = self._task_rows(task)
        return rows[self._is_held_out()[rows]]

    def declared_rows(self, declared: Sequence[str], task: Task) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of these files that the ledgers lack or have no label for, and whether each is held out.

        Where an earlier release has noted the site's pictures, only those can have been learnt.
        """
        entries, files, paths = self.ledgers.entries, self._source.files, set(declared)
        wanted = ~self._among(entries[entries["label"] != UNKNOWN])
        if (self.ledgers.own.entries["label"] == UNKNOWN).any():
            wanted &= self._among(self.ledgers.own.entries)
        if files:
            wanted &= [str(path.resolve()) in paths for path in files.paths]
        rows = self.dataset.rows_of(task.all_cells)
        return rows[wanted[rows]], self._choose_held_out(entries[:0])[rows[wanted[rows]]]

    def entries(self, rows: np.ndarray, task: Task) -> np.ndarray:
        """Return the ledger's entries for these rows, as learnt in this task."""
        entries, groups = np.zeros(len(rows), ENTRY), self.dataset.groups
        for name in ("picture", "checksum", "file"):
            entries[name] = self.marks[name][rows]
        entries["group"] = 0 if groups is None else groups[rows].clip(min=0)
        entries["label"], entries["since"] = self.dataset.relabel(task.labels)[rows], task.index
        return entries

    def select(self, rows: np.ndarray, task: Task) -> ImageSet:
        """Return these rows as an image set."""
        return self.dataset.select(rows, self.dataset.relabel(task.labels), self.settings.data, self.compute)

    def held_out(self, task: Task) -> dict[Cell, ImageSet]:
        """Return the images to score on, of every task so far, for each cell that still has some."""
        dataset, rows = self._scored(task.all_cells)
        labels, mine = dataset.relabel(task.labels), np.zeros(len(dataset.labels), dtype=bool)
        mine[rows] = True
        dataset.decoded(rows)
        cells = [cell for cell in task.all_cells if cell in dataset.cells]
        parts = {cell: dataset.cells[cell][mine[dataset.cells[cell]]] for cell in cells}
        data, compute = self.settings.data, self.compute
        return {cell: dataset.select(rows, labels, data, compute) for cell, rows in parts.items() if len(rows)}

    def held_together(self, task: Task, cells: list[Cell]) -> ImageSet:
        """Return those of these cells as one set."""
        dataset, rows = self._scored(cells)
        return dataset.select(rows, dataset.relabel(task.labels), self.settings.data, self.compute)

    @property
    def _key(self) -> object:
        """All that decides which images are left to learn."""
        return self._names_key, self._known_key, self.split

    @property
    def _source(self) -> Dataset:
        return process_cache.keep(("source", self.cache), self._source_key, self._load)

    def _load(self) -> Dataset:
        return self._read(self._data)

    def _read(self, data: DataSettings) -> Dataset:
        before = self.ledgers.own.header.reading or data
        if (before.image_size, before.bits) != (data.image_size, data.bits):
            raise RefusalError("its ledger of this run is of images at another data.image_size or data.bits.")
        known = marks_in(self.ledgers.entries if self.envelope.first_task else np.empty(0, ENTRY))
        dataset = sources.load(data, "train", self.cache, secret=self.secret, known=known)
        if dataset is None:
            raise InputError(f"{self.settings.data.path} has no train/ folder. Images go in train/<class>/.")
        return replace(dataset, reading=data)

    def _names(self) -> dict[str, str]:
        return self._naming.names_of(self._source.names)

    def _find_erased(self) -> np.ndarray:
        """Those that were hashed at another image size are known by their files."""
        data, files = self.settings.data, self._source.files
        reading = reading_of(data.image_size, data.bits)
        pictures = [each.pictures[reading] for each in self._erased if reading in each.pictures]
        others = {each.digest: each.size for each in self._erased if reading not in each.pictures}
        sizes = set(others.values())
        for row, path in enumerate(files.paths if files and others else ()):
            if (found := stamp(path)) and found[0] in sizes and file_digest(path) in others:
                pictures.append(self.marks["picture"][row])
        return np.array(pictures, NUMBER)

    def _among(self, entries: np.ndarray) -> np.ndarray:
        """Mark the rows whose pictures these entries are of."""
        if not len(entries):
            return np.zeros(len(self._source.labels), dtype=bool)
        return np.isin(self.marks["picture"], entries["picture"])

    def _taken_out(self, entries: np.ndarray) -> np.ndarray:
        """Return a row for each of these pictures that is taken out, and may come back."""
        rows = np.flatnonzero(self._among(entries[entries["state"] == State.TAKEN_OUT]) & ~self.is_erased)
        return np.sort(rows[np.unique(self.marks["picture"][rows], return_index=True)[1]])

    def _scored(self, cells: list[Cell]) -> tuple[Dataset, np.ndarray]:
        """Return the dataset that the site scores on, and its rows of these cells."""
        rows = self.dataset.rows_of(cells)
        return self.dataset, rows[(self._is_held_out() & ~self.is_erased)[rows]]

    def _is_held_out(self) -> np.ndarray:
        slot = ("held", self.cache)
        return process_cache.keep(slot, self._key, lambda: self._choose_held_out(self.ledgers.earlier()))

    def _choose_held_out(self, earlier: np.ndarray) -> np.ndarray:
        """Mark the held-out images. One that an earlier stage has seen stays on its side."""
        fraction, data = self.split.held_out, self.settings.data
        # A deployed site has its own groups for counting persons, even in a run that splits without any.
        dataset = replace(self.dataset, groups=None) if data.group == "none" else self.dataset
        earlier = earlier[earlier["label"] != UNKNOWN]
        is_settled = self._among(earlier)
        with_copies = ~is_settled if data.separate_copies and data.source in ("folders", "npz") else None
        chosen = dataset.held_out(fraction, with_copies=with_copies)
        was_held = ~self._among(earlier[earlier["state"] != State.HELD_OUT])
        return np.where(is_settled, was_held & bool(fraction), chosen)

    def _unlearnt(self) -> dict[Cell, np.ndarray]:
        """Return the rows that are left to learn, of each cell in which some of those can be trained on."""
        return process_cache.keep(("unlearnt", self.cache), self._key, self._find_unlearnt)

    def _find_unlearnt(self) -> dict[Cell, np.ndarray]:
        wanted = self._is_new() & ~self.is_erased
        if wanted.all():
            return self.dataset.cells
        cells = {cell: rows[wanted[rows]] for cell, rows in self.dataset.cells.items()}
        return {cell: rows for cell, rows in cells.items() if not self._is_held_out()[rows].all()}

    def _is_new(self) -> np.ndarray:
        """Mark the rows that no earlier stage has seen. After the first stage, copies within a class count once."""
        is_new = ~self._among(self.ledgers.earlier())
        if self.envelope.first_task:
            _, firsts = np.unique(labelled(self.marks["picture"], self.dataset.labels), return_index=True)
            is_new &= np.isin(np.arange(len(is_new)), firsts)
        return is_new

    def _task_rows(self, task: Task) -> np.ndarray:
        unlearnt = self._unlearnt()
        parts = [unlearnt[cell] for cell in task.cells[-1] if cell in unlearnt]
        return np.unique(np.concatenate([np.empty(0, dtype=np.int64), *parts]))


class SharedImages(SiteImages):
    """All training images of a source that the simulated sites share."""

    def lost_ledgers(self) -> list[str]:
        return self.ledgers.missing

    def former_name(self) -> str | None:
        return None

    def _is_new(self) -> np.ndarray:
        """A trained head may be taught classes or domains again by listing them, since it has no sums to distort."""
        listed = self.settings.tasks.classes or self.settings.tasks.domains
        if listed and self.settings.method.get("head") != "gaussian":
            return np.ones(len(self.dataset.labels), dtype=bool)
        return super()._is_new()


class PartitionImages(SharedImages):
    """The part of a shared source that the envelope numbers.

    Images are divided anew for each task. Groups are divided once, so that a person is at one site.
    """

    @property
    def index(self) -> int:
        assert self.envelope.partition is not None
        return self.envelope.partition

    def counts(self) -> dict[Cell, int]:
        """Count the site's training images of the task. Before the first task, count the whole source."""
        if self.task is None:
            return super().counts()
        counts = self.training(self.task).class_counts(len(self.task.names)).tolist()
        domain = (*self.task.domains, "")[0]  # The partition of a task of several domains counts under the first.
        return {(domain, name): count for name, count in zip(self.task.names, counts, strict=True) if count}

    def count_unlearnt(self, classes: Collection[str]) -> int:
        """The first site counts for all, since images have no site until they have a task."""
        return 0 if self.index else super().count_unlearnt(classes)

    def training_rows(self, task: Task) -> np.ndarray:
        if self.dataset.groups is not None:
            return self._of_own_groups(super().training_rows(task), self.dataset.groups)
        partitions = process_cache.keep(("partitions", self.cache), (self._key, task), partial(self._partitions, task))
        return partitions[self.index]

    def declared_rows(self, declared: Sequence[str], task: Task) -> tuple[np.ndarray, np.ndarray]:
        """Which site had which image is not known, so they are dealt out."""
        rows, held_out = super().declared_rows(declared, task)
        own = slice(self.index, None, self.settings.federation.sites)
        return rows[own], held_out[own]

    def _partitions(self, task: Task) -> list[np.ndarray]:
        """Divide the task's rows among the sites. Those that only calibrate leave last, and so move no other."""
        rows, labels, held_out = self._task_rows(task), self.dataset.relabel(task.labels), self._is_held_out()
        if self.split.scoring:
            rows = rows[~held_out[rows]]
        rows = rows[np.argsort(labels[rows], kind="stable")]
        federation = self.settings.federation
        parts = partition(labels[rows], federation.sites, federation.dirichlet, federation.partition_seed)
        parts = [rows[part][~held_out[rows[part]]] for part in parts]
        if self.envelope.first_task and self.settings.method.get("head") == "gaussian":
            return with_small_classes_whole(parts, labels, 2 * self.settings.method["minimum_count"] - 1)
        return parts

    def _scored(self, cells: list[Cell]) -> tuple[Dataset, np.ndarray]:
        dataset, rows = super()._scored(cells)
        if dataset.groups is not None:
            return dataset, self._of_own_groups(rows, dataset.groups)
        return dataset, rows[self.index :: self.settings.federation.sites]

    def _of_own_groups(self, rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return those of the rows whose groups are at this site."""
        divide = partial(sites_of_groups, groups, self._source.labels, self.settings.federation)
        sites = process_cache.keep(("sites", self.cache), self._source_key, divide)
        return rows[sites[rows] == self.index]


class DeployedImages(SiteImages):
    """The images of a site on its operator's machine."""

    secret = True

    def __init__(
        self,
        settings: Settings,
        ledgers: Ledgers,
        instructions: Instructions,
        cache: Path,
        compute: Compute,
        grouping: OwnGrouping,
    ) -> None:
        super().__init__(settings, ledgers, instructions, cache, compute)
        self.grouping = grouping
        self._source_key = (self._source_key, grouping)
        self._names_key = (self._names_key, grouping)

    def former_name(self) -> str | None:
        """Every ledger in the site's state folder is its own."""
        found = (site for site, ledger in self.ledgers.found.items() if len(ledger.entries))
        return None if self.ledgers.site in self.envelope.ledgers else next(found, None)

    def _load(self) -> Dataset:
        return self.grouping.load(self._data, self._read)

    def _scored(self, cells: list[Cell]) -> tuple[Dataset, np.ndarray]:
        slot = ("tests", self.cache)
        if not (self.envelope.on_tests and (tests := process_cache.keep(slot, self._names_key, self._load_tests))):
            return super()._scored(cells)
        rows = tests.rows_of(cells)
        is_erased = np.isin(tests.marks["picture"][rows], self.erased_pictures) | self.instructions.is_away
        return tests, rows[~is_erased]

    def _load_tests(self) -> Dataset | None:
        """Read the site's test split, if it has one, in the same groups as its training images."""
        assert self._source.reading
        tests = sources.load(self._source.reading, "test", self.cache / "test", secret=True)
        return tests.renamed(self._naming.names_of(tests.names)) if tests and len(tests.labels) else None
