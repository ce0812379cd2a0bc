"""What a folder holds: which of its folders and tables are splits, and what is left over."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from can_flower.config import MAXIMUM_CLASSES, normal_name
from can_flower.console import some_of
from can_flower.data import split_rules
from can_flower.data.discovery.table_labels import PictureIndex
from can_flower.data.discovery.tables import WORKBOOKS, is_table
from can_flower.data.files import entries, is_picture, scan, subfolders
from can_flower.data.split_rules import SplitFiles
from can_flower.errors import InputError

ANNOTATIONS = "val/val_annotations.txt"
HOLDERS = ("images", "image", "imgs", "img", "unlabelled", "unlabeled")
"""Names of folders that hold pictures without being a class."""


@dataclass
class Candidate:
    """Labelled pictures that may serve as a split."""

    title: str
    kind: str
    """``train``, ``test``, ``val``, or nothing if they are not split."""
    rank: int
    read: Callable[[], SplitFiles]
    table: Path | None = None


@dataclass
class Survey:
    """The candidates for splits that a folder holds, with what the user should be told of it."""

    root: Path
    candidates: list[Candidate] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """Why a table that might have held the training labels does not serve."""

    def best(self, *kinds: str) -> Candidate | None:
        """Return the best candidate of these kinds. Folders go before tables, and two equal tables are refused."""
        candidates = [candidate for candidate in self.candidates if candidate.kind in kinds]
        best = min(candidates, key=lambda each: (not each.kind, bool(each.table), each.rank), default=None)
        if best and best.table:
            for other in candidates:
                if other.table != best.table and (other.kind, other.rank) == (best.kind, best.rank):
                    raise InputError(f"Both {best.table} and {other.table} label the pictures. Move one away.")
        return best


def survey_folder(root: Path, *, domain: bool = False) -> Survey:
    """Find the candidates for splits in a folder. Only names and tables are read, and no picture."""
    found = Survey(root)
    folders = subfolders(root)
    filled = set(filter(_has_pictures, folders))
    rest = _take_splits(found, folders, filled)
    if domain and not found.candidates and _has_classes(root):
        _add_unsplit(found, filled, _tables(root, []))
        return found
    tables = _tables(root, [folder for folder in rest if folder not in filled or split_rules.kind_of(folder.name)])
    unused = _add_tables(found, tables, rest)
    if not (found.candidates or domain):
        return _without_table(found, filled, unused)
    _name_unused(found, unused)
    return found


def named_folders(folder: Path, notes: list[str]) -> list[Path]:
    """List the subfolders, whose names are classes or domains, and note the pictures that lie outside them."""
    folders = subfolders(folder)
    if len(folders) > MAXIMUM_CLASSES:
        raise InputError(f"{folder} has {len(folders):,} classes; the limit is {MAXIMUM_CLASSES:,}.")
    for path in folders:
        if any("\ud800" <= character <= "\udfff" for character in path.name):
            raise InputError(f"The name of the class folder {path} is not UTF-8. Rename it.")
    notes += [f"{path}: not inside a class's folder" for path in _loose_pictures(folder)]
    return folders


def _files(folder: Path) -> Iterable[Path]:
    return (Path(entry.path) for entry in entries(folder) if entry.is_file())


def _loose_pictures(folder: Path) -> list[Path]:
    return list(filter(is_picture, _files(folder)))


def _has_pictures(folder: Path) -> bool:
    try:
        return any(scan(folder).all_pictures)
    except PermissionError:
        return False


def _tables(root: Path, folders: list[Path]) -> list[Path]:
    readable = [folder for folder in folders if os.access(folder, os.R_OK | os.X_OK)]
    places = dict.fromkeys([root, *readable, *map(_inside, readable)])
    return [path for place in places for path in _files(place) if is_table(path)]


def _inside(folder: Path) -> Path:
    """Step into a folder's only subfolder if that is ``images/``, or repeats a split's name as archives do.

    A folder named "train" that holds pictures itself is a class, not a split.
    """
    filled = (path for path in subfolders(folder) if _has_pictures(path))
    only, other = next(filled, None), next(filled, None)
    if not only or other or (only.name == "train" and _loose_pictures(only)):
        return folder
    doubled = only.name.lower() == folder.name.lower() and split_rules.kind_of(folder.name)
    return only if doubled or only.name.lower() in HOLDERS else folder


def _has_classes(folder: Path) -> bool:
    """Return whether a folder has subfolders of pictures, other than splits without labels."""
    names = [path.name for path in subfolders(_inside(folder)) if _has_pictures(path)]
    plain = [name for name in names if split_rules.is_plain(name)]
    return len(plain) < len(names) and len(set(map(split_rules.kind_of, plain))) < 2


def _take_splits(found: Survey, folders: list[Path], filled: set[Path]) -> list[Path]:
    """Add the splits that are sorted into classes, and return the other folders."""
    if (annotations := found.root / ANNOTATIONS).is_file():
        found.candidates.append(Candidate(str(annotations.parent), "val", -1, partial(_read_annotated, annotations)))
        folders = [folder for folder in folders if folder != annotations.parent]
    named = [folder for folder in folders if split_rules.kind_of(folder.name)]
    taken = [each for each in named if each in filled and any(map(_has_pictures, subfolders(_inside(each))))]
    kinds = {split_rules.kind_of(folder.name) for folder in taken}
    usual = any(split_rules.rank(folder.name) < len(split_rules.PREFERRED) for folder in taken)
    if not (usual or found.candidates or kinds > {"train"} or filled <= set(named)):  # Beside classes, it is one more.
        taken = []
    if "train" not in kinds and (taken or not filled):  # A site may have no images yet.
        taken += [folder for folder in named if folder not in filled and folder.name.lower() == "train"]
    groups: dict[tuple[int, str], list[Path]] = {}
    for folder in taken:
        rank = split_rules.rank(folder.name)
        groups.setdefault((rank, "" if rank < len(split_rules.PREFERRED) else folder.name), []).append(folder)
    for (rank, _), group in groups.items():
        read = partial(_read_folders, list(map(_inside, group)))
        found.candidates.append(Candidate(some_of(group), split_rules.kind_of(group[0].name), rank, read))
    return [folder for folder in folders if folder not in taken]


def _without_table(found: Survey, filled: set[Path], unused: list[Path]) -> Survey:
    """Take the folders for classes, unless the only one wraps the data, as unpacking an archive leaves it."""
    if len(filled) == 1 and not split_rules.is_plain((only := min(filled)).name) and _may_wrap(only):
        inner = survey_folder(only)
        if inner.candidates:
            inner.warnings += found.warnings
            unsplit = not any(candidate.kind or candidate.table for candidate in inner.candidates)
            if unsplit and inner.root == only and only.name.lower() not in HOLDERS:
                inner.warnings.append(f"The folders in {only} are the classes. If it is one class, put it in train/.")
            _name_unused(inner, [path for path in unused if path != only])
            return inner
        found.faults += inner.faults
    if _has_classes(found.root) and not (found.faults and len(filled) == 1):
        _add_unsplit(found, filled, [path for path in unused if not path.is_dir() and not is_picture(path)])
    else:
        _name_unused(found, unused)
    return found


def _may_wrap(folder: Path) -> bool:
    inner = [path.name for path in subfolders(folder)]
    return not _loose_pictures(folder) or bool(_tables(folder, [])) or any(map(split_rules.is_plain, inner))


def _add_unsplit(found: Survey, filled: set[Path], unused: list[Path]) -> None:
    found.candidates.append(Candidate(str(found.root), "", 0, partial(_read_folders, [_inside(found.root)])))
    if doubtful := [folder for folder in filled if split_rules.is_plain(folder.name) and folder.name != "train"]:
        found.warnings.append(f"{min(doubtful)} is taken for a class, as the folders beside it are.")
    _name_unused(found, unused)


def _name_unused(found: Survey, unused: list[Path]) -> None:
    if unused:
        found.warnings.append(f"Not used: {some_of(unused)}.")


def _read_folders(folders: list[Path]) -> SplitFiles:
    classes = SplitFiles()
    for path in (path for folder in folders for path in named_folders(folder, classes.notes)):
        pictures = list(scan(path).all_pictures)
        classes.files.setdefault(normal_name(path.name), []).extend(pictures)
        if not pictures:
            classes.notes.append(f"{path}: no images")
    return classes


def _read_annotated(annotations: Path) -> SplitFiles:
    """Read Tiny-ImageNet's flat ``val/images/``, or the class folders into which many users have sorted it."""
    classes = SplitFiles()
    found = {path.name: path for path in scan(annotations.parent).all_pictures}
    for number, line in enumerate(annotations.read_text("utf-8-sig", errors="replace").splitlines(), start=1):
        match line.split():
            case [name, label, *_] if name in found:
                classes.files.setdefault(normal_name(label), []).append(found.pop(name))
            case [name, _, *_]:
                classes.notes.append(f"{annotations}, line {number}: there is no {name}")
            case [_]:
                raise InputError(f"{annotations}, line {number}: expected a file's name, a tab and its class.")
    if found and not classes.files:
        raise InputError(f"{annotations} names none of the pictures beside it. Is it text in UTF-8?")
    classes.notes += [f"{path}: not in {annotations.name}" for path in found.values()]
    return classes


