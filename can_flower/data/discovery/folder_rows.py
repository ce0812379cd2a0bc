"""Tables with a row for each folder of pictures, such as a patient's."""

from pathlib import Path

from can_flower.config import DataSettings
from can_flower.data import groups
from can_flower.data.discovery.sheets import Line, Sheet
from can_flower.data.discovery.tables import FILE_HEADER, LABEL_HEADER, has_suffixes, key_of
from can_flower.data.files import Folder
from can_flower.errors import ChoiceError


def for_each_picture(sheet: Sheet, home: Folder, data: DataSettings) -> Sheet:
    """Return a sheet whose rows name folders with a row for each of their pictures, and any other as it is."""
    lines = [line for line in sheet.lines if sum(map(bool, line.cells)) > 1]
    if len(lines) < 3 or any(has_suffixes(line.cells) for line in lines):
        return sheet
    header, *rows = lines
    keys, columns = list(map(key_of, header.cells)), list(zip(*(row.cells for row in rows), strict=True))
    if any(map(FILE_HEADER.fullmatch, keys)):
        return sheet
    folders: dict[str, list[Folder]] = {}
    for folder in [each for top in home.filled for each in top.walk() if each.all_pictures]:
        folders.setdefault(groups.normal_id(folder.name), []).append(folder)
    has_classes = any(LABEL_HEADER.fullmatch(keys[at]) and _repeats(cells) for at, cells in enumerate(columns))
    for heading, cells in zip(header.cells, columns, strict=True):
        names = list(map(groups.normal_id, cells))
        named = [folders.get(name, []) if name else [] for name in names]
        is_group = groups.is_plain(heading, cells)
        if 2 * sum(map(bool, named)) <= len(rows) or LABEL_HEADER.fullmatch(key_of(heading)):
            continue
        if _repeats(cells) or not (is_group or has_classes or data.label not in (None, "folder")):
            continue
        if not (is_group or data.label):
            doubt = f"{sheet} has a row for each folder, and the classes may be the folders or those in the table"
            raise ChoiceError(f"{doubt}. Set data.label=COLUMN for the table.")
        added = ["file"] if is_group else ["file", "group_id"]
        spread = [Line(header.number, [*added, *header.cells])]
        for row, name, own in zip(rows, cells, named, strict=True):
            files = [path.relative_to(home.path).as_posix() for path in _outermost(own)] or [f"{name}/*"]
            spread += [Line(row.number, [*[file, name][: len(added)], *row.cells]) for file in files]
        return sheet._replace(lines=spread)
    return sheet


def _repeats(cells: tuple[str, ...]) -> bool:
    return len(set(cells)) < len(cells)


def _outermost(folders: list[Folder]) -> list[Path]:
    """List the pictures of those folders that lie least deep, since another patient's visit may have the same name."""
    depth = min((len(folder.path.parts) for folder in folders), default=0)
    return [path for folder in folders if len(folder.path.parts) == depth for path in folder.all_pictures]
