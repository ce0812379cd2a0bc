"""How a site's ledger differs from its folder: corrected labels, erased pictures, and those that must hide them."""

import numpy as np

from can_flower.data.dataset import Dataset
from can_flower.data.images import ImageSet
from can_flower.data.marks import labelled, places_in
from can_flower.data.tasks import registry
from can_flower.messages.envelope import Correction
from can_flower.storage.ledger import UNKNOWN, Ledger, State
from client_app.site.images import SiteImages


class Differences:
    """Each array has a value for each entry of the ledger. ``network`` is the hash of the head's feature extractor."""

    def __init__(self, images: SiteImages, ledger: Ledger, network: str = "") -> None:
        self.images = images
        self.entries = entries = ledger.entries
        self.batches = ledger.header.batches
        dataset, pictures = images.dataset, images.marks["picture"]
        self.names = registry([images.envelope.classes, dataset.names])
        self.labels = images.present_labels(entries["label"])
        self.persons = np.where(entries["group"] > 0, entries["group"], entries["picture"])
        self.rows = places_in(entries["picture"], pictures)
        """Where the picture is in the folder, or -1."""
        self.learnt = entries["state"] == State.LEARNT
        self.erased = self.learnt & np.isin(entries["picture"], images.erased_pictures)
        summed_alike = np.array([bool(network) and each.network == network for each in self.batches], dtype=bool)
        self.exact = self.learnt & summed_alike[entries["batch"]]
        """Whether the picture's features are in the head as this network gives them."""

        today = dataset.relabel({name: label for label, name in enumerate(self.names)})
        in_folder, in_ledger = labelled(pictures, today), labelled(entries["picture"], self.labels)
        self.unchanged = np.isin(in_ledger, in_folder) & ~self.erased
        unclaimed = ~np.isin(in_folder, in_ledger) & ~images.is_erased
        self.targets = np.append(today[unclaimed], UNKNOWN)[places_in(entries["picture"], pictures[unclaimed])]
        """The label that a corrected picture has now."""
        self.corrected = self.learnt & ~self.unchanged & (self.targets != UNKNOWN) & (self.labels != UNKNOWN)

    def corrections(self) -> list[Correction]:
        """List the pairs of a former label and a present class."""
        pairs = zip(self.labels[self.corrected].tolist(), self.targets[self.corrected].tolist(), strict=True)
        return [(former, self.names[target]) for former, target in sorted(set(pairs))]

    def moved(self, correction: Correction) -> np.ndarray:
        """Mark the pictures of one such pair."""
        former, name = correction
        target = self.names.index(name) if name in self.names else UNKNOWN
        return self.corrected & (self.labels == former) & (self.targets == target)

    def movable(self, correction: Correction, minimum_count: int) -> np.ndarray:
        """Mark those of them that the head can follow, or none if that would lay an earlier sum bare."""
        moved = self.moved(correction) & self.exact
        nearest = self._fewest_after_subtracting(moved, correction[0], minimum_count)
        is_bare = 0 < nearest < min(minimum_count, self.count_persons(moved))
        return moved & (not is_bare)

    def erasable(self) -> np.ndarray:
        """Mark the erased pictures that can be subtracted."""
        at_hand = (self.rows >= 0) | np.isin(self.entries["picture"], list(self.images.copies()))
        return self.erased & self.exact & at_hand

    def with_cover(self, erased: np.ndarray, minimum_count: int) -> tuple[np.ndarray, bool]:
        """Add other persons' pictures to these, class by class, until no subtraction leaves fewer than the minimum.

        Also return whether there were enough. Those of the same batch go first, and then the lowest hash, so that
        a repeated request takes the same.
        """
        taken, enough = erased.copy(), True
        for label in np.unique(self.labels[erased]).tolist():
            own = self.labels == label
            others = np.flatnonzero(own & self.exact & self.unchanged)
            elsewhere = ~np.isin(self.entries["batch"][others], self.entries["batch"][erased & own])
            order = others[np.lexsort((self.entries["picture"][others], elsewhere))]
            candidates = iter(dict.fromkeys(self.persons[order].tolist()))
            while self._is_too_few(taken & own, label, minimum_count):
                if (person := next(candidates, None)) is None:
                    enough = False
                    break
                taken[others[self.persons[others] == person]] = True
        return taken, enough

    def count_persons(self, chosen: np.ndarray) -> int:
        return len(np.unique(self.persons[chosen]))

    def by_batch(self, chosen: np.ndarray, labels: np.ndarray) -> list[tuple[int, ImageSet]]:
        """Return the chosen pictures under these labels, batch by batch."""
        batches = self.entries["batch"]
        return [
            (each, self._select(chosen & (batches == each), labels)) for each in np.unique(batches[chosen]).tolist()
        ]

    def _select(self, chosen: np.ndarray, labels: np.ndarray) -> ImageSet:
        """Return pictures from the folder, or if their files are gone from the copies that ``erase`` has made."""
        images, rows = self.images, self.rows[chosen]
        side, copies = images.settings.data.image_size, images.copies()
        pixels = np.empty((len(rows), side, side, 3), np.uint8)
        pixels[rows >= 0] = images.dataset.decoded(rows[rows >= 0])[rows[rows >= 0]]
        for place in np.flatnonzero(rows < 0):
            copy = copies[int(self.entries["picture"][chosen][place])]
            pixels[place] = np.fromfile(copy, np.uint8).reshape(side, side, 3)
        own = labels[chosen].astype(np.int64)
        return Dataset(pixels, own, self.names).select(np.arange(len(rows)), own, images.settings.data, images.compute)

    def _is_too_few(self, chosen: np.ndarray, label: int, minimum_count: int) -> bool:
        nearest = self._fewest_after_subtracting(chosen, label, minimum_count)
        return self.count_persons(chosen) < minimum_count or 0 < nearest < minimum_count

    def _fewest_after_subtracting(self, chosen: np.ndarray, label: int, minimum_count: int) -> int:
        """Count the fewest persons that the sum of the chosen pictures can cover, less any earlier sums of their class.

        Taking a batch's sum away leaves the rest of that batch in place of those chosen from it. That gains nothing if
        the other sites' pictures are in it too, as they always are where this site had less than the minimum.
        """
        fewest = np.zeros(len(chosen), dtype=bool)
        for batch in np.unique(self.entries["batch"][chosen]).tolist():
            members = self.learnt & (self.labels == label) & (self.entries["batch"] == batch)
            is_alone = label not in self.batches[batch].mixed and self.count_persons(members) >= minimum_count
            sides = [members & chosen, members & ~chosen] if is_alone else [members & chosen]
            fewest |= min(sides, key=self.count_persons)
        return self.count_persons(fewest)
