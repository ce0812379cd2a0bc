"""From a folder's files to one reading of them, and what that leaves over."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from can_flower.config import DataSettings
from can_flower.console import some_of
from can_flower.data.discovery import layouts, masks
from can_flower.data.discovery.holders import HOLDERS
from can_flower.data.discovery.labelling import Labelling, tables_in
from can_flower.data.discovery.reading import Reading
from can_flower.data.files import Folder
from can_flower.data.split_rules import is_plain
from can_flower.errors import ChoiceError, InputError, SitesError

SPLIT_LAYOUTS = (layouts.split_folders, layouts.split_classes)
"""The outermost folder that has one of these is the data's. Otherwise the innermost one with class folders is."""


def survey(top: Folder, data: DataSettings, *, secret: bool) -> Reading:
    """Read a folder, or a domain's. Only names and tables are read, and no picture."""
    made = {each for folder in top.walk() for each in masks.beside_images(folder)}
    top = top.without(made)
    homes = _unwrapped(top, data)
    reading = _by_folders(homes, data, secret)
    Labelling(reading, data, secret=secret).apply(homes)
    if reading.layout == "<class>/" and not data.domains and (secret or data.label != "folder"):
        _refuse_sites(next(home for home in homes if home.path == reading.base), data)
        if data.group == "auto" and not (secret or data.label or reading.tables or reading.fault):
            reading.fault = _two_levels(reading)
    reading.masks += sorted(folder.path for folder in made)
    _account(top, reading)
    return reading


def _unwrapped(top: Folder, data: DataSettings) -> list[Folder]:
    """List a folder, and those in it that alone hold all the pictures, as unpacking an archive leaves them."""
    homes = [top]
    while len(homes[-1].filled) == 1 and not is_plain((only := homes[-1].filled[0]).name) and not data.domains:
        if only.pictures and not tables_in(only) and not any(is_plain(each.name) for each in only.folders):
            break
        homes.append(only)
    return homes


def _by_folders(homes: list[Folder], data: DataSettings, secret: bool) -> Reading:
    """Return what the folders alone say. No server may make classes of the folders that may be groups.

    At a ``secret`` site, ``top`` comes only from its own policy.
    """
    if secret:
        data = data.model_copy(update={"label": None, "group": "top" if data.group == "top" else "auto"})
    outermost = (layout(home, data) for home in homes for layout in SPLIT_LAYOUTS)
    innermost = (layouts.class_folders(home, data) for home in reversed(homes))
    reading = next(filter(None, outermost), None) or next(
        filter(None, innermost), Reading("", homes[0].path, has_class_folders=False)
    )
    if reading.layout == "<class>/" and reading.base != homes[0].path and reading.base.name.lower() not in HOLDERS:
        reading.doubts.append(f"The folders in {reading.base} are the classes. If it is one class, put it in train/.")
    return reading


def _refuse_sites(home: Folder, data: DataSettings) -> None:
    """Stop if the folders that would be the classes have splits or tables of several classes themselves."""
    for folder in home.filled:
        splits = layouts.split_folders(folder, data) if any(is_plain(each.name) for each in folder.filled) else None
        if splits or _has_own_labels(folder, data):
            found = f"{home.path} holds sites or domains, not classes: {some_of([each.name for each in home.filled])}"
            path = f"data.path={home.path} with " if home.path != data.path else ""
            advice = (
                f"Set {path}data.site_folders=true or data.domains=true. If they are classes, set data.label=folder"
            )
            raise SitesError(f"{found}. {advice}.", home.path)


def _two_levels(reading: Reading) -> ChoiceError | None:
    """Return the error that asks which level has the classes, if all folders hold the same subfolders."""
    if not (names := layouts.shared_subfolders(reading)):
        return None
    doubt = f"Every folder in {reading.base} holds {some_of(names)}, so either level may be the classes"
    inner = "data.site_folders=true for sites, data.domains=true or --domains for domains, or data.group=top for groups"
    return ChoiceError(f"{doubt}. For the outer one, set data.label=folder. For the inner one, set {inner}.")


def _has_own_labels(folder: Folder, data: DataSettings) -> bool:
    labelling = Labelling(Reading("", folder.path), data, secret=False)
    with suppress(InputError):
        labelling.apply([folder])
    return any(table.usual_columns and len(set(table.labels or ())) > 1 for table in labelling.tables)


def _account(top: Folder, reading: Reading) -> None:
    """Give a note or a warning for everything that no split uses."""
    train, test = reading.train, reading.test
    for part in reading.parts:
        serving = test if part.kind in ("test", "val") else train
        if serving and part not in (train, test) and part.kind:
            reading.warnings.append(f"Not used: {part.title}, because {serving.title} takes its place.")
    split = {path for part in reading.parts if part.kind or part is train for path in part.labels}
    for part in filter(None, (train, test)):
        if part.table:
            beside = {path.parent for path in part.labels}
            unlisted = [path for folder in top.walk() if folder.path in beside for path in folder.pictures]
            unlisted = [path for path in unlisted if not (path in split or path in reading.known)]
            part.notes += [f"{path}: not in {part.table.path.name}" for path in unlisted]
            reading.known.update(unlisted)
    if first := train or test:
        first.notes += top.faults()
    if reading.masks:
        reading.warnings.append(f"Left out as masks of the pictures beside them: {some_of(reading.masks)}.")
    reading.warnings += reading.doubts
    reading.unused = list(_left_over(top, split | reading.known | set(reading.masks)))


def _left_over(folder: Folder, used: set[Path]) -> Iterator[Path]:
    """Yield what a folder holds and is not used. A subfolder of which nothing is used stands for all that is in it."""
    for inner in folder.folders:
        below = (path for each in inner.walk() for path in (each.path, *each.pictures, *each.others))
        if used.isdisjoint(below):
            yield from [] if inner.fault else [inner.path]
        else:
            yield from _left_over(inner, used)
    yield from sorted(path for path in (*folder.others, *folder.pictures) if path not in used)
