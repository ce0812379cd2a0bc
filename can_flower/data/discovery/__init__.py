"""Which files in a folder are which class's training or test images. docs/guide/data.md shows the layouts."""

from dataclasses import dataclass, field
from pathlib import Path

from can_flower.config import MAXIMUM_CLASSES, DataSettings
from can_flower.console import some_of
from can_flower.data import split_rules
from can_flower.data.class_names import Naming, describe_joined
from can_flower.data.discovery import grouping
from can_flower.data.discovery.filing import Filing, Plan
from can_flower.data.discovery.reading import Reading
from can_flower.data.discovery.sides import Sides
from can_flower.data.discovery.survey import survey
from can_flower.data.files import entries, folder_name, scan
from can_flower.data.split_rules import SplitRequest
from can_flower.data.tasks import Cell
from can_flower.errors import InputError

__all__ = ["ADVICE", "Filing", "Listing", "Plan", "filing_of", "find_split"]

ADVICE = "They go in a folder for each class, or beside a CSV table of file names and labels."


@dataclass
class Listing:
    """One split's files by domain and class, with what the user should be told of them."""

    files: dict[Cell, list[Path]] = field(default_factory=dict)
    groups: dict[Path, str] = field(default_factory=dict)
    """The group of each file that has one."""
    understood: list[str] = field(default_factory=list)
    """A few lines on the layout, the tables and their columns, the split and the groups."""
    notes: list[str] = field(default_factory=list)
    """What was passed over, and why."""
    warnings: list[str] = field(default_factory=list)
    unused: list[Path] = field(default_factory=list)
    """The files and folders that have no part in the layout."""
    copies: dict[Path, Path] = field(default_factory=dict)
    """The test pictures that are copies, each with its training picture."""
    drawn: dict[Path, Cell] = field(default_factory=dict)
    """Beside the training split, the pictures that the seeded split has drawn for testing."""


def find_split(
    root: Path, split: SplitRequest, data: DataSettings, cache: Path | None = None, *, secret: bool = False
) -> Listing | None:
    """List a split's files in order of domain and class, or return ``None`` if there is nothing to list or tell.

    ``cache`` keeps the thumbnails by which near copies are found. A ``secret`` folder is a deployed site's, whose
    settings come from the server.
    """
    listing, sides = Listing(), Sides(root, data, cache)
    readings = _readings(root, split, data, listing, secret)
    names = _class_names(root, readings, data)
    found = [_add(listing, sides, reading, domain, names, split) for domain, reading in readings.items()]
    if not (data.domains or any(found) or (split == "test" and (listing.warnings or listing.unused))):
        return None
    pictures = [*sides.train, *sides.unsplit, *(sides.test if split != "train" else ())]
    by_source = grouping.find_groups(readings.values(), pictures, data)
    if listing.understood:
        listing.understood += [grouping.describe(by_source, readings.values(), pictures, data)]
        listing.understood += [f"Labels: {some_of(joined)}."] if (joined := describe_joined(names)) else []
    listing.groups = {path: name for own in by_source.values() for path, name in own.items()}
    if sides.unsplit or (split == "train" and sides.train):
        grouping.require_asked(by_source, root, data, listing.warnings)
    told = sides.divide(listing.groups)
    if split == "train":
        listing.drawn = {path: cell for path, cell in sides.test.items() if path in sides.unsplit}
    else:
        listing.copies, more = sides.separate(listing.groups)
        listing.warnings += [*told, *more]
    for path, cell in (sides.train if split == "train" else sides.test).items():
        listing.files.setdefault(cell, []).append(path)
    listing.files = dict(sorted(listing.files.items()))
    listing.warnings += [f"Not used: {some_of(listing.unused)}."] if listing.unused else []
    return listing


def filing_of(root: Path, data: DataSettings, naming: Naming, *, secret: bool = False) -> Filing:
    """Read a folder as a run would, in order to add pictures to it or change their classes."""
    return Filing(root, _readings(root, "train", data, Listing(), secret), naming)


def _readings(
    root: Path, split: SplitRequest, data: DataSettings, listing: Listing, secret: bool
) -> dict[str, Reading]:
    """Read the folder, or each domain in it, and stop if one is in doubt."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder.")
    folders = {"": root}
    if data.domains:
        paths = [Path(entry.path) for entry in entries(root)]
        if any(path.is_dir() and split_rules.rank(path.name) < 2 for path in paths):
            raise InputError(f"{root} has train/ at its top, but data.domains wants <domain>/<class>/ folders.")
        folders = {folder_name(path): path for path in paths if path.is_dir()}
        listing.unused += [path for path in paths if not path.is_dir() and split != "test"]
    readings = {}
    for domain, path in folders.items():
        readings[domain] = reading = survey(top := scan(path), data, secret=secret)
        if reading.fault and (reading.train or split == "train" or not reading.test):
            raise reading.fault
        if top.all_pictures and not (reading.parts or domain or split == "test"):
            raise InputError(f"{root} has no labelled images. {ADVICE}")
    return readings


def _class_names(root: Path, readings: dict[str, Reading], data: DataSettings) -> dict[str, str]:
    """Map each label to its class."""
    parts = [part for reading in readings.values() for part in (reading.train, reading.test) if part]
    names = Naming(data.spellings).names_of(label for part in parts for label in part.labels.values())
    if (count := len(set(names.values()))) > MAXIMUM_CLASSES:
        raise InputError(f"{root} has {count:,} classes; the limit is {MAXIMUM_CLASSES:,}.")
    return names


def _add(
    listing: Listing, sides: Sides, reading: Reading, domain: str, names: dict[str, str], split: SplitRequest
) -> bool:
    """Add one reading's pictures to the sides and its words to the listing, and return whether it has the split."""
    train, test = reading.train, reading.test
    is_ours = bool(train and not test and (train.table or not train.kind) and split != "evaluation")
    if split == "evaluation" and train and not test:
        if train.kind:
            listing.warnings.append(f"{reading.base} has no test images, so its training images are scored.")
        train, test = None, train
    for part, side in ((train, sides.unsplit if is_ours else sides.train), (test, sides.test)):
        side.update((path, (domain, names[label])) for path, label in (part.labels.items() if part else ()))
    if train and is_ours:
        sides.bases[domain] = reading.base.parent if domain else reading.base
    if split != "test" or not train:  # Once in a run: sites tell of the folder, unless only the server has it.
        lines = reading.describe(sides.data.test_share if is_ours else 0)
        listing.understood += [f"{domain}: {line}" if domain else line for line in lines]
        listing.warnings += reading.warnings
        listing.unused += reading.unused
    chosen = train if split == "train" else test
    listing.notes += chosen.notes if chosen else []
    return bool(chosen or is_ours)
