"""A table's columns: which one names the files, and which ones hold classes, splits and groups."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from can_flower.config import DataSettings, normal_name
from can_flower.console import some_of
from can_flower.data import class_names, groups, split_rules
from can_flower.data.discovery.index import PictureIndex, without_query
from can_flower.data.discovery.sheets import Line, Sheet
from can_flower.data.pictures import SUFFIXES
from can_flower.errors import ChoiceError, InputError

FILE_HEADER = re.compile("(image|img|picture|photo|file)(s|name|id|path|file|filename)?|filepaths|filenames|path")
FOLDER_HEADER = re.compile("(relative|sub|image|file)?(folder|dir|directory|path)(name|path)?")
LABEL_HEADER = re.compile(
    "(label|class|category|species|breed|diagnosis|target)(s|es|name|id|index|idx)?|classlabel|groundtruth|dx|choice"
)
SPLIT_HEADER = re.compile("(data)?(split|set|subset|partition|usage|phase)")
SPLIT_FLAGS = {"isvalid": ("train", "val"), "istest": ("train", "test"), "istrain": ("test", "train")}
"""Columns of true and false, with the split that false means and the one that true means."""
ONE_HOT = "the one-hot columns"
TRUTH = re.compile(r"(?P<true>1([.,]0+)?|true)|0([.,]0+)?|false|", re.IGNORECASE)


@dataclass(eq=False)
class Column:
    heading: str
    position: int
    cells: list[str]

    @property
    def key(self) -> str:
        return key_of(self.heading)

    @property
    def repeats(self) -> bool:
        return len(set(self.cells)) < len(self.cells)

    def __str__(self) -> str:
        return repr(self.heading) if self.heading else f"column {self.position}"


class Table:
    """A table that names some pictures. Its columns of files, folders and splits are taken out of ``columns``."""

    def __init__(self, sheet: Sheet, index: PictureIndex, data: DataSettings, split: str) -> None:
        """``split`` is the one that the table's name or folder gives, if any."""
        self.sheet, self.path, self.index = sheet, sheet.path, index
        self.numbers, self.columns = _columns(sheet, index.is_known)
        self.headings = ", ".join(repr(column.heading) for column in self.columns[:20] if column.heading)
        self.roles: dict[str, str] = {}
        """What each column in use holds."""
        self.taken: dict[str, list[Column]] = {}
        """The columns that hold the files, with any folders after them, the splits, and the classes."""
        self.labels: list[str] | None = None
        self.files = self._take("files", self._file_column(index, data.file)).cells
        self._add_folders(index)
        self.split_column = self._take_splits()
        self.splits = self.split_column or [split] * len(self.files)
        self.pictures = self._find(index)
        self.groups = self._group_columns(data)

    def __str__(self) -> str:
        return str(self.sheet)

    def describe(self) -> str:
        """Say what each column in use holds, and which ones are not used."""
        roles = self.roles | ({"groups": some_of(self.groups)} if self.groups else {})
        used = ", ".join(f"{role} in {column}" for role, column in roles.items())
        unused = [each for each in self.columns if each not in self.groups and str(each) not in used]
        is_one_hot = ONE_HOT in used
        return f"Table: {self}, with {used}." + f" Other columns: {some_of(unused)}." * bool(unused and not is_one_hot)

    def named(self, heading: str) -> Column | None:
        """Return the column with this heading, in any case, or in a table without headings at this position."""
        exact = (each for each in self.columns if normal_name(heading) == (each.heading or str(each.position)))
        loose = (each for each in self.columns if each.heading and _folded(each.heading) == _folded(heading))
        return next(exact, None) or next(loose, None)

    def label_by(self, column: Column) -> None:
        self.roles["classes"], self.labels = str(column), column.cells
        self.taken["classes"] = [column]
        self.groups = [each for each in self.groups if each is not column]

    def label_plainly(self) -> None:
        """Take the labels from one-hot columns or from under a usual heading, if there are such."""
        usual = self.usual_columns
        flags = [each for each in self.columns if each.heading and all(map(TRUTH.fullmatch, set(each.cells)))]
        if len(flags) > 1 and (not usual or (len(usual) > 1 and {*usual} <= {*flags})) and self._label_one_hot(flags):
            return
        pairings = set(zip(*(each.cells for each in usual), strict=True))
        if any(len(set(each.cells)) != len(pairings) for each in usual):  # More than a class's number and its name.
            plainest = [each for each in usual if each.key == "label"]
            if len(plainest) != 1:
                raise self.unclear()
            usual = plainest
        if usual:
            self.label_by(max(usual, key=lambda column: any(map(_is_text, column.cells))))
            self.taken["classes"] = usual

    @property
    def usual_columns(self) -> list[Column]:
        """The columns whose headings say that they hold classes."""
        return [each for each in self.columns if LABEL_HEADER.fullmatch(each.key)]

    def unclear(self) -> ChoiceError:
        """Return the error that asks for the column of classes."""
        advice = "Set data.label=COLUMN, or give it the heading 'label'."
        if not self.headings:
            advice = "Set data.label to its position, such as 2, or add the headings 'file' and 'label'."
        found = f" It has {self.headings}." if self.headings else ""
        return ChoiceError(f"{self} has no column that is clearly the class. {advice}{found}")

    def _take(self, role: str, column: Column) -> Column:
        self.roles[role] = f"{column} and {self.roles[role]}" if role in self.roles else str(column)
        self.taken.setdefault(role, []).append(column)
        self.columns.remove(column)
        return column

    def _file_column(self, index: PictureIndex, asked: str | None) -> Column:
        """Find the column that names the pictures. Row numbers can seem to, so they count only if nothing else may."""
        if asked and (column := self.named(asked)):
            return column
        if asked and self.headings and len(self.columns) > 1:
            raise ChoiceError(f"{self} has no column {asked!r}, which data.file names. It has {self.headings}.")
        found = {each: set(filter(index.is_known, set(each.cells))) for each in self.columns}
        meant = [each for each in self.columns if FILE_HEADER.fullmatch(each.key) or has_suffixes(each.cells)]
        choices = [each for each in meant if any(map(_is_text, found[each]))]
        if not choices:
            most = max(map(len, found.values()))
            choices = [
                each for each in self.columns if len(found[each]) >= 0.9 * most or (each in meant and found[each])
            ]
            choices = _prefer(choices, lambda each: any(map(_is_text, found[each])))
            lost = [each for each in meant if not found[each] and (has_suffixes(each.cells) or not each.repeats)]
            if lost and not any(map(_is_text, found[choices[0]])):
                cause = f"{self}: the column {lost[0]} names none of the pictures, and the numbers in {choices[0]}"
                raise ChoiceError(f"{cause} may fit by chance. Mend the names, or set data.file=COLUMN.")
        choices = _prefer(choices, lambda each: bool(FILE_HEADER.fullmatch(each.key)))
        choices = _prefer(choices, lambda each: each.key not in ("", "unnamed") and each not in self.usual_columns)
        for cells in zip(*(each.cells for each in choices), strict=True) if len(choices) > 1 else ():
            meanings = [pictures for pictures in map(index.with_name, cells) if pictures]
            if any(each[0] != meanings[0][0] and set(each).isdisjoint(meanings[0]) for each in meanings):
                raise ChoiceError(f"{self}: {some_of(choices)} name different pictures. Set data.file=COLUMN.")
        return max(choices, key=lambda each: len(found[each]))

    def _add_folders(self, index: PictureIndex) -> None:
        """Where file names repeat, put before them the columns that hold their folders."""
        while self.columns and self._names_repeat(index):
            joined = {each: list(map("{}/{}".format, each.cells, self.files)) for each in self.columns}
            placed = {
                each: sum(index.is_in_place(path) for cell, path in zip(each.cells, paths, strict=True) if cell)
                for each, paths in joined.items()
            }
            best = max(self.columns, key=lambda each: (placed[each], bool(FOLDER_HEADER.fullmatch(each.key))))
            if placed[best] <= (0 if FOLDER_HEADER.fullmatch(best.key) else len(self.files) / 2):
                return
            self.files = joined[self._take("files", best)]
            if not FOLDER_HEADER.fullmatch(best.key):  # A class, a split or a patient may have its own folder.
                self.columns.append(best)

    def _names_repeat(self, index: PictureIndex) -> bool:
        if len(set(self.files)) < len(self.files):
            return True
        return any(len(found) > 1 for found in index.find(self.path, self.files, [""] * len(self.files)))

    def _take_splits(self) -> list[str] | None:
        for column in self.columns:
            if column.key in SPLIT_FLAGS and all(map(TRUTH.fullmatch, column.cells)):
                return [SPLIT_FLAGS[column.key][_is_true(cell)] for cell in self._take("splits", column).cells]
            values = set(column.cells) - {""}
            kinds = set(map(split_rules.kind_of, values))
            if any(kinds) if SPLIT_HEADER.fullmatch(column.key) else all(kinds) and kinds > {"train"}:
                cells = self._take("splits", column).cells
                return [plain if split_rules.is_plain(plain := class_names.key(cell)) else cell for cell in cells]
            if column.key == "split":
                raise InputError(f"{self}: the column 'split' must say train, val or test, not {min(values)!r}.")
        return None

    def _find(self, index: PictureIndex) -> list[Path | None]:
        pictures = []
        found = index.find(self.path, self.files, list(map(split_rules.kind_of, self.splits)))
        for number, file, paths in zip(self.numbers, self.files, found, strict=True):
            if len(paths) > 1:
                advice = "Give its folder and suffix, or name the table for its split."
                raise InputError(f"{self}, line {number}: {file!r} may be {paths[0]} or {paths[1]}. {advice}")
            pictures.append(paths[0] if paths else None)
        return pictures

    def _group_columns(self, data: DataSettings) -> list[Column]:
        """Return the column that ``data.group`` names, or with ``auto`` the plain ones, the widest group first."""
        if data.group not in groups.KEYWORDS:
            return list(filter(None, [self.named(data.group)]))
        plain = [each for each in self.columns if data.group == "auto" and groups.is_plain(each.heading, each.cells)]
        return sorted(plain, key=lambda each: groups.width_rank(each.heading))

    def _label_one_hot(self, flags: list[Column]) -> bool:
        marked = [[each.heading for each in flags if _is_true(each.cells[row])] for row in range(len(self.numbers))]
        for number, names in zip(self.numbers, marked, strict=True):
            if len(names) > 1:
                cause = f"{self}, line {number} marks {names[0]!r} and {names[1]!r}. A picture has one class"
                raise ChoiceError(f"{cause}. To learn one column, set data.label=COLUMN.")
        if all(marked) or len(flags) == len({*self.columns} - {*self.groups}):
            self.roles["classes"] = f"{ONE_HOT} {some_of(flags)}"
            self.taken["classes"] = flags
            self.labels = [names[0] if names else "" for names in marked]
        return self.labels is not None


