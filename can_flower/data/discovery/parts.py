"""A table's rows as splits of labelled pictures."""

import json
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path

from can_flower.console import some_of
from can_flower.data.class_names import Naming, key
from can_flower.data.discovery.reading import Part
from can_flower.data.discovery.tables import Table
from can_flower.data.split_rules import kind_of
from can_flower.errors import InputError


def parts_of(table: Table, naming: Naming, known: Mapping[Path, str], fixed: Container[Path]) -> list[Part]:
    """Sort a table's pictures by split, except the ``fixed`` ones. A list without labels takes the ``known`` ones.

    A column, the table's name or the picture's folder names the split.
    """
    labels = table.labels or [known.get(path, "") if path else "" for path in table.pictures]
    rows: dict[str, list[tuple[Path, str]]] = {}
    notes: list[tuple[str, str]] = []
    for row, (path, label, split) in enumerate(zip(table.pictures, labels, table.splits, strict=True)):
        place, file = f"{table}, line {table.numbers[row]}", table.files[row]
        if not path:
            notes.append((split, f"{place}: there is no {file}" if file else f"{place}: no file is named"))
        elif table.split_column and not kind_of(split):
            notes.append((split, f"{place}: the split {split!r} is not train, val or test"))
        elif not label or (table.labels and naming.is_missing(label)):
            notes.append((split, f"{place}: {file} has no label"))
        elif path not in fixed:
            folder = table.index.splits.get(path, "")
            rows.setdefault((split or (folder if folder != label else "")).lower(), []).append((path, label))
    parts = {split: _part(table, split, own) for split, own in rows.items()}
    ordered = sorted(parts.values(), key=lambda part: (part.kind not in ("train", ""), part.rank))
    earlier = {part: list[str]() for part in ordered}
    for split, note in notes if ordered else ():
        earlier[parts.get(split.lower(), ordered[0])].append(note)
    for part in ordered:
        part.notes[:0] = earlier[part]
    return ordered


def describe_missing(table: Table, naming: Naming) -> list[str]:
    """Count the rows whose label is a word for none, such as ``NA``, with the setting that makes it a class."""
    counts = Counter(label for label in table.labels or () if label and naming.is_missing(label))
    found = {label: f"{count:,} rows of {table} have {label}, which means no label" for label, count in counts.items()}
    return [f"{found[label]}. If it is a class, set 'data.spellings=[[{json.dumps(label)}]]'." for label in counts]


def _part(table: Table, split: str, rows: list[tuple[Path, str]]) -> Part:
    """Make a part in order of path, so that the rows' order changes nothing. A picture of two classes is left out."""
    is_named_so = split in ("", table.path.stem.lower(), table.sheet.name.lower())
    part = Part(str(table) if is_named_so else f"{table} ({split})", split, table=table)
    classes: dict[Path, list[str]] = {}
    for path, label in sorted(rows):
        classes.setdefault(path, []).append(label)
    for path, labels in classes.items():
        if len(set(map(key, labels))) > 1:
            part.notes.append(f"{table}: {path} has more than one class: {some_of(sorted(set(labels)))}")
            continue
        part.labels[path] = labels[0]
        if len(labels) > 1:
            part.notes.append(f"{table}: a second row for {path}")
    if 2 * len(part.labels) < len(classes):
        raise InputError(f"{table} gives most pictures several classes, and a picture has one. {part.notes[0]}.")
    return part
