"""What a site's folder holds and what is wrong with it."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from can_flower.config import DataSettings
from can_flower.console import ITEMS_SHOWN, track
from can_flower.data import discovery, duplicates, twins
from can_flower.data.partition import site_folders
from can_flower.data.pictures import UnreadableError, decode, unused_bits
from can_flower.data.tasks import Cell, path_of
from can_flower.errors import InputError, SitesError


def check_folder(root: Path, **settings: object) -> Iterator[str]:
    """Yield lines that describe the folder under these ``data`` settings. What would stop a run raises after them."""
    data = DataSettings.parse({**settings, "source": "folders", "path": root}, "data.")
    if not data.site_folders:
        try:
            yield from _check_source(root, data)
            return
        except SitesError as error:
            root = error.home
    sites, faults = site_folders(data.model_copy(update={"path": root})), []
    yield f"Layout: {len(sites)} sites in {root}. Run it with data.site_folders=true, or data.domains=true for domains."
    for name, own in sites.items():
        yield from ("", f"Site {name}")
        try:
            yield from _check_source(own.path or root, own)
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError("\n".join(faults))


def _check_source(root: Path, data: DataSettings) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="can-flower-") as cache:
        listings = {split: discovery.find_split(root, split, data, Path(cache)) for split in ("train", "test")}
    if not any(listing and (listing.files or listing.notes) for listing in listings.values()):
        raise InputError(f"{root} has no train/ folder with images. {discovery.ADVICE} For domains, add --domains.")
    found = Findings(data.bits)
    counts = {split: found.read(split, listing or discovery.Listing()) for split, listing in listings.items()}
    train, test = counts["train"], counts["test"]

    yield from _table(train, test, domains=data.domains)
    yield from found.understood
    yield from (f"Skipped {note}" for note in found.skipped)
    if found.skipped:
        yield f"{len(found.skipped)} skipped in all."
    yield from [*found.warnings, *([] if data.bits else unused_bits(found.peaks))]
    yield from twins.warnings([{name for _, name in train | test}], data.spellings)
    if not listings["train"]:
        yield "There is no train/ folder: this can serve a deployment's server, but not a site."
    elif not train:
        found.faults.append(f"{root} has no readable image in a class's folder to train on.")
    if not test:
        yield "There are no test images. A deployed site needs none."
    elif train:
        yield from (f"No test images of {path_of(cell)}" for cell in train if cell not in test)
        yield from (f"No training images of {path_of(cell)}" for cell in test if cell not in train)

    if found.faults:
        raise InputError("\n".join(found.faults))


@dataclass
class Findings:
    """What reading a folder's images has shown. Only the ``faults`` would stop a run."""

    bits: int | None
    understood: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    peaks: list[int | None] = field(default_factory=list)
    """The brightest value of each 16-bit image."""

    def read(self, split: str, listing: discovery.Listing) -> Counter[Cell]:
        """Decode every image of a split, and count the readable ones."""
        files, counts = listing.files, Counter[Cell]()
        self.understood += listing.understood
        self.skipped += listing.notes
        self.warnings += listing.warnings
        self.warnings += duplicates.under_two_classes(files, every=True)
        self.warnings += [f"Not used either: {path}" for path in listing.unused[ITEMS_SHOWN:]]
        self.warnings += [f"Another copy: {copy} = {path}" for copy, path in listing.copies.items()][ITEMS_SHOWN:]
        for cell, path in track([(key, each) for key in files for each in files[key]], f"Reading {split}"):
            try:
                self.peaks.append(decode(path, 8, self.bits)[1])
                counts[cell] += 1
            except UnreadableError as error:
                self.skipped.append(str(error))
            except InputError as error:
                self.faults.append(str(error))
        return counts


def _table(train: Counter[Cell], test: Counter[Cell], *, domains: bool) -> Iterator[str]:
    cells = sorted(train | test)
    yield f"{'train':>8} {'test':>8}  class"
    yield from (f"{train[cell]:8} {test[cell]:8}  {path_of(cell)}" for cell in cells)
    of_domains = f" and {len({domain for domain, _ in cells})} domains" if domains else ""
    yield f"{train.total():8} {test.total():8}  in {len({name for _, name in cells})} classes{of_domains}"
