"""The files below a folder, listed once."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path

from can_flower.config import normal_name
from can_flower.console import some_of, warn
from can_flower.data import dicom
from can_flower.data.pictures import SUFFIXES
from can_flower.errors import InputError

MAXIMUM_DEPTH = 100
CLUTTER = (
    *("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"),
    *("Thumbs.db", "desktop.ini", "Desktop.ini", "Icon\r"),
)


@dataclass(eq=False)
class Folder:
    """What a folder holds, in order of name and without clutter."""

    path: Path
    folders: list["Folder"] = field(default_factory=list)
    pictures: list[Path] = field(default_factory=list)
    """The files that are pictures by their suffix, or DICOM, whether or not we can read them."""
    others: list[Path] = field(default_factory=list)
    fault: str = ""
    """Why it was not listed."""
    target: Path | None = None
    """Where it leads, if it is a link that is followed."""

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def all_pictures(self) -> list[Path]:
        """The pictures at any depth, in order of path."""
        below = [path for folder in self.folders for path in folder.all_pictures]
        return sorted([*self.pictures, *below]) if self.pictures and below else self.pictures or below

    @cached_property
    def filled(self) -> list["Folder"]:
        """The subfolders that hold pictures."""
        return [folder for folder in self.folders if folder.all_pictures]

    def walk(self) -> Iterator["Folder"]:
        """Yield this folder and every one below it."""
        yield self
        for folder in self.folders:
            yield from folder.walk()

    def without(self, removed: Collection["Folder"]) -> "Folder":
        """Return this folder as it would be without the pictures of some of those below it."""
        if not removed:
            return self
        if self in removed:
            return replace(self, folders=[], pictures=[])
        kept = [folder for folder in self.folders if folder.others or folder not in removed]
        return replace(self, folders=[folder.without(removed) for folder in kept])

    def faults(self) -> list[str]:
        """Name each folder that was not listed, with the cause."""
        return [f"{folder.path}: {folder.fault}" for folder in self.walk() if folder.fault]


def scan(root: Path) -> Folder:
    """List everything below a folder. A link is followed unless it leads back up, or to where another one did."""
    followed: set[Path] = set()

    def visit(path: Path, above: list[Path]) -> Folder:
        if len(path.parts) - len(root.parts) > MAXIMUM_DEPTH:
            top = root / path.relative_to(root).parts[0]
            raise InputError(f"{top} has folders nested more than {MAXIMUM_DEPTH} deep, the limit.")
        folder = Folder(path)
        for entry in entries(path):
            inner = path / entry.name
            if not inner.is_dir():
                (folder.pictures if _is_picture(inner) else folder.others).append(inner)
                continue
            real = inner.resolve() if entry.is_symlink() else above[-1] / entry.name
            if entry.is_symlink() and (real in followed or any(each.is_relative_to(real) for each in above)):
                folder.folders.append(Folder(inner, fault=f"a link to {real}, which is not followed"))
            elif not os.access(inner, os.R_OK | os.X_OK):
                folder.folders.append(Folder(inner, fault="no permission to read it"))
            elif entry.is_symlink():
                followed.add(real)
                folder.folders.append(replace(visit(inner, [*above, real]), target=real))
            else:
                folder.folders.append(visit(inner, [*above, real]))
        return folder

    return visit(root, [root.resolve()])


def find_pictures(root: Path) -> list[Path]:
    """List the pictures at any depth below a folder, and warn of all else that it holds."""
    top = scan(root)
    others = [path for folder in top.walk() for path in folder.others]
    if others:
        warn(f"Not read, since they are no pictures: {some_of(others)}.")
    for note in top.faults():
        warn(f"skipped {note}")
    return top.all_pictures


def folder_name(folder: Path) -> str:
    """Return the name of a class's or a domain's folder."""
    if any("\ud800" <= character <= "\udfff" for character in folder.name):
        raise InputError(f"The name of the class folder {folder} is not UTF-8. Rename it.")
    return normal_name(folder.name)


def lies_within(path: Path, *roots: Path | None) -> bool:
    """Return whether a path, with its links followed, is in one of those folders that are given."""
    real = path.resolve()
    return any(real.is_relative_to(root.resolve()) for root in roots if root)


def free_name(wanted: Path, taken: set[str]) -> Path:
    """Return this path, with a number after its stem if a file is there or the stem is ``taken``, and take that."""
    names = chain([wanted], (wanted.with_stem(f"{wanted.stem}-{number}") for number in count(2)))
    path = next(each for each in names if not (each.stem.casefold() in taken or os.path.lexists(each)))
    taken.add(path.stem.casefold())
    return path


def subfolders(folder: Path) -> list[Path]:
    """List the folders in a folder, in order of name and without clutter."""
    return [path for entry in entries(folder) if (path := Path(entry.path)).is_dir()]


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """List what a folder holds, in order of name, without hidden files and those that programs leave behind."""
    kept = (each for each in os.scandir(folder) if not (each.name.startswith((".", "~$")) or each.name in CLUTTER))
    return sorted(kept, key=lambda entry: entry.name)


def _is_picture(path: Path) -> bool:
    """Return whether a file is meant as a picture. A broken link is, and a pipe, which may never end, is not."""
    if path.suffix.lower() in SUFFIXES:
        return path.is_file() or not path.exists()
    return path.is_file() and dicom.is_dicom(path)
