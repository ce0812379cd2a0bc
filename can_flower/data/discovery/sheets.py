"""The cells of a table, as people and programs save it: delimited text, a workbook, JSON lines, or JSON."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from can_flower.config import normal_name
from can_flower.data import split_rules
from can_flower.errors import InputError

MAXIMUM_BYTES = 200_000_000
MAXIMUM_WORKBOOK_CELLS = 10_000_000
WORKBOOKS = (".xlsx", ".xlsm")
UNSUPPORTED = (".xls", ".ods", ".numbers", ".parquet", ".feather")
GENERAL = (".xml", ".mat", ".npy", ".pkl", ".pickle", ".rds", ".db", ".sqlite")
"""Not read either. These hold labels only if their names say so."""
PICTURE = re.compile(rb"\.(jpe?g|png|tiff?|bmp|webp|heic|dcm)\b", re.IGNORECASE)
SPEAKS_OF_LABELS = re.compile("label|annotation|metadata|split|coco", re.IGNORECASE)


class Line(NamedTuple):
    """One line of a table, before its columns are understood."""

    number: int
    cells: list[str]


class Sheet(NamedTuple):
    """The lines of a table that hold anything, padded to one width."""

    path: Path
    lines: list[Line]
    name: str = ""
    """In a workbook of several."""

    def __str__(self) -> str:
        return f"{self.path}, sheet {self.name!r}" if self.name else str(self.path)


def is_table(path: Path) -> bool:
    """Return whether a file may be a table of labels. A ``.txt`` must be named for that, or list pictures."""
    if (suffix := path.suffix.lower()) == ".txt":
        return path.is_file() and (is_named_for_labels(path) or _lists_pictures(path))
    if suffix in GENERAL:
        return bool(re.search("labels|annotations", path.stem, re.IGNORECASE)) and path.is_file()
    return suffix in (".csv", ".tsv", ".jsonl", ".json", *WORKBOOKS, *UNSUPPORTED) and path.is_file()


def read_sheets(path: Path, is_known: Callable[[str], bool]) -> list[Sheet]:
    """Read a file's tables. ``is_known`` says whether a text names a picture."""
    suffix = path.suffix.lower()
    if suffix in (*UNSUPPORTED, *GENERAL):
        raise InputError(f"{path} is in a format that is not read. Save it as .xlsx or as CSV UTF-8.")
    _require_small(path, path.stat().st_size, "bytes")
    if suffix in WORKBOOKS:
        return _workbook(path)
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        number = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {number} is not UTF-8. Save the table as CSV UTF-8.") from None
    if path.name == "train_test_split.txt" and path.with_name("images.txt").is_file():
        return [_sheet(path, _cub_split(path, text))]
    if suffix == ".json":
        return [_sheet(path, _json(path, text, is_known))]
    return [_sheet(path, _json_lines(path, text) if suffix == ".jsonl" else _separated(path, text, is_known))]


def is_named_for_labels(path: Path) -> bool:
    """Return whether a file's name speaks of labels or a split."""
    return bool(split_rules.kind_of(path.stem) or SPEAKS_OF_LABELS.search(path.stem))


def _lists_pictures(path: Path) -> bool:
    lines = []
    with suppress(OSError), path.open("rb") as file:
        lines = file.read(4096).splitlines()
    return len(lines) > 2 and 2 * sum(map(bool, map(PICTURE.search, lines))) > len(lines)


def _cub_split(path: Path, flags: str) -> list[Line]:
    """Join CUB-200's ``train_test_split.txt`` with the ``images.txt`` that gives each number its file."""
    listed = path.with_name("images.txt").read_text("utf-8-sig", errors="replace")
    files = dict(re.findall(r"^(\d+)[ \t]+(.+)", listed, re.MULTILINE))
    rows = enumerate(re.findall(r"^(\d+)[ \t]+(\S+)", flags, re.MULTILINE), start=1)
    return [Line(0, ["file", "is_train"]), *(Line(at, [files.get(number, ""), flag]) for at, (number, flag) in rows)]


def _require_small(path: Path, count: int, unit: str, most: int = MAXIMUM_BYTES) -> None:
    if count > most:
        raise InputError(f"{path} has more than {most:,} {unit}, the limit for a table of labels.")


def _sheet(path: Path, rows: Iterable[Line], name: str = "") -> Sheet:
    stripped = (Line(number, [normal_name(cell.strip()) for cell in cells]) for number, cells in rows)
    lines = [line for line in stripped if any(line.cells)]
    width = max((len(line.cells) for line in lines), default=0)
    _require_small(path, width * len(lines), "cells")
    return Sheet(path, [Line(number, cells + [""] * (width - len(cells))) for number, cells in lines], name)


def _as_text(value: object) -> str:
    return "" if value is None else str(value)


def delimiter_of(path: Path, text: str) -> str | None:
    """Return the delimiter that most lines have, or ``None`` for a plain list with spaces."""
    sample = [re.sub('"[^"]*"', "", line) for line in text[:100_000].splitlines() if line.strip()]
    counts = {mark: sum(mark in line for line in sample) for mark in "\t;,|"}
    mark = max(counts, key=counts.__getitem__)
    return None if 2 * counts[mark] < len(sample) and path.suffix.lower() == ".txt" else mark


