"""Labelling pictures by tables: which picture a cell means, and which split it is in."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from can_flower.config import normal_name
from can_flower.data import split_rules
from can_flower.data.discovery.tables import Row, read_table
from can_flower.data.split_rules import SplitFiles
from can_flower.errors import InputError


class PictureIndex:
    """All pictures below ``root``, by name. Tables label only those whose top folder is in ``unsorted``."""

    def __init__(self, root: Path, pictures: list[Path], unsorted: set[str]) -> None:
        self.root, self.paths, self.unsorted = root, pictures, unsorted
        self.listed: set[Path] = set()
        self._reporting_split: dict[str, SplitFiles] = {}
        """For each folder at the top, the split whose notes report its unlisted pictures."""
        self._named: dict[str, list[Path]] = {}
        self._numbered: dict[str, list[Path]] = {}
        for path in self.paths:
            name, stem = _steps(path.name)[-1], _steps(path.stem)[-1]
            parent = _steps(path.parent.name)[-1]
            for key in (name, stem, f"{parent}/{name}", f"{parent}/{stem}"):
                self._named.setdefault(key, []).append(path)
            if stem.isdecimal():
                self._numbered.setdefault(_without_zeros(stem), []).append(path)
        self.kinds = {top: split_rules.kind_of(top) for top in set(map(self.top, self.paths))}
        """The split that each folder at the top is named for."""
        homes = {path.parent: self.top(path) for path in self.paths}
        self._homes = {_steps(home.name)[-1] for home in homes}
        others = {home.name for home, top in homes.items() if top in unsorted and home != root}
        self.may_be_sorted = sum(not split_rules.kind_of(name) for name in others) > 1
        """Whether the folders could be classes. Then a column must say by its heading that it has better ones."""

    def top(self, path: Path) -> str:
        """Return the name of the top folder that holds a file, or an empty string."""
        below = path.parts[len(self.root.parts) :]
        return below[0] if len(below) > 1 else ""

    def split_of(self, table: Path) -> str:
        """Return the table's name or its top folder's, if that names a split, or else an empty string."""
        return next((name for name in (table.stem, self.top(table)) if split_rules.kind_of(name)), "")

    def label(self, table: Path) -> dict[str, SplitFiles]:
        """Read a table, and return its files by split. A column, the table's name or the folder names the split."""
        rows = read_table(table, lambda cell: bool(self._with_name(_steps(cell)[-1])), guess=not self.may_be_sorted)
        names = [self.split_of(table) if row.split is None else row.split for row in rows]
        kinds = {name: split_rules.kind_of(name) for name in set(names)}
        paths = list(self._find(table, rows, [kinds[name] for name in names]))
        splits: dict[str, SplitFiles] = {}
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
                split = splits.setdefault((top if self.kinds[top] and not name else name).lower(), SplitFiles())
                split.files.setdefault(row.label, []).append(path)
        if not splits:
            raise InputError(f"{table} labels none of the pictures beside it.")
        splits = dict(
            sorted(
                splits.items(), key=lambda item: (split_rules.kind_of(item[0]) != "train", split_rules.rank(item[0]))
            )
        )
        for name, note in notes:
            splits.get(name.lower(), next(iter(splits.values()))).notes.append(note)
        for split in splits.values():
            self._deduplicate(split, table)
        self.listed.update(filter(None, paths))
        return splits

    def with_unlisted(self, split: SplitFiles, table: Path) -> SplitFiles:
        """Return the split with a note on each picture that no table lists. Call it once all tables are read."""
        unlisted = [path for path in self.paths if path not in self.listed]
        unlisted = [path for path in unlisted if self._reporting_split.get(self.top(path)) is split]
        return SplitFiles(split.files, [*split.notes, *(f"{path}: not in {table.name}" for path in unlisted)])

    def _deduplicate(self, split: SplitFiles, table: Path) -> None:
        """Sort each class's files and drop repeated ones, so that the order of the rows changes nothing."""
        for name, paths in split.files.items():
            counts = Counter(paths)
            split.files[name] = sorted(counts)
            split.notes += [f"{table}: a second row for {path}" for path, count in counts.items() if count > 1]
            for top in set(map(self.top, paths)):
                self._reporting_split.setdefault(top, split)

    def _find(self, table: Path, rows: list[Row], kinds: list[str]) -> Iterator[Path | None]:
        """Yield each row's picture, given its split's kind. A row may leave out the folders, or the suffix."""
        spelt = [_steps(row.file) for row in rows]
        present = set(self.kinds.values())
        uses = Counter(steps[-1] for steps in set(map(tuple, spelt)))
        for row, (*folders, name), kind in zip(rows, spelt, kinds, strict=True):
            found = self._with_name(name)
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

    def _with_name(self, name: str) -> list[Path]:
        return self._named.get(name) or self._numbered.get(_without_zeros(name), [])

    def _ends_in(self, path: Path, folders: list[str]) -> bool:
        own = _steps("/".join(path.parts[len(self.root.parts) :]))[:-1]
        return all(one == other for one, other in zip(reversed(own), reversed(folders), strict=False))


def _steps(text: str) -> list[str]:
    """Split a path, as any system spells it, into its case-folded names."""
    return [step for step in re.split(r"[/\\]", normal_name(text).casefold()) if step not in ("", ".", "..")] or [""]


def _without_zeros(name: str) -> str:
    """Strip a number's leading zeros and decimal zeros, since a spreadsheet takes the name 007 for 7."""
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", name)
