"""The layouts in which folders alone say each picture's class. Each is a function that returns ``None`` for others."""

import re
from pathlib import Path

from can_flower.config import MAXIMUM_CLASSES, DataSettings, normal_name
from can_flower.console import some_of
from can_flower.data import split_rules
from can_flower.data.discovery import masks
from can_flower.data.discovery.holders import HOLDERS, inside
from can_flower.data.discovery.reading import Part, Reading
from can_flower.data.files import Folder, folder_name
from can_flower.data.split_rules import is_plain, kind_of
from can_flower.errors import ChoiceError, InputError

ANNOTATIONS = "val/val_annotations.txt"
GROUP_FOLDER = re.compile(r"(patient|subject|participant|case|lesion|specimen|slide|burst)[\W_]*(id)?[\W_]*\d+", re.I)
NUMBERED_FOLDER = re.compile(r"(?!class|label|cat|grade|stage|type|level)[^\W\d_]+[\W_]*\d+", re.I)
"""Such as ``batch_1`` or ``P07``, which are no classes."""


def split_folders(home: Folder, data: DataSettings) -> Reading | None:
    """Read ``<split>/<class>/``."""
    reading, named = Reading("<split>/<class>/", home.path), [each for each in home.folders if kind_of(each.name)]
    if (annotations := home.path / ANNOTATIONS).is_file():
        val = next(each for each in named if each.path == annotations.parent)
        reading.parts.append(_annotated(val, annotations))
        reading.known.update([annotations, *val.all_pictures])
        named.remove(val)
    splits = [each for each in named if inside(each).filled]
    is_usual = any(split_rules.rank(each.name) < len(split_rules.PREFERRED) for each in splits)
    kinds = {kind_of(each.name) for each in splits}
    if not (is_usual or reading.parts or kinds > {"train"} or all(kind_of(each.name) for each in home.filled)):
        return None  # Beside classes, it is one more.
    if "train" not in kinds and (splits or not home.filled):  # A site may have no images yet.
        splits += [each for each in named if not each.all_pictures and each.name.lower() == "train"]
    pieces: dict[int | str, list[Folder]] = {}
    for folder in splits:
        rank = split_rules.rank(folder.name)
        pieces.setdefault(rank if rank < len(split_rules.PREFERRED) else folder.name, []).append(folder)
    for folders in pieces.values():
        reading.parts.append(part := Part(some_of([each.path for each in folders]), folders[0].name))
        for folder in folders:
            _add_classes(reading, part, inside(folder), data)
    return reading if reading.parts else None


def split_classes(home: Folder, data: DataSettings) -> Reading | None:
    """Read ``<class>/<split>/``, where each class has its own training folder."""
    splits = [split for folder in inside(home).filled for split in folder.filled]
    if not (data.split_lists and splits and all(kind_of(each.name) and not inside(each).filled for each in splits)):
        return None
    if not all(any(kind_of(each.name) == "train" for each in folder.filled) for folder in inside(home).filled):
        return None
    reading, parts = Reading("<class>/<split>/", home.path), dict[str, Part]()
    for split in splits:
        part = parts.setdefault(split.name.lower(), Part(f"{inside(home).path}/*/{split.name}", split.name))
        part.labels |= dict.fromkeys(split.all_pictures, folder_name(split.path.parent))
    reading.parts += parts.values()
    return reading


def class_folders(home: Folder, data: DataSettings) -> Reading | None:
    """Read ``<class>/``. Folders such as ``train`` and ``test`` that hold only loose pictures are no classes."""
    folders = inside(home).filled
    plain = [each for each in folders if is_plain(each.name)]
    if len(plain) == len(folders) or len({kind_of(each.name) for each in plain}) > 1:
        return None
    reading = Reading("<class>/", home.path, [Part(str(home.path), "")])
    _add_classes(reading, reading.parts[0], inside(home), data)
    for folder in [each for each in plain if each.name != "train"][:1]:
        reading.doubts.append(f"{folder.path} is taken for a class, as the folders beside it are.")
    return reading


def shared_subfolders(reading: Reading) -> list[str]:
    """Return the folders that hold the pictures in every class, if they could be the classes themselves."""
    inner: dict[str, set[str]] = {}
    for path, label in reading.labels().items():
        inner.setdefault(label, set()).add(reading.subfolders[path])
    names = sorted(set().union(*inner.values()))
    are_shared = len(inner) > 1 and len(names) > 1 and all(len(each) == len(names) for each in inner.values())
    return names if are_shared and all(names) and not all(map(NUMBERED_FOLDER.fullmatch, names)) else []