def key_of(heading: str) -> str:
    """Return a heading's letters, in lower case."""
    return "".join(split_rules.words_of(heading))


def has_suffixes(cells: Iterable[str]) -> bool:
    """Return whether some of these cells end as the names of pictures do."""
    return any(cell[cell.rfind(".") :].lower() in SUFFIXES for cell in map(without_query, cells))


def _folded(heading: str) -> str:
    return re.sub(r"[\W_]", "", normal_name(heading).casefold())


def _prefer(columns: list[Column], is_better: Callable[[Column], bool]) -> list[Column]:
    return list(filter(is_better, columns)) or columns


def _is_text(cell: str) -> bool:
    return any(character.isalpha() for character in cell)


def _is_true(cell: str) -> bool:
    return bool((match := TRUTH.fullmatch(cell)) and match["true"])


def _columns(sheet: Sheet, is_known: Callable[[str], bool]) -> tuple[list[int], list[Column]]:
    """Return the numbers of the lines below the heading, and the columns that hold anything."""
    found = [set(filter(is_known, set(cells))) for cells in zip(*(line.cells for line in sheet.lines), strict=True)]
    file = max(range(len(found)), key=lambda at: (has_suffixes(found[at]), len(found[at])))
    header, lines = _cut_header(sheet.lines, file, found[file])
    width = max((at for at, cell in enumerate(header) if cell), default=len(header))
    for number, cells in lines:
        if all(header[file:width]) and any(cells[width + 1 :]):
            raise InputError(f"{sheet}, line {number} has more cells than the heading. Put quotes around the cell.")
    lines = [line for line in lines if line.cells != header]  # Tables that were pasted together repeat it.
    columns = [Column(heading, at + 1, [line.cells[at] for line in lines]) for at, heading in enumerate(header)]
    return [line.number for line in lines], [column for column in columns if any(column.cells)]


def _cut_header(lines: list[Line], file: int, known: set[str]) -> tuple[list[str], list[Line]]:
    """Return the headings, empty if there are none, and the lines below them. A title above them is dropped."""
    first = next(index for index, line in enumerate(lines) if line.cells[file] in known)
    above = [index for index in range(first) if sum(map(bool, lines[index].cells)) > 1 or len(lines[0].cells) == 1]
    for index in above:
        keys = list(map(key_of, lines[index].cells))
        if not has_suffixes(lines[index].cells) and (
            FILE_HEADER.fullmatch(keys[file]) or any(map(LABEL_HEADER.fullmatch, keys))
        ):
            return lines[index].cells, lines[index + 1 :]
    top = above[0] if above else first
    cells, below = lines[top].cells, lines[top + 1 :]
    recurring = all(any(line.cells[at] == cell for line in below) for at, cell in enumerate(cells) if at != file)
    if top == first or recurring or Path(cells[file]).suffix == Path(lines[first].cells[file]).suffix != "":
        return [""] * len(cells), lines[top:]  # The first row is about a picture, though perhaps a missing one.
    return cells, below
