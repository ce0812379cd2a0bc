"""Which picture a table's cell means."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from can_flower.config import normal_name
from can_flower.data import split_rules
from can_flower.data.discovery.holders import inside
from can_flower.data.files import Folder

UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}-")
"""What Label Studio puts before the name of an uploaded file."""


class PictureIndex:
    """All pictures below a folder, by name. A cell may leave out the folders or the suffix, and have any case."""

    def __init__(self, home: Folder, *, nested_splits: bool) -> None:
        self.home = home.path
        self._named: dict[str, list[Path]] = {}
        self._numbered: dict[str, list[Path]] = {}
        self._folders: set[str] = set()
        for folder in home.walk():
            parent = steps(folder.name)[-1]
            self._folders.update([parent] if folder.pictures else [])
            for path in folder.pictures:
                name, stem = steps(path.name)[-1], steps(path.stem)[-1]
                for key in {name, stem, f"{parent}/{name}", f"{parent}/{stem}"}:
                    self._named.setdefault(key, []).append(path)
                if stem.isdecimal():
                    self._numbered.setdefault(without_zeros(stem), []).append(path)
        nested = nested_splits and all(split_rules.kind_of(each.name) for each in inside(home).filled)
        tops = (each for each in (inside(home) if nested else home).filled if split_rules.kind_of(each.name))
        self.splits = {path: folder.name for folder in tops for path in folder.all_pictures}
        """The split that a picture's folder is named for."""

    def is_known(self, cell: str) -> bool:
        """Return whether some picture has the name with which a cell ends."""
        return bool(self.with_name(cell))

    def with_name(self, cell: str) -> list[Path]:
        """Return the pictures, in any folder, that have the name with which a cell ends."""
        return self._with_name(self._steps(cell)[-1])

    def is_in_place(self, cell: str) -> bool:
        """Return whether a picture lies in the folders that a cell names."""
        *folders, name = self._steps(cell)
        return bool(folders) and any(self._ends_in(path, folders) for path in self._in_folder(folders[-1], name))

    def find(self, table: Path, cells: Sequence[str], kinds: Sequence[str]) -> Iterator[list[Path]]:
        """Yield the pictures that each of a table's cells may mean, given the kind of its row's split."""
        spelt = list(map(self._steps, cells))
        present = set(map(split_rules.kind_of, set(self.splits.values())))
        uses = Counter(each[-1] for each in set(map(tuple, spelt)))
        for cell, (*folders, name), kind in zip(cells, spelt, kinds, strict=True):
            found = self._with_name(name)
            if folders and not (len(found) == uses[name] == 1 and folders[-1] not in self._folders):  # Or moved here.
                found = [path for path in self._in_folder(folders[-1], name) or found if self._ends_in(path, folders)]
            elif kind in present and not folders:
                found = [path for path in found if split_rules.kind_of(self.splits.get(path, "")) == kind]
            if len(found) > 1:
                exact = table.parent / cell.replace("\\", "/")
                found = [path for path in found if path == exact] or found
                found = [path for path in found if path.is_relative_to(table.parent)] or found
                found = [path for path in found if exact.name in (path.name, path.stem)] or found
            yield found

    def _steps(self, cell: str) -> list[str]:
        """Split a cell's path, and undo what a web address or an upload has done to it if no picture is so named."""
        own = steps(cell)
        if self._with_name(own[-1]):
            return own
        *folders, name = steps(unquote(without_query(cell)))
        return [*folders, name if self._with_name(name) else UPLOAD_PREFIX.sub("", name)]

    def _with_name(self, name: str) -> list[Path]:
        return self._named.get(name) or self._numbered.get(without_zeros(name), [])

    def _in_folder(self, folder: str, name: str) -> list[Path]:
        return self._named.get(f"{folder}/{name}", [])

    def _ends_in(self, path: Path, folders: list[str]) -> bool:
        own = steps("/".join(path.parts[len(self.home.parts) :]))[:-1]
        return all(one == other for one, other in zip(reversed(own), reversed(folders), strict=False))


def steps(text: str) -> list[str]:
    """Split a path, as any system spells it, into its case-folded names."""
    return [step for step in re.split(r"[/\\]", normal_name(text).casefold()) if step not in ("", ".", "..")] or [""]


def without_zeros(name: str) -> str:
    """Strip a number's leading zeros and decimal zeros, since a spreadsheet takes the name 007 for 7."""
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", name)


def without_query(cell: str) -> str:
    """Cut off what follows a file's suffix in a web address."""
    return re.sub(r"(?<=[^/])(\.[A-Za-z]{3,4})[?#].*", r"\1", cell) if "/" in cell else cell
