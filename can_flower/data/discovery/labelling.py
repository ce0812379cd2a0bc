"""What the tables in a folder add to its layout: classes, splits and groups."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from can_flower.config import DataSettings
from can_flower.data import groups
from can_flower.data.class_names import Naming, key
from can_flower.data.discovery import layouts
from can_flower.data.discovery.folder_rows import for_each_picture
from can_flower.data.discovery.holders import HOLDERS, inside
from can_flower.data.discovery.index import PictureIndex
from can_flower.data.discovery.parts import describe_missing, parts_of
from can_flower.data.discovery.reading import Reading
from can_flower.data.discovery.sheets import Sheet, is_named_for_labels, is_table, read_sheets
from can_flower.data.discovery.tables import Table, has_suffixes, key_of
from can_flower.data.files import Folder
from can_flower.data.split_rules import kind_of
from can_flower.errors import ChoiceError, InputError

NO_CLASS_HEADER = re.compile(
    "(image|file)?(width|height|size|format|channels)|(capture)?(date|time|datetime|timestamp)|author|photographer|"
    "licen[cs]e|source|url|age|sex|gender|camera(id)?|device|site|location|notes?|comments?|annotator|fold"
)
"""Beside class folders, such a column raises no doubt about them."""
TABLE_LAYOUT = "a table of labels"


def tables_in(folder: Folder) -> list[Path]:
    """List the tables in a folder, and in those of its subfolders that are no classes.

    Deeper down, JSON must be named for labels or a split, since a run's directory may lie there.
    """
    others = [each for each in folder.folders if not each.all_pictures or kind_of(each.name)]
    holders = [each for each in folder.filled if each.name.lower() in HOLDERS and len(folder.filled) > 1]
    places = dict.fromkeys([folder, *others, *map(inside, others), *holders])
    deeper = [below for each in others if not each.all_pictures for below in each.walk() if below is not each]
    paths = [path for place in deeper for path in place.others if is_named_for_labels(path) or ".json" not in path.name]
    return list(filter(is_table, [*(path for place in places for path in place.others), *paths]))


class Labelling:
    """Reads the tables of a folder and of its wrappers into ``reading``, which has what the folders alone say."""

    def __init__(self, reading: Reading, data: DataSettings, *, secret: bool) -> None:
        self.reading, self.data, self.secret = reading, data, secret
        self.naming = Naming(data.spellings)
        self.by_folder = reading.labels()
        self.classes = set(self.by_folder.values())
        self.is_split = any(part.kind for part in reading.parts)
        are_holders = all(kind_of(name) or name.lower() in HOLDERS for name in self.classes)
        self.has_classes = len(self.classes) > 1 and not are_holders
        """Whether the folders tell some pictures from others."""
        self.tables: list[Table] = []
        self.faults: list[InputError] = []
        """Why a table that might have held the training labels does not serve."""

    def apply(self, homes: Sequence[Folder]) -> None:
        """Add the parts and groups of the tables in these nested folders. A table that is in doubt is a fault."""
        for home in homes:
            self._open(home)
        self._choose_labels()
        self._replace_folders()
        self._add_parts()
        self._add_groups()
        self._settle_faults()

    def _open(self, home: Folder) -> None:
        """Read a folder's tables. Kaggle's example of a submission has made-up labels."""
        paths = [path for path in tables_in(home) if "submission" not in path.stem.lower()]
        if not (paths := [path for path in paths if path not in self.reading.known]):
            return
        index = PictureIndex(home, nested_splits=self.data.split_lists)
        for path in paths:
            names = [path.stem, path.relative_to(home.path).parts[0]]
            with self._noting_faults(path, list(filter(kind_of, names))[:1]):
                for sheet in read_sheets(path, index.is_known):
                    split = next(filter(kind_of, [sheet.name, *names]), "")
                    with self._noting_faults(path, [split]):
                        spread = for_each_picture(sheet, home, self.data)
                        if self._is_about_pictures(spread, index, split):
                            self.tables.append(Table(spread, index, self.data, split))

    @contextmanager
    def _noting_faults(self, path: Path, splits: Sequence[str]) -> Iterator[None]:
        """Note why a table cannot be used. For one of test pictures alone, that is only a warning."""
        try:
            yield
        except InputError as error:
            self.reading.known.add(path)
            self.reading.warnings.append(f"A table is not used: {error}")
            self.faults += [error] if _holds_training(splits or [""]) else []

    def _is_about_pictures(self, sheet: Sheet, index: PictureIndex, split: str) -> bool:
        """Return whether a sheet names some of the pictures, and is no list of classes or of predictions."""
        cells = {cell for line in sheet.lines for cell in line.cells}
        known = set(filter(index.is_known, cells))
        if known and list(map(key_of, sheet.lines[0].cells[:3])) == ["path", "class", "probability"]:
            remedy = "If they are right, delete the column 'probability'"
            self.reading.warnings.append(f"A table is not used: {sheet} holds predictions. {remedy}.")
            self.reading.known.add(sheet.path)
            return False
        if sheet.path.suffix.lower() == ".txt" and not is_named_for_labels(sheet.path):
            return bool(known)  # It may list the addresses from which the pictures came.
        is_needed = not (self.has_classes or self.is_split or sheet.name or sheet.path.suffix.lower() == ".json")
        if not known and (is_needed or has_suffixes(cells)):
            raise InputError(f"{sheet} names none of the pictures beside it." if cells else f"{sheet} is empty.")
        if not known and sheet.name:
            self.reading.warnings.append(f"Not used: {sheet}, which names no picture.")
        lists_classes = self.has_classes and len(sheet.lines) - 1 <= len(self.classes) < len(self.by_folder) / 2
        return bool(known and (split or has_suffixes(known) or not lists_classes))

    def _choose_labels(self) -> None:
        """Give each table its column of classes: the one that is set, or else a plain one, or else the only one."""
        if self.data.label:
            self._label_as_set(self.data.label)
            return
        tables, self.tables = self.tables, []
        is_plain = any(table.usual_columns for table in tables)
        for table in tables:
            with self._noting_faults(table.path, table.splits):
                table.label_plainly()
                if not (table.labels or (is_plain and table.headings)):
                    self._guess(table)
                self.tables.append(table)

    def _label_as_set(self, asked: str) -> None:
        """Follow ``data.label``. The names of classes leave a site, so no server may make them of other values."""
        for table in self.tables:
            column = None if asked == "folder" else table.named(asked)
            overrules_table = asked == "folder" and (table.usual_columns or self._has_folders_as_groups(table))
            if self.secret and (overrules_table or (column and column not in table.usual_columns)):
                cause = f"The server asks for data.label={asked}, and may choose only among headings of classes"
                raise InputError(f"{cause}. In {table}, give the right column the heading 'label', or move it away.")
            if column:
                table.label_by(column)
        if asked == "folder" or any(table.labels for table in self.tables):
            return
        if first := next((each for each in self.tables if each.columns), None):
            raise ChoiceError(f"{first} has no column {asked!r}, which data.label names. It has {first.headings}.")
        self.reading.warnings.append(f"data.label={asked} is not used, since no table in {self.reading.base} has it.")

    def _has_folders_as_groups(self, table: Table) -> bool:
        return any(groups.has_ids(each.heading) and not self.classes.isdisjoint(each.cells) for each in table.columns)

    def _guess(self, table: Table) -> None:
        """Take the one column whose values repeat. Beside class folders, ask if it may hold other classes."""
        choices = [each for each in table.columns if each.repeats and each not in table.groups]
        if not (self.has_classes and any(path in self.by_folder for path in table.pictures)):
            choices = choices or [each for each in table.groups if each.repeats and not groups.has_ids(each.heading)]
            if len(choices) > 1:
                raise table.unclear()
            if choices:
                table.label_by(choices[0])
        elif choices and not any(self._is_as_folders(table, each.cells) for each in choices):
            may_be_classes = not (self.is_split or all(NO_CLASS_HEADER.fullmatch(each.key) for each in choices))
            if may_be_classes or "label" in table.path.stem.lower():
                raise table.unclear()

    def _is_as_folders(self, table: Table, labels: Sequence[str]) -> bool:
        """Return whether these labels sort the table's pictures as the folders do, though perhaps by other names."""
        rows = zip(table.pictures, labels, strict=True)
        given = {(self.by_folder[path], label) for path, label in rows if path in self.by_folder}
        pairs = {(key(folder), key(label)) for folder, label in given if not self.naming.is_missing(label)}
        folders, names = {folder for folder, _ in pairs}, {label for _, label in pairs}
        are_swapped = any(folder != label and folder in names and not folder.isdecimal() for folder, label in pairs)
        return len(pairs) == len(folders) == len(names) and not are_swapped

    def _replace_folders(self) -> None:
        """Let tables label what the folders do too. Classes inside a split give way only to ``data.label``."""
        reading, labelling = self.reading, [table for table in self.tables if table.labels]
        for table in labelling:
            if not (listed := self.by_folder.keys() & set(table.pictures)):
                continue
            agrees = self._is_as_folders(table, table.labels or [])
            is_in_doubt = self.has_classes and not (agrees or self.data.label)
            if self.is_split and is_in_doubt:
                doubt = f"{table} ({table.roles['classes']}) and the folders give the pictures different classes"
                raise ChoiceError(f"{doubt}. Set data.label=COLUMN for the table, or data.label=folder.")
            if self.is_split and agrees and not self.data.label:
                del table.roles["classes"]
                continue
            if is_in_doubt:
                reading.warnings.append(f"The classes come from {table}, and not from the folders' names.")
            reading.parts = [part for part in reading.parts if listed.isdisjoint(part.labels)]
            reading.has_class_folders &= agrees and self.has_classes
        if labelling and not reading.train:
            reading.layout, reading.base = TABLE_LAYOUT, labelling[0].index.home
            reading.fault, reading.doubts, reading.masks = None, [], []

    def _add_parts(self) -> None:
        """Add each table's splits. A list without labels takes them from the folders or from another table."""
        reading = self.reading
        fixed = {path for part in reading.parts if part.kind for path in part.labels}
        for table in sorted(self.tables, key=lambda table: not table.labels):
            if not (table.labels or (self.data.split_lists and any(table.splits))):
                continue
            if parts := parts_of(table, self.naming, reading.labels(), fixed):
                reading.parts += parts
                reading.known.update([table.path, *filter(None, table.pictures)])
                reading.tables[str(table)] = table.describe()
                reading.warnings += describe_missing(table, self.naming)
        for best in filter(None, (reading.train, reading.test)):
            for other in reading.parts:
                if best.table and (other.kind, other.rank) == (best.kind, best.rank) and other.labels != best.labels:
                    raise InputError(f"Both {best.title} and {other.title} label the pictures. Move one away.")
        if (train := reading.train) and not train.kind and self.data.split_lists:  # Only the other splits are listed.
            listed = {path for part in reading.parts if part.kind for path in part.labels}
            train.labels = {path: label for path, label in train.labels.items() if path not in listed}
        if not reading.has_class_folders and (labels := reading.labels()):
            depth = len(Path(os.path.commonpath({path.parent for path in labels})).parts)
            reading.subfolders = {path: layouts.subfolder(path, depth, label) for path, label in labels.items()}

    def _add_groups(self) -> None:
        for table in self.tables:
            for column in table.groups:
                own = {path: cell for path, cell in zip(table.pictures, column.cells, strict=True) if path and cell}
                self.reading.groups.setdefault(f"the column {column}", {}).update(own)
            if table.groups:
                self.reading.tables[str(table)] = table.describe()
                self.reading.known.add(table.path)

    def _settle_faults(self) -> None:
        """Make an unused table a fault, unless another table gives the classes, or the user has chosen the folders."""
        reading = self.reading
        unused = [table for table in self.tables if str(table) not in reading.tables]
        reading.warnings += [f"Not used: {table}." for table in unused if table.sheet.name]
        if reading.train and (reading.layout == TABLE_LAYOUT or self.data.label == "folder"):
            return
        if not (self.has_classes or self.is_split):
            self.faults += [each.unclear() for each in self.tables if _holds_training(each.splits) and not each.labels]
        if self.faults:
            remedy = " To take the classes from the folders, set data.label=folder." * self.has_classes
            kind = ChoiceError if remedy else type(self.faults[0])
            reading.fault = kind(" ".join(map(str, self.faults)) + remedy)


def _holds_training(splits: Sequence[str]) -> bool:
    return any(kind_of(split) in ("", "train") for split in set(splits))