def subfolder(path: Path, depth: int, label: str = "") -> str:
    """Return a picture's first folder from this depth on that may be a group, or an empty string."""
    steps = path.parts[depth:-1]
    return next((step for step in steps if not (step.lower() in HOLDERS or step == label or kind_of(step))), "")


def _add_classes(reading: Reading, part: Part, folder: Folder, data: DataSettings) -> None:
    """Add the pictures in a folder's ``<class>/``, or in its ``<group>/<class>/``."""
    if len(folder.folders) > MAXIMUM_CLASSES:
        raise InputError(f"{folder.path} has {len(folder.folders):,} classes; the limit is {MAXIMUM_CLASSES:,}.")
    by_top, repeated = _has_groups_on_top(folder, data), _links_within(folder)
    if not (by_top or part.kind or data.label or data.group == "folder") and _may_be_groups(folder):
        doubt = f"The classes may be the numbered folders in {folder.path}, or the few folders inside each"
        advice = "Set data.label=folder for the first, or data.group=top for <group>/<class>/"
        at_site = "A deployed site puts its classes in train/ for the first, or has `group: top` in its policy"
        reading.fault = ChoiceError(f"{doubt}. {advice}. {at_site}.")
    left_out = {path for link in repeated for path in link.all_pictures}
    part.notes += [f"{link.path}: a link to {link.target}, which is not followed" for link in repeated]
    for holder in map(inside, folder.filled) if by_top else [folder]:
        part.notes += [f"{path}: not inside a class's folder" for path in holder.pictures]
        reading.known.update(holder.pictures)
        for each in holder.folders:
            name, made = folder_name(each.path), masks.within_class(each)
            pictures = [path for path in each.all_pictures if not (path in made or path in left_out)]
            part.labels |= dict.fromkeys(pictures, name)
            reading.masks += sorted(made)
            reading.subfolders |= {path: subfolder(path, len(each.path.parts)) for path in pictures}
            if by_top:
                reading.groups.setdefault("the folders above the classes", {}).update(
                    dict.fromkeys(pictures, holder.path.parts[len(folder.path.parts)])
                )
            if not (each.all_pictures or each.others or each.folders or each.fault):
                part.notes.append(f"{each.path}: no images")
                reading.known.add(each.path)
    reading.known |= left_out | {folder.path}
    if by_top:
        reading.layout = reading.layout.replace("<group>/", "").replace("<class>", "<group>/<class>")


def _has_groups_on_top(folder: Folder, data: DataSettings) -> bool:
    """Return whether a folder holds ``<group>/<class>/``, by ``data.group`` or by the groups' names."""
    are_named = all(GROUP_FOLDER.fullmatch(top.name) and inside(top).filled for top in folder.filled)
    return data.group == "top" or bool(folder.filled and are_named and data.label != "folder")


def _may_be_groups(folder: Folder) -> bool:
    """Return whether many folders that differ only in a number hold the same few subfolders."""
    tops = folder.filled
    inner = {each.name for top in tops for each in top.filled if each.name.lower() not in HOLDERS}
    shapes = {re.sub(r"\d+", "0", top.name) for top in tops}
    return len(shapes) == 1 and 2 <= len(inner) <= len(tops) / 2 and not any(top.pictures for top in tops)


def _links_within(folder: Folder) -> list[Folder]:
    """Return the links below a folder that lead to another folder below it, whose pictures would count twice."""
    real, below = folder.path.resolve(), list(folder.walk())[1:]
    links = [each for each in below if each.target]
    places = {real / each.path.relative_to(folder.path) for each in below} if links else set()
    return [link for link in links if link.target in places]


def _annotated(val: Folder, annotations: Path) -> Part:
    """Read Tiny-ImageNet's flat ``val/images/``, or the class folders into which many users have sorted it."""
    part, found = Part(str(val.path), "val"), {path.name: path for path in val.all_pictures}
    for number, line in enumerate(annotations.read_text("utf-8-sig", errors="replace").splitlines(), start=1):
        match line.split():
            case [name, label, *_] if name in found:
                part.labels[found.pop(name)] = normal_name(label)
            case [name, _, *_]:
                part.notes.append(f"{annotations}, line {number}: there is no {name}")
            case [_]:
                raise InputError(f"{annotations}, line {number}: expected a file's name, a tab and its class.")
    if found and not part.labels:
        raise InputError(f"{annotations} names none of the pictures beside it. Is it text in UTF-8?")
    part.notes += [f"{path}: not in {annotations.name}" for path in found.values()]
    return part
