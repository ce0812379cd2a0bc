"""Which files in a folder are which class's training or test images. docs/guide/data.md shows the layouts."""

from dataclasses import dataclass, field
from pathlib import Path

from can_flower.config import MAXIMUM_CLASSES, DataSettings, normal_name
from can_flower.data import split_rules
from can_flower.data.discovery.survey import Candidate, Survey, named_folders, survey_folder
from can_flower.data.files import scan, subfolders
from can_flower.data.split_rules import SplitFiles, SplitRequest
from can_flower.data.tasks import Cell
from can_flower.errors import InputError

ADVICE = "They go in a folder for each class, or beside a CSV table of file names and labels."


@dataclass
class Listing:
    """One split's files by domain and class, with what the user should be told of them."""

    files: dict[Cell, list[Path]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What was passed over."""
    warnings: list[str] = field(default_factory=list)
    training: list[Path] = field(default_factory=list)
    """Beside test images, the files that they should differ from."""
    groups: dict[Path, str] = field(default_factory=dict)
    """The group of each file that has one."""


def find_split(root: Path, split: SplitRequest, data: DataSettings) -> Listing | None:
    """List a split's files in order of domain and class, or return ``None`` if there is nothing to list or tell."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder.")
    listing = Listing()
    if data.domains:
        if any(split_rules.rank(path.name) < 2 for path in subfolders(root)):
            raise InputError(f"{root} has train/ at its top, but data.domains wants <domain>/<class>/ folders.")
        for folder in named_folders(root, listing.notes):
            _add(listing, survey_folder(folder, domain=True), normal_name(folder.name), split, data)
    else:
        found = survey_folder(root)
        if split != "test" and not (found.best("train", "") or found.best("test", "val")) and scan(root).all_pictures:
            raise InputError(" ".join(found.faults) or f"{root} has no labelled images. {ADVICE}")
        if not (_add(listing, found, "", split, data) or (split == "test" and listing.warnings)):
            return None
    listing.files = {cell: paths for cell, paths in sorted(listing.files.items()) if paths}
    if data.group == "folder":
        for (_, name), paths in listing.files.items():
            listing.groups |= {path: path.parent.name for path in paths if normal_name(path.parent.name) != name}
    count = len({name for _, name in listing.files})
    if count > MAXIMUM_CLASSES:
        raise InputError(f"{root} has {count:,} classes; the limit is {MAXIMUM_CLASSES:,}.")
    return listing


def _add(listing: Listing, found: Survey, domain: str, split: SplitRequest, data: DataSettings) -> bool:
    """Add one surveyed folder's files of the split to the listing, and return whether it has that split."""
    train = found.best("train", "")
    test = found.best("test", "val")
    if found.faults and not (train or domain) and (split == "train" or not test):
        raise InputError(" ".join(found.faults))
    if split != "test" or not train:  # Once in a run: sites tell of the folder, unless only the server has it.
        listing.warnings += found.warnings
        for candidate in found.candidates:
            serving = test if candidate.kind in ("test", "val") else train
            if serving and candidate not in (train, test):
                listing.warnings.append(f"Not used: {candidate.title}, because {serving.title} takes its place.")
    if test and split != "train":
        chosen, others = test.read(), train.read() if train else SplitFiles()
    elif train and split != "evaluation" and not test and (train.table or not train.kind):
        chosen, others = _seeded(train, found.root.parent if domain else found.root, split, data)
    elif train and split != "test":
        chosen, others = train.read(), SplitFiles()
        if split == "evaluation" and train.kind:
            listing.warnings.append(f"{found.root} has no test images, so its training images are scored.")
    else:
        return False
    for name, paths in chosen.files.items():
        listing.files.setdefault((domain, name), []).extend(paths)
    listing.notes += chosen.notes
    listing.training += [path for paths in others.files.values() for path in paths]
    return True


def _seeded(candidate: Candidate, top: Path, split: SplitRequest, data: DataSettings) -> tuple[SplitFiles, SplitFiles]:
    """Return one side of the seeded split, and with the test side also the training side."""
    whole = candidate.read()
    train, test = SplitFiles(notes=whole.notes), SplitFiles()
    for name, paths in whole.files.items():
        chosen = split_rules.seeded_tests([path.relative_to(top).as_posix() for path in paths], data)
        for path, is_test in zip(paths, chosen, strict=True):
            (test if is_test else train).files.setdefault(name, []).append(path)
    return (test, train) if split == "test" else (train, SplitFiles())