def _separated(path: Path, text: str, is_known: Callable[[str], bool]) -> list[Line]:
    """Parse delimited text. In a plain list, a name may have spaces."""
    if not (mark := delimiter_of(path, text)):
        return [Line(at, _words(line.strip(), is_known)) for at, line in enumerate(text.splitlines(), start=1)]
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=mark, skipinitialspace=True, strict=True)
    lines = [Line(0, [])]
    try:
        lines.extend(Line(reader.line_num, cells) for cells in reader)
    except csv.Error as error:
        raise InputError(f"{path}, line {lines[-1].number + 1}: {error}. Check its quotes.") from None
    return lines


def _words(line: str, is_known: Callable[[str], bool]) -> list[str]:
    """Split a line at its spaces, except those in quotes and in the name of a picture with which it begins."""
    words = [quoted or plain for quoted, plain in re.findall(r'"([^"]*)"|(\S+)', line)]
    named = (count for count in range(2, min(len(words), 8) + 1) if is_known(" ".join(words[:count])))
    count = 1 if not words or is_known(words[0]) else next(named, 1)
    return [" ".join(words[:count]), *words[count:]]


def _workbook(path: Path) -> list[Sheet]:
    """Read each sheet's values as they were last calculated. A merged cell's value holds for all its rows."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            _require_small(path, sum(member.file_size for member in archive.infolist()), "bytes when unpacked")
            book = openpyxl.load_workbook(path, data_only=True, keep_links=False)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged workbook gives errors of every type.
        raise InputError(f"{path} cannot be read as a workbook ({error}). Save it again, with no password.") from None
    sheets = []
    for sheet in book.worksheets:
        _require_small(path, sheet.max_row * sheet.max_column, "cells in a sheet", MAXIMUM_WORKBOOK_CELLS)
        rows = [list(map(_as_text, row)) for row in sheet.iter_rows(values_only=True)]
        for merged in sheet.merged_cells.ranges:
            for row in rows[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
        sheets.append(_sheet(path, map(Line, range(1, len(rows) + 1), rows), sheet.title))
    sheets = [sheet for sheet in sheets if sheet.lines]
    return sheets if len(sheets) > 1 else [Sheet(path, sheets[0].lines if sheets else [])]


def _json_lines(path: Path, text: str) -> list[Line]:
    """Parse JSON lines such as Hugging Face's ``metadata.jsonl``."""
    records = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            records.append((number, {**json.loads(line.strip() or "{}")}))
        except (ValueError, TypeError, RecursionError):
            raise InputError(f"{path}, line {number} is not a JSON object.") from None
    return _records(path, records)


def _records(path: Path, records: Sequence[tuple[int, Mapping[str, Any]]]) -> list[Line]:
    """Turn numbered objects into lines, below a heading of their keys."""
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    _require_small(path, len(keys) * len(records), "cells")
    return [Line(0, keys), *(Line(at, [_as_text(record.get(key)) for key in keys]) for at, record in records)]


def _json(path: Path, text: str, is_known: Callable[[str], bool]) -> list[Line]:
    """Parse JSON of a known form. Any other gives no lines, and is refused if it names pictures."""
    names_pictures = any(map(is_known, re.findall(r'"([^"\n]{1,500}\.[A-Za-z]{3,4})"', text)))
    for form in (_coco, _flat_objects, _split_lists) if names_pictures else (_coco,):
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return _records(path, form(json.loads(text)))
    if names_pictures:
        forms = "COCO's JSON, with 'images', 'annotations' and 'categories'; a list of flat objects; or split lists"
        raise InputError(f"{path} names pictures, and is not {forms}. Export it as CSV.")
    return []


def _flat_objects(document: Any) -> list[tuple[int, Mapping[str, Any]]]:
    """Return the records of a list of objects, such as Label Studio's JSON-MIN."""
    if any(isinstance(value, dict | list) for record in document for value in record.values()):
        raise ValueError("the objects are nested")
    return list(enumerate(document, start=1))


def _split_lists(document: Any) -> list[tuple[int, Mapping[str, Any]]]:
    """Return a record for each file in ``{"train": [...], "test": [...]}``."""
    rows = [{"file": file, "split": split} for split, files in document.items() for file in files]
    if not all(split_rules.kind_of(row["split"]) and isinstance(row["file"], str) for row in rows):
        raise ValueError("it has more than files by split")
    return list(enumerate(rows, start=1))


def _coco(document: Any) -> list[tuple[int, Mapping[str, Any]]]:
    """Return a record for each image and each of its categories, numbered as in ``images``."""
    names = {str(each["id"]): each["name"] for each in document["categories"]}
    labels: dict[str, dict[str, None]] = {}
    for each in document["annotations"]:
        labels.setdefault(str(each["image_id"]), {})[names[str(each["category_id"])]] = None
    records: list[tuple[int, Mapping[str, Any]]] = []
    for number, image in enumerate(document["images"], start=1):
        own = {"file_name": image["file_name"]} | {key: image[key] for key in image if key != "id"}
        records += [(number, own | {"label": label}) for label in labels.get(str(image["id"]), [""])]
    return records
