"""Which files in a folder are which class's training or test images. docs/images.md shows the layouts."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from can_flower.config import MAXIMUM_CLASSES, DataSettings, normal_name
from can_flower.data.pictures import find_pictures, is_clutter, is_picture
from can_flower.data.tasks import Cell
from can_flower.errors import InputError

SPLIT_NAMES = {"train": ("train",), "test": ("test", "val")}
ANNOTATIONS = "val/val_annotations.txt"


@dataclass
class Listing:
    files: dict[Cell, list[Path]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What was passed over."""


def find_split(root: Path, split: str, data: DataSettings) -> Listing | None:
    """A split's files in order of domain and class, or ``None`` if the folder has no such split."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder.")
    listing = Listing()
    if data.domains:
        if _split_folders(root, "train"):
            raise InputError(f"{root} has train/ at its top, but data.domains wants <domain>/<class>/ folders.")
        for domain in _named_folders(root, listing):
            _add_domain(listing, domain, split, data)
    elif not any(_split_folders(root, each) for each in SPLIT_NAMES):
        if not _named_folders(root, Listing()):
            return None
        _add_unsplit(listing, root, "", split, data)
    elif not _add_split(listing, root, split, ""):
        return None
    listing.files = {cell: paths for cell, paths in sorted(listing.files.items()) if paths}
    return listing


def has_training_split(root: Path) -> bool:
    return bool(_split_folders(root, "train"))


def is_test_file(name: str, data: DataSettings) -> bool:
    """The seeded split. A file's own path decides, so it stays on its side when others come and go."""
    digest = hashlib.sha256(f"{data.split_seed}/{normal_name(name)}".encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:4]) < data.test_share * 2**32


def _add_domain(listing: Listing, folder: Path, split: str, data: DataSettings) -> None:
    domain = normal_name(folder.name)
    if any(_split_folders(folder, each) for each in SPLIT_NAMES):
        _add_split(listing, folder, split, domain)
    else:
        _add_unsplit(listing, folder, domain, split, data)


def _add_unsplit(listing: Listing, folder: Path, domain: str, split: str, data: DataSettings) -> None:
    top = folder.parent if domain else folder
    whole, inner = Listing(notes=listing.notes if split == "train" else []), _named_folders(folder, Listing())
    # Office-31 is distributed as <domain>/images/<class>/.
    nested = [path.name for path in inner] == ["images"] and _named_folders(inner[0], Listing())
    _add_classes(whole, inner[0] if nested else folder, domain)
    for cell, paths in whole.files.items():
        test = {path for path in paths if is_test_file(path.relative_to(top).as_posix(), data)}
        if len(test) == len(paths):  # No class is held out whole.
            test = set()
        listing.files.setdefault(cell, []).extend(path for path in paths if (path in test) == (split == "test"))


def _add_split(listing: Listing, root: Path, split: str, domain: str) -> bool:
    if split == "test" and (root / ANNOTATIONS).is_file():
        _add_annotated(listing, root / ANNOTATIONS, domain)
        return True
    folders = _split_folders(root, split)
    for folder in folders:
        _add_classes(listing, folder, domain)
    return bool(folders)


def _split_folders(root: Path, split: str) -> list[Path]:
    """In whatever case they are spelt. ImageNet-100 comes in parts, ``train.X1`` to ``train.X4`` and ``val.X``."""
    present = [path for path in sorted(root.iterdir()) if path.is_dir()]
    for pattern in (f"{name}{part}" for name in SPLIT_NAMES[split] for part in ("", r"\.x\d*")):
        if found := [path for path in present if re.fullmatch(pattern, path.name.lower())]:
            return found
    return []


def _add_classes(listing: Listing, folder: Path, domain: str) -> None:
    for path in _named_folders(folder, listing):
        listing.files.setdefault((domain, normal_name(path.name)), []).extend(pictures := list(find_pictures(path)))
        if not pictures:
            listing.notes.append(f"{path}: no images")


def _add_annotated(listing: Listing, annotations: Path, domain: str) -> None:
    """Tiny-ImageNet's flat ``val/images/``, or the class folders into which many users have sorted it."""
    found = {path.name: path for path in find_pictures(annotations.parent)}
    for number, line in enumerate(annotations.read_text("utf-8-sig", errors="replace").splitlines(), start=1):
        match line.split():
            case [name, label, *_] if name in found:
                listing.files.setdefault((domain, normal_name(label)), []).append(found.pop(name))
            case [name, _, *_]:
                listing.notes.append(f"{annotations}, line {number}: there is no {name}")
            case [_]:
                raise InputError(f"{annotations}, line {number}: expected a file's name, a tab and its class.")
    if found and not listing.files:
        raise InputError(f"{annotations} names none of the pictures beside it. Is it text in UTF-8?")
    listing.notes += [f"{path}: not in {annotations.name}" for path in found.values()]


def _named_folders(folder: Path, listing: Listing) -> list[Path]:
    entries = [path for path in sorted(folder.iterdir()) if not is_clutter(path.name)]
    folders = [path for path in entries if path.is_dir()]
    if len(folders) > MAXIMUM_CLASSES:
        raise InputError(f"{folder} has {len(folders):,} classes; the limit is {MAXIMUM_CLASSES:,}.")
    for path in folders:
        if any("\ud800" <= character <= "\udfff" for character in path.name):
            raise InputError(f"The name of the class folder {path} is not UTF-8. Rename it.")
    listing.notes += [f"{path}: not inside a class's folder" for path in entries if is_picture(path) and path.is_file()]
    return folders
