"""Where a picture belongs in a site's folder, and what its table must say, so that a run reads a given class."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from can_flower.config import normal_name
from can_flower.data import split_rules
from can_flower.data.class_names import Naming
from can_flower.data.discovery.holders import HOLDERS
from can_flower.data.discovery.reading import Reading
from can_flower.data.discovery.rewriting import rewritten
from can_flower.data.discovery.tables import Table
from can_flower.data.files import CLUTTER, free_name
from can_flower.errors import InputError

LONGEST_NAME = 200
"""In bytes."""


@dataclass
class Plan:
    """The files to move, and the tables to replace, so that some pictures have new classes."""

    places: dict[Path, Path] = field(default_factory=dict)
    """Where each picture is to be, which may be where it is."""
    classes: dict[Path, str] = field(default_factory=dict)
    """The class that a run is then to read in each of those places."""
    tables: dict[Path, bytes] = field(default_factory=dict)


class Filing:
    """A folder's labelled pictures as a run reads them. It changes nothing itself."""

    def __init__(self, root: Path, readings: Mapping[str, Reading], naming: Naming) -> None:
        self.root, self.readings = root, readings
        training = [each.train.labels for each in readings.values() if each.train]
        testing = [each.test.labels for each in readings.values() if each.test]
        self._names = naming.names_of(label for labels in (*training, *testing) for label in labels.values())
        self._naming = naming
        self.train = {path: self._names[label] for labels in training for path, label in labels.items()}
        self.test = {path: self._names[label] for labels in testing for path, label in labels.items()}
        """Both give each picture's class, as the model spells it."""
        sources = (names for each in readings.values() for names in each.groups.values())
        self.groups = {path: name for names in sources for path, name in names.items()}

    def class_of(self, typed: str) -> str:
        """Return the class that a typed name means, which may be a new one."""
        own = Naming(classes=self._names.values())
        if known := self._naming.find(typed) or own.find(typed):
            return known
        name = own.names_of([typed])[typed]
        if own.is_missing(name) or not name.isprintable() or len(name.encode()) > LONGEST_NAME:
            raise InputError(f"{typed[:LONGEST_NAME]!r} cannot name a class: it is too long, or stands for no label.")
        if re.match(r"[=+@~.]|-\D", name):
            raise InputError(f"A class cannot start with {name[0]!r}, which spreadsheets and folders take for a sign.")
        return name

    def plan(self, classes: Mapping[Path, str], inbox: Path | None) -> Plan:
        """Plan to give pictures these classes. Each is a training picture, or else lies in the inbox."""
        plan, edits = Plan(), dict[Table, dict[Path, str]]()
        taken = {path.stem.casefold() for path in (*self.train, *self.test)}
        for path, name in classes.items():
            steps = [] if path in self.train or not inbox else list(path.relative_to(inbox).parts[:-1])
            reading = self._reading_for(path, steps)
            table = reading.train.table if reading.train else None
            if table and table.labels:
                place = path if path in self.train else free_name(self._beside_others(reading, name) / path.name, taken)
                edits.setdefault(table, {})[place] = name
            else:
                place = self._moved(reading, path, name) if path in self.train else self._added(reading, steps, name)
                near = {each.stem.casefold() for each in plan.classes if each.parent == place}
                place = path if place == path.parent else free_name(place / path.name, near)
            plan.places[path], plan.classes[place] = place, name
        plan.tables = {table.path: self._edited(table, own) for table, own in edits.items()}
        return plan

    def require_as_planned(self, plan: Plan, after: "Filing") -> None:
        """Raise ``InputError`` unless the folder is now read as before, but for the plan's changes."""
        train = {plan.places.get(path, path): name for path, name in self.train.items()} | plan.classes
        groups = {plan.places.get(path, path): name for path, name in self.groups.items()}
        for path, name in train.items():
            if after.train.get(path) != name or after.groups.get(path) != groups.get(path, after.groups.get(path)):
                raise InputError(f"A run would then no longer read {path} as {name!r}, or in its group.")
        if not self.test.items() <= after.test.items():
            raise InputError(f"A run would then read other test pictures in {self.root}.")

    def _reading_for(self, path: Path, steps: list[str]) -> Reading:
        """Return the reading of the picture's domain. In the inbox, a first folder names that, and leaves ``steps``."""
        for reading in self.readings.values():
            if reading.train and path in reading.train.labels:
                return reading
        if steps and normal_name(steps[0]) in self.readings:
            return self.readings[normal_name(steps.pop(0))]
        if len(self.readings) != 1:
            raise InputError(f"Put {path.name} in a folder of the inbox that is named for its domain.")
        return next(iter(self.readings.values()))

    def _moved(self, reading: Reading, path: Path, name: str) -> Path:
        """Return the folder of a training picture, with that of another class in the place of its own."""
        above, below = self._around_class(reading, path)
        return self._class_folder(above, name).joinpath(*below)

    def _added(self, reading: Reading, steps: list[str], name: str) -> Path:
        """Return the folder for a new picture. Where folders are groups, those that it has in the inbox are kept."""
        if not (reading.train and reading.train.labels):
            return self._class_folder(reading.base / "train", name)
        above, below = self._around_class(reading, next(iter(reading.train.labels)))
        own = steps if any(reading.subfolders.values()) else []
        if "<group>/<class>" in reading.layout:
            if not steps:
                raise InputError("This site sorts its pictures by group. Put them in such folders in the inbox too.")
            above, own = above.parent / steps[0], []
        usual = [step for step in below if step.lower() in HOLDERS or split_rules.kind_of(step)]
        return self._class_folder(above, name).joinpath(*usual, *own)

    def _around_class(self, reading: Reading, path: Path) -> tuple[Path, list[str]]:
        """Return the folder that holds a picture's class folder, and the folders between that and the picture."""
        assert reading.train
        steps = path.relative_to(reading.base).parts[:-1]
        first = 1 if reading.layout.startswith("<split>") else 0
        label = reading.train.labels[path]
        places = [at for at, step in enumerate(steps) if normal_name(step) == label and at >= first]
        if not places:
            raise InputError(f"The class of {path} comes from no folder or table that can be changed here.")
        return reading.base.joinpath(*steps[: places[0]]), list(steps[places[0] + 1 :])

    def _class_folder(self, above: Path, name: str) -> Path:
        """Return a class's folder, under the name that it has there already, if any."""
        for folder in sorted(above.iterdir()) if above.is_dir() else ():
            if self._names.get(normal_name(folder.name)) == name:
                return folder
        if re.search(r"^[.~]|[/\\]", name) or name in CLUTTER:
            raise InputError(f"No folder can be named {name!r}. Choose a name without a slash.")
        return above / name

    def _beside_others(self, reading: Reading, name: str) -> Path:
        """Return the folder for a new picture whose class is in a table."""
        common = self._common_folders[id(reading)]
        return self._class_folder(common, name) if reading.has_class_folders else common

    @cached_property
    def _common_folders(self) -> dict[int, Path]:
        parts = {id(each): each.train for each in self.readings.values() if each.train}
        return {key: Path(os.path.commonpath({path.parent for path in part.labels})) for key, part in parts.items()}

    def _edited(self, table: Table, classes: Mapping[Path, str]) -> bytes:
        """Return the table's file with these classes. A new row is modelled on the last of a training picture."""
        spelt = {name: self._class_cells(table, name) for name in set(classes.values())}
        rows = list(enumerate(table.pictures))
        changed = {table.numbers[row]: spelt[classes[path]] for row, path in rows if path and path in classes}
        last = max(row for row, path in rows if path in self.train)
        files = table.taken["files"][0]
        split = {each.position: each.cells[last] for each in table.taken.get("splits", ())}
        has_folders = re.search(r"[/\\]", files.cells[last])
        added = []
        for path in (path for path in classes if path not in self.train):
            cell = Path(os.path.relpath(path, table.path.parent)).as_posix() if has_folders else path.name
            as_text = f"./{cell}" if re.match("[=+@-]", cell) else cell
            added.append({files.position: as_text} | split | spelt[classes[path]])
        return rewritten(table.sheet, changed, added)

    def _class_cells(self, table: Table, name: str) -> dict[int, str]:
        """Return the cells that give a row this class: as another row has them, or else the name alone."""
        columns = table.taken["classes"]
        for row, label in enumerate(table.labels or ()):
            if self._names.get(label) == name:
                return {each.position: each.cells[row] for each in columns}
        if len(columns) > 1:
            raise InputError(f"{table} gives a class in several columns. Add a first row for {name!r} there.")
        return {columns[0].position: name}
