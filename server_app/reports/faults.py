"""A judgement's classes and confusions, worst first, for the report and the terminal alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ClassRow(NamedTuple):
    name: str
    images: int
    recall: float | None
    precision: float | None


class Confusion(NamedTuple):
    true: str
    predicted: str
    images: int
    share: float
    """Percent of the true class's images."""


def worst_classes(summary: Mapping[str, Any]) -> list[ClassRow]:
    """By recall, then precision. Classes without images come last, and only if something was taken for them."""
    rows = [ClassRow(name, row["images"], row["recall"], row["precision"]) for name, row in summary["classes"].items()]
    shown = [row for row in rows if row.images or row.precision is not None]
    return sorted(shown, key=lambda row: (not row.images, row.recall or 0, row.precision or 0, -row.images))


def worst_confusions(summary: Mapping[str, Any]) -> list[Confusion]:
    """By the number of images, then by their share of the class."""
    confusions = [
        Confusion(true, predicted, images, 100 * images / summary["classes"][true]["images"])
        for true, row in summary["confusion"].items()
        for predicted, images in row.items()
        if predicted != true
    ]
    return sorted(confusions, key=lambda each: (-each.images, -each.share))
