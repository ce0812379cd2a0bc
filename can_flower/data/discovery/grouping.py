"""Which pictures belong together: by a table's column, a DICOM header or a level of folders."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from can_flower.config import DataSettings
from can_flower.console import some_of
from can_flower.data import dicom, groups
from can_flower.data.discovery.layouts import GROUP_FOLDER
from can_flower.data.discovery.reading import Reading
from can_flower.data.pictures import is_scan
from can_flower.errors import ChoiceError

BySource = dict[str, dict[Path, str]]
"""For each source of groups, in words, the group of each picture that it gives one."""


def find_groups(readings: Collection[Reading], pictures: list[Path], data: DataSettings) -> BySource:
    """Return the pictures' groups. A picture to which one source gives none may get one from the next."""
    found: BySource = {}
    for source, group_of in _sources(readings, data):
        if own := {path: name for path in pictures if (name := groups.normal_id(group_of(path) or ""))}:
            found[source] = found.get(source, {}) | own
            pictures = [path for path in pictures if path not in own]
    return found


def describe(found: BySource, readings: Collection[Reading], pictures: list[Path], data: DataSettings) -> str:
    """Say in a line what the pictures are grouped by. It names no group."""
    if found:
        count = len({name for own in found.values() for name in own.values()})
        alone = len(pictures) - sum(map(len, found.values()))
        return f"Groups: {count:,}, by {some_of(list(found))}." + f" {alone:,} pictures have none." * bool(alone)
    if data.group == "none":
        return "Groups: none, as data.group says."
    if _subfolders(readings):
        return "Groups: none. If each folder of pictures is one patient or one burst, set data.group=folder."
    return "Groups: none found."


def require_asked(found: BySource, root: Path, data: DataSettings, warnings: list[str]) -> None:
    """Stop if nothing gives the groups that ``data.group`` asks for. A site may just have no folders of groups."""
    if data.group == "folder" and not found:
        warnings.append(f"data.group=folder finds no folders of groups in {root}.")
    elif data.group not in ("auto", "none") and not found:
        cause = f"data.group is {data.group!r}, and no table in {root} has such a column with values"
        raise ChoiceError(f"{cause}. Set it to a column's heading, or to auto, folder or none.")


def _sources(readings: Collection[Reading], data: DataSettings) -> Iterator[tuple[str, Callable[[Path], str | None]]]:
    if data.group == "none":
        return
    yield from ((source, names.get) for reading in readings for source, names in reading.groups.items())
    if data.group.casefold() in ("auto", "patientid"):
        yield "DICOM's PatientID", lambda path: dicom.patient(path) if is_scan(path) else ""
    if data.group == "folder" or (data.group == "auto" and _folders_are_groups(readings)):
        yield from (("folder", reading.subfolders.get) for reading in readings)


def _subfolders(readings: Collection[Reading]) -> set[str]:
    return {name for reading in readings for name in reading.subfolders.values() if name}


def _folders_are_groups(readings: Collection[Reading]) -> bool:
    """Return whether the folders are named as groups are, or inside the classes are too many to be kinds."""
    names = _subfolders([reading for reading in readings if reading.has_class_folders])
    classes = {label for reading in readings for label in reading.labels().values()}
    return len(names) >= max(groups.FEWEST, len(classes) + 1) or all(map(GROUP_FOLDER.match, _subfolders(readings)))
