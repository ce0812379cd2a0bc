"""A table with some cells changed and some rows added. All else stays as its owner has saved it."""

import csv
import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from itertools import pairwise

from can_flower.data.discovery.sheets import WORKBOOKS, Sheet, delimiter_of
from can_flower.errors import InputError

Cells = Mapping[int, str]
"""New text by column, counted from 1."""
LOST_IN_A_WORKBOOK = ("xl/drawings/", "xl/pivot", "xl/vba", "xl/externalLinks/")
"""The parts of a workbook that openpyxl would not write back whole."""


def rewritten(sheet: Sheet, changed: Mapping[int, Cells], added: Sequence[Cells]) -> bytes:
    """Return the sheet's file with these cells changed in the lines of these numbers, and with more rows."""
    suffix = sheet.path.suffix.lower()
    if suffix in WORKBOOKS:
        return _workbook(sheet, changed, added)
    content = sheet.path.read_bytes()
    encoding = json.detect_encoding(content)
    text = content.decode(encoding)
    if suffix == ".jsonl":
        return _json_lines(text, sheet.lines[0].cells, changed, added).encode(encoding)
    if suffix == ".json" or not (delimiter := delimiter_of(sheet.path, text)):
        raise InputError(f"{sheet.path} is in a form that is only read. To change labels here, save it as CSV.")
    return _delimited(text, delimiter, len(sheet.lines[0].cells), changed, added).encode(encoding)


def _delimited(text: str, delimiter: str, width: int, changed: Mapping[int, Cells], added: Sequence[Cells]) -> str:
    lines = io.StringIO(text, newline="").readlines()
    ending = lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"
    if not text.endswith(("\r", "\n")):
        lines[-1] += ending

    def row(cells: list[str], new: Cells) -> str:
        cells = [*cells, *[""] * (max(new) - len(cells))]
        output = io.StringIO()
        csv.writer(output, delimiter=delimiter).writerow(new.get(at, cell) for at, cell in enumerate(cells, start=1))
        return output.getvalue().removesuffix("\r\n") + ending

    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records = {}
    for cells in reader:
        records[reader.line_num] = cells
    spans = pairwise([0, *records])  # A quoted cell may run over several lines.
    kept = [row(records[end], changed[end]) if end in changed else "".join(lines[start:end]) for start, end in spans]
    return "".join([*kept, *(row([""] * width, cells) for cells in added)])


def _json_lines(text: str, keys: list[str], changed: Mapping[int, Cells], added: Sequence[Cells]) -> str:
    def line(record: str, new: Cells) -> str:
        return json.dumps(json.loads(record) | {keys[at - 1]: cell for at, cell in new.items()}, ensure_ascii=False)

    lines = text.rstrip("\n").split("\n")
    kept = [line(each, changed[number]) if number in changed else each for number, each in enumerate(lines, start=1)]
    return "\n".join([*kept, *(line("{}", cells) for cells in added), ""])


def _workbook(sheet: Sheet, changed: Mapping[int, Cells], added: Sequence[Cells]) -> bytes:
    import openpyxl

    with zipfile.ZipFile(sheet.path) as archive:
        has_more = any(name.startswith(LOST_IN_A_WORKBOOK) for name in archive.namelist())
    book = openpyxl.load_workbook(sheet.path, rich_text=True)
    cells = (cell for each in book.worksheets for row in each.iter_rows() for cell in row)
    page = book[sheet.name] if sheet.name else next(each for each in book.worksheets if any(map(any, each.values)))
    if has_more or page.merged_cells.ranges or any(cell.data_type == "f" for cell in cells):
        lost = "formulas, merged cells, drawings or macros, which saving it from here could spoil"
        raise InputError(f"{sheet.path} has {lost}. To change labels here, save it as CSV.")
    for number, new in [*changed.items(), *enumerate(added, start=sheet.lines[-1].number + 1)]:
        for column, text in new.items():
            page.cell(number, column, text)
    output = io.BytesIO()
    book.save(output)
    return output.getvalue()
