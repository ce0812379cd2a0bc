"""Labelling pictures by tables: which picture a cell means, and which split it is in."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from can_flower.config import normal_name
from can_flower.data import train_test
from can_flower.data.discovery.tables import Row, read_table
from can_flower.data.train_test import SplitFiles
from can_flower.errors import InputError


def _steps(text: str) -> list[str]:
    """A path as any system spells it."""
    return [step for step in re.split(r"[/\\]", normal_name(text).casefold()) if step not in ("", ".", "..")] or [""]


def _without_zeros(name: str) -> str:
    """A spreadsheet takes the name 007 for the number 7."""
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", name)


class PictureIndex:
    """All pictures below ``root``. Tables label only those whose folder at the top is in ``unsorted``."""

    def __init__(self, root: Path, pictures: list[Path], unsorted: set[str]) -> None:
        self.root, self.paths, self.unsorted = root, pictures, unsorted
        self.listed: set[Path] = set()
        self._reporting_split: dict[str, SplitFiles] = {}
        """For each folder at the top, the split that tells of its unlisted pictures."""
        self._named: dict[str, list[Path]] = {}
        self._numbered: dict[str, list[Path]] = {}
        for path in self.paths:
            name, stem = _steps(path.name)[-1], _steps(path.stem)[-1]
            parent = _steps(path.parent.name)[-1]
            for key in (name, stem, f"{parent}/{name}", f"{parent}/{stem}"):
                self._named.setdefault(key, []).append(path)
            if stem.isdecimal():
                self._numbered.setdefault(_without_zeros(stem), []).append(path)
        self.kinds = {top: train_test.kind_of(top) for top in set(map(self.top, self.paths))}
        """The split that each folder at the top is named for."""
        homes = {path.parent: self.top(path) for path in self.paths}
        self._homes = {_steps(home.name)[-1] for home in homes}
        others = {home.name for home, top in homes.items() if top in unsorted and home != root}
        self.may_be_sorted = sum(not train_test.kind_of(name) for name in others) > 1
        """Whether the folders could be classes. Then a column must say by its heading that it has better ones."""

    def top(self, path: Path) -> str:
        """The folder at the top that holds a picture, or nothing."""
        below = path.parts[len(self.root.parts) :]
        return below[0] if len(below) > 1 else ""

    def split_of(self, table: Path) -> str:
        return next((name for name in (table.stem, self.top(table)) if train_test.kind_of(name)), "")

    def label(self, table: Path) -> dict[str, SplitFiles]:
        """By the split's name, which comes from a column, the table's name or the picture's folder."""
        rows = read_table(table, lambda cell: bool(self._namesakes(_steps(cell)[-1])), guess=not self.may_be_sorted)
        names = [self.split_of(table) if row.split is None else row.split for row in rows]
        kinds = {name: train_test.kind_of(name) for name in set(names)}
        paths = list(self._find(table, rows, [kinds[name] for name in names]))
        parts: dict[str, SplitFiles] = {}
        notes: list[tuple[str, str]] = []
        for row, name, path in zip(rows, names, paths, strict=True):
            place = f"{table}, line {row.line}"
            if not path:
                notes.append((name, f"{place}: there is no {row.file}" if row.file else f"{place}: no file is named"))
            elif row.split is not None and not kinds[name]:
                notes.append((name, f"{place}: the split {name!r} is not train, val or test"))
            elif not row.label:
                notes.append((name, f"{place}: {row.file} has no label"))
            elif (top := self.top(path)) in self.unsorted:
                part = parts.setdefault((top if self.kinds[top] and not name else name).lower(), SplitFiles())
                part.files.setdefault(row.label, []).append(path)
        if not parts:
            raise InputError(f"{table} labels none of the pictures beside it.")
        parts = dict(
            sorted(parts.items(), key=lambda item: (train_test.kind_of(item[0]) != "train", train_test.rank(item[0])))
        )
        for name, note in notes:
            parts.get(name.lower(), next(iter(parts.values()))).notes.append(note)
        for part in parts.values():
            self._settle(part, table)
        self.listed.update(filter(None, paths))
        return parts

    def with_unlisted(self, part: SplitFiles, table: Path) -> SplitFiles:
        """Ask once every table has been read."""
        unlisted = [path for path in self.paths if path not in self.listed]
        unlisted = [path for path in unlisted if self._reporting_split.get(self.top(path)) is part]
        return SplitFiles(part.files, [*part.notes, *(f"{path}: not in {table.name}" for path in unlisted)])

    def _settle(self, part: SplitFiles, table: Path) -> None:
        """Neither the order of the rows nor a repeated one changes the images."""
        for name, paths in part.files.items():
            counts = Counter(paths)
            part.files[name] = sorted(counts)
            part.notes += [f"{table}: a second row for {path}" for path, count in counts.items() if count > 1]
            for top in set(map(self.top, paths)):
                self._reporting_split.setdefault(top, part)

    def _find(self, table: Path, rows: list[Row], kinds: list[str]) -> Iterator[Path | None]:
        """Each row's picture, given its split's kind. A row may leave out the folders, or the suffix."""
        spelt, present = [_steps(row.file) for row in rows], set(self.kinds.values())
        uses = Counter(steps[-1] for steps in set(map(tuple, spelt)))
        for row, (*folders, name), kind in zip(rows, spelt, kinds, strict=True):
            found = self._namesakes(name)
            if folders:
                near = self._named.get(f"{folders[-1]}/{name}", found)
                moved = len(found) == uses[name] == 1 and folders[-1] not in self._homes  # From another machine.
                found = found if moved else [path for path in near if self._ends_in(path, folders)]
            elif kind and kind in present:
                found = [path for path in found if self.kinds[self.top(path)] == kind]
            if len(found) > 1:
                exact = table.parent / row.file.replace("\\", "/")
                found = [path for path in found if path == exact] or found
                found = [path for path in found if exact.name in (path.name, path.stem)] or found
            if len(found) > 1:
                choice = f"{row.file!r} may be {found[0]} or {found[1]}"
                advice = "Give its folder and suffix, or name the table for its split."
                raise InputError(f"{table}, line {row.line}: {choice}. {advice}")
            yield found[0] if found else None

    def _namesakes(self, name: str) -> list[Path]:
        return self._named.get(name) or self._numbered.get(_without_zeros(name), [])

    def _ends_in(self, path: Path, folders: list[str]) -> bool:
        own = _steps("/".join(path.parts[len(self.root.parts) :]))[:-1]
        return all(one == other for one, other in zip(reversed(own), reversed(folders), strict=False))
