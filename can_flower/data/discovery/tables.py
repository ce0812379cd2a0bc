"""A table of file names and labels, as people and spreadsheets save it."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from can_flower.config import normal_name
from can_flower.data import split_rules
from can_flower.errors import InputError

MAXIMUM_BYTES = 200_000_000
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
FILE_HEADER = re.compile("(image|img|picture|photo|file)(s|name|id|path|file|filename)?|filepaths|filenames|path")
LABEL_HEADER = re.compile(
    "(label|class|category|species|breed|diagnosis|target)(s|es|name|id|index|idx)?|classlabel|groundtruth|dx"
)
SPLIT_HEADER = re.compile("(data)?(split|set|subset|partition|usage|phase)")
SPLIT_FLAGS = {"isvalid": ("train", "val"), "istest": ("train", "test"), "istrain": ("test", "train")}
"""Columns of true and false, with the split that false means and the one that true means."""
TRUTH = re.compile(r"(?P<true>1([.,]0+)?|true)|0([.,]0+)?|false|", re.IGNORECASE)


class Row(NamedTuple):
    """What a table says of one picture."""

    line: int
    file: str
    label: str
    split: str | None
    """``None`` if the table has no column for it."""


class Line(NamedTuple):
    """One line of a table, before its columns are understood."""

    number: int
    cells: list[str]


def is_table(path: Path) -> bool:
    """Return whether a file may be a table of labels. A ``.txt`` must have a name that speaks of labels or a split."""
    if (suffix := path.suffix.lower()) == ".txt":
        return bool(split_rules.kind_of(path.stem) or re.search("label|annotation|metadata", path.stem.lower()))
    return suffix in (".csv", ".tsv", ".jsonl", *WORKBOOKS) and not path.name.startswith("~$")


def read_table(path: Path, is_known: Callable[[str], bool], *, guess: bool = True) -> list[Row]:
    """Read a table's rows, finding which columns hold the files, the labels and the splits.

    ``is_known`` says whether a cell names a picture. Without ``guess``, the labels need a usual heading.
    """
    lines = _lines(path)
    if not lines:
        raise InputError(f"{path} is empty.")
    file = _file_column(path, lines, is_known)
    header, lines = _cut_header(lines, file, is_known)
    keys = [_key(cell) for cell in header]
    if keys[:3] == ["path", "class", "probability"]:
        raise InputError(f"{path} holds predictions. If they are right, delete the column 'probability'.")
    width = max((index for index, cell in enumerate(header) if cell), default=len(header))
    for number, cells in lines:
        if all(header[file:width]) and any(cells[width + 1 :]):
            raise InputError(f"{path}, line {number} has more cells than the heading. Put quotes around the cell.")
    columns = {index: [cells[index] for _, cells in lines] for index in range(len(header))}
    files = columns.pop(file)
    sides = _take_splits(path, keys, columns) or [None] * len(lines)
    columns = {index: cells for index, cells in columns.items() if any(cells)}
    numbers = [line.number for line in lines]
    labels = _labels(path, header, columns, numbers, guess)
    return list(map(Row, numbers, files, labels, sides))


def _key(heading: str) -> str:
    return "".join(split_rules.words_of(heading))


def _lines(path: Path) -> list[Line]:
    """Read the lines that hold anything, padded to one width."""
    if path.suffix.lower() in WORKBOOKS:
        raise InputError(f"{path} is a workbook. Save its sheet of labels beside it as CSV UTF-8.")
    if path.stat().st_size > MAXIMUM_BYTES:
        raise InputError(f"{path} has more than {MAXIMUM_BYTES:,} bytes, the limit for a table of labels.")
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        number = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {number} is not UTF-8. Save the table as CSV UTF-8.") from None
    rows = _json_lines(path, text) if path.suffix.lower() == ".jsonl" else _separated_lines(path, text)
    stripped = (Line(number, [normal_name(cell.strip()) for cell in cells]) for number, cells in rows)
    lines = [line for line in stripped if any(line.cells)]
    width = max((len(line.cells) for line in lines), default=0)
    if width * len(lines) > MAXIMUM_BYTES:
        raise InputError(f"{path} has more than {MAXIMUM_BYTES:,} cells, the limit for a table of labels.")
    return [Line(number, cells + [""] * (width - len(cells))) for number, cells in lines]


def _separated_lines(path: Path, text: str) -> list[Line]:
    """Parse delimited text, with the delimiter that most lines have."""
    sample = [re.sub('"[^"]*"', "", line) for line in text[:100_000].splitlines() if line.strip()]
    counts = {mark: sum(mark in line for line in sample) for mark in "\t;,|"}
    mark = max(counts, key=counts.__getitem__)
    delimiter = mark if 2 * counts[mark] >= len(sample) or path.suffix.lower() != ".txt" else " "
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    lines = [Line(0, [])]
    try:
        lines.extend(Line(reader.line_num, cells) for cells in reader)
    except csv.Error as error:
        raise InputError(f"{path}, line {lines[-1].number + 1}: {error}. Check its quotes.") from None
    return lines


def _json_lines(path: Path, text: str) -> list[Line]:
    """Parse JSON lines such as Hugging Face's ``metadata.jsonl``. The first object's keys are the heading."""
    records = {}
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            records[number] = {**json.loads(line.strip() or "{}")}
        except (ValueError, TypeError, RecursionError):
            raise InputError(f"{path}, line {number} is not a JSON object.") from None
    keys = list(next(filter(None, records.values()), {}))
    cells = {number: [each.get(key) for key in keys] for number, each in records.items()}
    return [Line(0, keys), *(Line(at, ["" if each is None else str(each) for each in cells[at]]) for at in cells)]


def _file_column(path: Path, lines: list[Line], is_known: Callable[[str], bool]) -> int:
    """Find the column that names most pictures. Row numbers can do that too, so a heading counts for more."""

    def merit(index: int) -> tuple[bool, bool, int]:
        cells = [line.cells[index] for line in lines]
        found = set(filter(is_known, set(cells)))
        top = cells[: next((row for row, cell in enumerate(cells) if cell in found), 0)]
        return any(FILE_HEADER.fullmatch(_key(cell)) for cell in top), any(map(_is_text, found)), len(found)

    merits = [merit(index) for index in range(len(lines[0].cells))]
    if not any(max(merits)):
        raise InputError(f"{path} names none of the pictures beside it.")
    tied = [index for index, each in enumerate(merits) if each == max(merits)]
    return next((index for index in tied if _key(lines[0].cells[index]) not in ("", "unnamed")), tied[0])


def _is_text(cell: str) -> bool:
    return any(character.isalpha() for character in cell)


def _cut_header(lines: list[Line], file: int, is_known: Callable[[str], bool]) -> tuple[list[str], list[Line]]:
    """Return the headings, empty if there are none, and the lines below them. A title above them is dropped."""
    first = next(index for index, line in enumerate(lines) if is_known(line.cells[file]))
    above = [index for index in range(first) if sum(map(bool, lines[index].cells)) > 1 or len(lines[0].cells) == 1]
    for index in above:
        keys = list(map(_key, lines[index].cells))
        if FILE_HEADER.fullmatch(keys[file]) or any(map(LABEL_HEADER.fullmatch, keys)):
            return lines[index].cells, lines[index + 1 :]
    top = above[0] if above else first
    cells, below = lines[top].cells, lines[top + 1 :]
    recurring = all(any(line.cells[at] == cell for line in below) for at, cell in enumerate(cells) if at != file)
    if top == first or recurring or Path(cells[file]).suffix == Path(lines[first].cells[file]).suffix != "":
        return [""] * len(cells), lines[top:]  # The first row is about a picture, though perhaps a missing one.
    return cells, below


def _take_splits(path: Path, keys: list[str], columns: dict[int, list[str]]) -> Sequence[str | None]:
    """Remove the column of splits from ``columns`` and return it, or return nothing if there is none."""
    for index, cells in columns.items():
        if keys[index] in SPLIT_FLAGS and all(map(TRUTH.fullmatch, cells)):
            return [SPLIT_FLAGS[keys[index]][_is_true(cell)] for cell in columns.pop(index)]
        values = set(cells) - {""}
        kinds = set(map(split_rules.kind_of, values))
        if any(kinds) if SPLIT_HEADER.fullmatch(keys[index]) else all(kinds) and kinds > {"train"}:
            return columns.pop(index)
        if keys[index] == "split" and values:
            raise InputError(f"{path}: the column 'split' must say train, val or test, not {min(values)!r}.")
    return []


def _is_true(cell: str) -> bool:
    return bool((match := TRUTH.fullmatch(cell)) and match["true"])


def _labels(path: Path, header: list[str], columns: dict[int, list[str]], numbers: list[int], guess: bool) -> list[str]:
    """Return each row's class: from one-hot columns, a usual heading, or with ``guess`` a column that repeats."""
    usual = [index for index in columns if LABEL_HEADER.fullmatch(_key(header[index]))]
    flags = [index for index, cells in columns.items() if header[index] and all(map(TRUTH.fullmatch, set(cells)))]
    if len(flags) > 1 and (not usual or (len(usual) > 1 and {*usual} <= {*flags})):
        marked = [[header[index] for index in flags if _is_true(columns[index][row])] for row in range(len(numbers))]
        for number, names in zip(numbers, marked, strict=True):
            if len(names) > 1:
                raise InputError(f"{path}, line {number} marks {names[0]!r} and {names[1]!r}. A picture has one class.")
        if all(marked) or (guess and len(flags) == len(columns)):
            return [names[0] if names else "" for names in marked]
    if usual:
        pairings = set(zip(*(columns[index] for index in usual), strict=True))
        if all(len(set(columns[index])) == len(pairings) for index in usual):  # A class's number and its name.
            return max((columns[index] for index in usual), key=lambda cells: any(map(_is_text, cells)))
        usual = [index for index in usual if _key(header[index]) == "label"]
    elif guess:
        usual = [index for index, cells in columns.items() if len(set(cells)) < len(cells)]
    if len(usual) != 1:
        found = f" It has {', '.join(repr(cell) for cell in header[:12] if cell)}." if any(header) else ""
        raise InputError(f"{path} has no column that is clearly the class. Give that one the heading 'label'.{found}")
    return columns[usual[0]]
