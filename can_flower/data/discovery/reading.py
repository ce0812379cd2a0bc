"""What discovery has understood of a folder."""

from dataclasses import dataclass, field
from pathlib import Path

from can_flower.data import split_rules
from can_flower.data.discovery.tables import Table
from can_flower.errors import InputError


@dataclass(eq=False)
class Part:
    """Labelled pictures that may serve as a split."""

    title: str
    split: str
    """As the user has spelt it, or nothing if the pictures are not split."""
    labels: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What was passed over."""
    table: Table | None = None

    @property
    def kind(self) -> str:
        return split_rules.kind_of(self.split)

    @property
    def rank(self) -> tuple[bool, bool, int]:
        """Of several parts that could serve, the lowest does: a named split, and a folder before a table."""
        return not self.kind, bool(self.table), split_rules.rank(self.split)


@dataclass
class Reading:
    """One way to read a folder."""

    layout: str
    base: Path
    """The seeded split goes by each picture's path below this folder."""
    parts: list[Part] = field(default_factory=list)
    has_class_folders: bool = True
    tables: dict[str, str] = field(default_factory=dict)
    """For each table in use, a line on its columns."""
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Warnings that hold only if the folders are the classes."""
    fault: InputError | None = None
    """Why it cannot be trained on."""
    masks: list[Path] = field(default_factory=list)
    unused: list[Path] = field(default_factory=list)
    known: set[Path] = field(default_factory=set)
    """The files and folders that are in use or have a note, besides the pictures of the parts."""
    groups: dict[str, dict[Path, str]] = field(default_factory=dict)
    """For each source that says which pictures belong together, such as a column, each picture's group."""
    subfolders: dict[Path, str] = field(default_factory=dict)
    """Each picture's folder that may be its group."""

    def labels(self) -> dict[Path, str]:
        """Return each picture's label, by the last part that has it."""
        return {path: label for part in self.parts for path, label in part.labels.items()}

    def best(self, *kinds: str) -> Part | None:
        """Return the part that serves for these kinds of split."""
        return min((part for part in self.parts if part.kind in kinds), key=lambda part: part.rank, default=None)

    @property
    def train(self) -> Part | None:
        return self.best("train", "")

    @property
    def test(self) -> Part | None:
        return self.best("test", "val")

    def describe(self, test_share: float) -> list[str]:
        """Say what was understood. ``test_share`` is that of the seeded split, if the reading needs one."""
        if not self.parts:
            return []
        tests = f"about {test_share:.0%}, chosen by seed" if test_share else self.test.title if self.test else "none"
        return [f"Layout: {self.layout} in {self.base}. Test pictures: {tests}.", *self.tables.values()]