def _add_tables(found: Survey, tables: list[Path], folders: list[Path]) -> list[Path]:
    """Add the splits that tables make of the pictures at the top and in ``folders``. Return what is left over."""
    loose = _loose_pictures(found.root)
    if not (tables and (loose or any(map(_has_pictures, folders)))):
        return [*folders, *(table for table in tables if table.parent == found.root), *loose]
    pictures = [
        path for folder in subfolders(found.root) if _has_pictures(folder) for path in scan(folder).all_pictures
    ]
    index = PictureIndex(found.root, [*loose, *pictures], {"", *(folder.name for folder in folders)})
    unused = []
    saved = {table.with_suffix("") for table in tables if table.suffix.lower() not in WORKBOOKS}
    for table in sorted(tables, key=lambda table: split_rules.rank(index.split_of(table))):
        if "submission" in table.stem.lower():  # Kaggle's example, whose labels are made up.
            unused.append(table)
        elif not (table.suffix.lower() in WORKBOOKS and table.with_suffix("") in saved):
            try:
                for name, classes in index.label(table).items():
                    title = f"{table} ({name})" if name not in ("", table.stem.lower()) else str(table)
                    read = partial(index.with_unlisted, classes, table)
                    candidate = Candidate(title, split_rules.kind_of(name), split_rules.rank(name), read, table)
                    found.candidates.append(candidate)
            except InputError as error:
                found.warnings.append(f"A table is not used: {error}")
                if split_rules.kind_of(index.split_of(table)) in ("", "train"):
                    found.faults.append(str(error))
    serving = [candidate.table for candidate in found.candidates if candidate.table]
    if index.may_be_sorted and serving:
        found.warnings.append(f"The classes come from {serving[0]}, and not from the folders' names.")
    used = set(map(index.top, [*index.listed, *serving]))
    loose = [] if any(path in index.listed for path in loose) else loose
    return [*(folder for folder in folders if folder.name not in used), *unused, *loose]
