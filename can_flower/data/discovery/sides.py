"""Keeping training and test pictures apart: the seeded split, and the search for copies across a split."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from can_flower.config import DataSettings
from can_flower.console import some_of
from can_flower.data import duplicates, near_copies, split_rules
from can_flower.data.tasks import Cell
from can_flower.data.thumbnails import thumbnails_of

Cells = dict[Path, Cell]


@dataclass
class Sides:
    """The pictures of a source, each with its domain and class."""

    root: Path
    data: DataSettings
    cache: Path | None
    train: Cells = field(default_factory=dict)
    test: Cells = field(default_factory=dict)
    unsplit: Cells = field(default_factory=dict)
    bases: dict[str, Path] = field(default_factory=dict)
    """For each domain, the folder below which a picture's path decides its side."""

    def divide(self, groups: Mapping[Path, str]) -> list[str]:
        """Add each unsplit picture to a side, with its group or its near copies. Return the warnings."""
        cells, data = self.unsplit, self.data
        own = {path: path.relative_to(self.bases[domain]).as_posix() for path, (domain, _) in cells.items()}
        loose = {path: cell for path, cell in cells.items() if path not in groups}
        leaders = self._leaders(loose) if data.test_share and data.separate_copies else {}
        ties = [f"/{groups[path]}" if path in groups else own[leaders.get(path, path)] for path in cells]
        chosen = split_rules.seeded_tests(ties, list(cells.values()), data)
        for (path, cell), is_test in zip(cells.items(), chosen, strict=True):
            (self.test if is_test else self.train)[path] = cell
        warnings = []
        if leaders:
            example = "{} and {}".format(*next(iter(leaders.items())))
            warnings.append(f"{near_copies.kept_together(len(leaders), len(loose))} One pair is {example}.")
        if data.test_share and groups and cells and not any(chosen):
            cause = f"{self.root} has too few groups to keep one for testing"
            warnings.append(f"{cause}. If its pictures do not belong together so, set data.group=none.")
        return warnings

    def separate(self, groups: Mapping[Path, str]) -> tuple[dict[Path, Path], list[str]]:
        """Take the copies of training pictures out of the test pictures. Return them, and the warnings."""
        count = len(self.test)
        given = {path: cell for path, cell in self.test.items() if path not in self.unsplit}
        copies = self._originals(given) if self.data.separate_copies else {}
        copies |= duplicates.in_both_splits(list(self.test), list(self.train))
        warnings = []
        if copies:
            pairs = some_of([f"{copy} = {original}" for copy, original in copies.items()])
            found = f"{len(copies):,} of {count:,} test pictures are copies or near copies of training pictures"
            outcome = "are not scored" if self.data.separate_copies else "are scored, as data.separate_copies is false"
            warnings.append(f"{found}, and {outcome}: {pairs}.")
        if self.data.separate_copies:
            self.test = {path: cell for path, cell in self.test.items() if path not in copies}
        trained = {groups[path] for path in self.train if path in groups}
        if crossing := [path for path in self.test if groups.get(path) in trained]:
            found = f"In the split that {self.root} has, {len(crossing):,} test pictures share a group with training"
            warnings.append(f"{found} pictures, so accuracy may be too high: {some_of(crossing)}.")
        return copies, warnings

    def _leaders(self, cells: Cells) -> dict[Path, Path]:
        """Map each picture that is a near copy of an earlier one to the first of its set."""
        paths = list(cells)
        leaders = near_copies.leaders(self._thumbnails(paths), _rows_by_cell(list(cells.values())))
        return {path: paths[leader] for path, leader in zip(paths, leaders, strict=True) if paths[leader] != path}

    def _originals(self, tests: Cells) -> dict[Path, Path]:
        """Map each of these pictures that is a near copy of a training picture to that one."""
        tested = set(tests.values())
        train = {path: cell for path, cell in self.train.items() if cell in tested}
        if not train:
            return {}
        paths, classes = [*tests, *train], _rows_by_cell([*tests.values(), *train.values()])
        originals = near_copies.originals(self._thumbnails(paths), classes, len(tests))
        return {paths[copy]: paths[original] for copy, original in sorted(originals.items())}

    def _thumbnails(self, paths: list[Path]) -> np.ndarray:
        return thumbnails_of(paths, self.data.bits, self.cache)


def _rows_by_cell(cells: list[Cell]) -> list[np.ndarray]:
    rows: dict[Cell, list[int]] = {}
    for row, cell in enumerate(cells):
        rows.setdefault(cell, []).append(row)
    return list(map(np.array, rows.values()))
