"""One split of a data source, decoded, with labels that go by name."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from can_flower.config import DataSettings
from can_flower.data import near_copies
from can_flower.data.groups import sparing_classes
from can_flower.data.images import ImageSet, normalisation
from can_flower.data.marks import MARK, mark_of
from can_flower.data.pictures import resize, to_bytes
from can_flower.data.tasks import Cell
from can_flower.training.compute import Compute
from can_flower.training.transfers import move

CHUNK_PIXELS = 2**22


class Files(NamedTuple):
    """The file behind each row of a dataset."""

    paths: Sequence[Path]
    marks: np.ndarray
    decode: Callable[[np.ndarray], None]
    """Fills in the pixels of these rows, if they were passed over because their marks were known."""


@dataclass(frozen=True)
class Dataset:
    """The decoded images of one split, with their labels and class names."""

    pixels: np.ndarray
    """8-bit, images × size × size × 3; perhaps memory-mapped. A site reads them through ``decoded``."""
    labels: np.ndarray
    """Indices into ``names``."""
    names: list[str]
    notes: tuple[str, ...] = ()
    """What was skipped, and why."""
    domains: Mapping[str, range] = field(default_factory=dict)
    """Each domain's rows, if the images are sorted by domain."""
    warnings: tuple[str, ...] = ()
    """What else the user should know, as a few whole sentences."""
    groups: np.ndarray | None = None
    """Each image's group as ``groups.digests`` gives it, or ``None`` if no image has one. It never leaves the site."""
    understood: tuple[str, ...] = ()
    """How the source was read, in a few lines."""
    files: Files | None = None
    reading: DataSettings | None = None
    """The settings under which a site has read it."""

    @classmethod
    def of(
        cls, images: np.ndarray, rows: np.ndarray, labels: np.ndarray, names: list[str], size: int, white: int = 255
    ) -> "Dataset":
        """Convert some rows of grey or RGB images, any × height × width × channels, a few at a time.

        If that would change nothing, the dataset shares their memory.
        """
        is_converted = images.dtype == np.uint8 and images.shape[1:] == (size, size, 3) and images.flags.c_contiguous
        if is_converted and np.array_equal(rows, np.arange(len(images))):
            return cls(images, labels.astype(np.int64), names)
        pixels = np.empty((len(rows), size, size, 3), np.uint8)
        step = max(1, CHUNK_PIXELS // max(size**2, images.shape[1] * images.shape[2]))
        for start in range(0, len(rows), step):
            chunk = images[rows[start : start + step]]
            chunk = np.ascontiguousarray(chunk if chunk.dtype == np.uint8 else to_bytes(chunk, white))
            pixels[start : start + step] = resize(torch.from_numpy(chunk), size).numpy()
        return cls(pixels, labels[rows].astype(np.int64), names)

    def decoded(self, rows: np.ndarray) -> np.ndarray:
        """Return ``pixels``, once these rows are in it."""
        if self.files:
            self.files.decode(rows)
        return self.pixels

    @cached_property
    def marks(self) -> np.ndarray:
        """Each image's ``MARK``."""
        return self.files.marks if self.files else np.array(list(map(mark_of, self.pixels)), MARK)

    def counts(self) -> dict[str, int]:
        """Count the images of each class that has any."""
        counts = np.bincount(self.labels, minlength=len(self.names)).tolist()
        return {name: count for name, count in zip(self.names, counts, strict=True) if count}

    @cached_property
    def cells(self) -> dict[Cell, np.ndarray]:
        """The rows of each class in each domain that has any."""
        cells = {}
        for domain, span in (self.domains or {"": range(len(self.labels))}).items():
            rows = span.start + np.argsort(self.labels[span.start : span.stop], kind="stable")
            labels, starts = np.unique(self.labels[rows], return_index=True)
            for label, part in zip(labels, np.split(rows, starts)[1:], strict=True):
                cells[domain, self.names[label]] = part
        return cells

    def renamed(self, aliases: Mapping[str, str]) -> "Dataset":
        """Return the dataset under the names that a run's classes have now. Several old names may become one."""
        now = [aliases.get(name, name) for name in self.names]
        labels = {name: label for label, name in enumerate(dict.fromkeys(now))}
        relabelled = np.array([labels[name] for name in now], dtype=np.int64)[self.labels]
        return replace(self, labels=relabelled, names=list(labels))

    def rows_of(self, cells: Iterable[Cell]) -> np.ndarray:
        """Return the rows of these cells, in ascending order."""
        parts = [self.cells[cell] for cell in cells if cell in self.cells]
        return np.unique(np.concatenate(parts)) if parts else np.empty(0, dtype=np.int64)

    def relabel(self, labels: Mapping[str, int]) -> np.ndarray:
        """Return each image's label in a run's registry, or -1 if its class is not in ``labels``."""
        return np.array([labels.get(name, -1) for name in self.names], dtype=np.int64)[self.labels]

    @cached_property
    def leaders(self) -> np.ndarray:
        """For each image without a group, the first of its set of near copies. For any other, itself."""
        return self._leaders(np.ones(len(self.labels), dtype=bool))

    def _leaders(self, searched: np.ndarray) -> np.ndarray:
        loose = searched if self.groups is None else searched & (self.groups < 0)
        rows = np.flatnonzero(loose)
        small = Dataset.of(self.decoded(rows), rows, self.labels, self.names, near_copies.SIDE)
        cells = [np.searchsorted(rows, each[loose[each]]) for each in self.cells.values() if loose[each].any()]
        leaders = np.arange(len(self.labels))
        leaders[rows] = rows[near_copies.leaders(small.pixels, cells)]
        return leaders

    def held_out(self, fraction: float, *, with_copies: np.ndarray | None = None) -> np.ndarray:
        """Mark about this fraction of the images as held out of training. No class is held out whole.

        An image's group decides, or else its own pixels, so it stays on its side when files come and go.
        Among the images that ``with_copies`` marks, each near copy follows the first of its set.
        """
        if not fraction:
            return np.zeros(len(self.labels), dtype=bool)
        ties = self.marks["checksum"].astype(np.int64)
        if with_copies is not None:
            ties = ties[self._leaders(with_copies)]
        if self.groups is not None:
            ties = np.where(self.groups > 0, self.groups, ties)
        return sparing_classes(ties % 2**32 < fraction * 2**32, self.labels, ties)

    def select(self, rows: np.ndarray, labels: np.ndarray, data: DataSettings, compute: Compute) -> ImageSet:
        """Return some rows as an image set, copied to a GPU if they fit in ``data.resident_megabytes``."""
        pixels = torch.from_numpy(self.decoded(rows))
        scale, offset = normalisation(data)
        indices, targets = torch.from_numpy(rows), torch.from_numpy(labels[rows])
        groups = None if self.groups is None else move(torch.from_numpy(self.groups[rows]), compute.device)
        if compute.device.type != "cpu" and len(rows) * 3 * data.image_size**2 <= data.resident_megabytes * 2**20:
            return replace(ImageSet.of(pixels[indices], targets, scale, offset, compute), groups=groups)
        indices, targets, scale, offset = (move(each, compute.device) for each in (indices, targets, scale, offset))
        return ImageSet(pixels, indices, targets, scale, offset, compute, groups)
