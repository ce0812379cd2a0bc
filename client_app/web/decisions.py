"""What people decide on the page, carried out in the site's folder so that it can be undone.

A decision is recorded before any file changes, and marked as made after the last. One that a kill has left unmarked
is taken back.
"""

import errno
import filecmp
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from can_flower.console import now, warn
from can_flower.data.discovery import Plan
from can_flower.data.files import free_name, lies_within
from can_flower.errors import InputError
from can_flower.storage.files import file_digest, sync_folder, write_atomically
from client_app.guard.outbound import log_event
from client_app.site import instructing
from client_app.site.instructing import Records

FOLDER = ".can-flower-decisions"
"""In the site's folder, where runs pass over it."""
TABLES_KEPT = 50
"""So many decisions keep a table as it was before them."""
SECONDS_FOR_LOCK = 10

Kind = Literal["label", "correct", "keep", "erase"]


class Decision(BaseModel):
    number: int = 0
    kind: Kind
    time: str = Field(default_factory=now)
    is_made: bool = False
    places: list[tuple[Path, Path]]
    """Where each picture was, and where it is."""
    tables: list[tuple[Path, str]] = []
    """Each table that it has written, with the SHA-256 of that."""
    erased: list[str] = []
    """The SHA-256 of each file that it has marked for erasure."""


class Decisions:
    """The decisions on one folder. ``records`` opens what the site keeps, to which an erasure is an instruction."""

    def __init__(self, data: Path, inbox: Path | None, records: Callable[[], Records | None]) -> None:
        self.data, self.inbox, self.records = data, inbox, records
        self.folder = data / FOLDER

    def made(self) -> list[Decision]:
        """Return the decisions that stand, oldest first."""
        return [each for each in self._all() if each.is_made]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against another `app`, and take back what one that was killed has begun."""
        try:
            self.folder.mkdir(exist_ok=True)
            with FileLock(self.folder / "lock", timeout=SECONDS_FOR_LOCK):
                for each in reversed([each for each in self._all() if not each.is_made]):
                    self._take_back(each)
                    warn(f"A decision on {len(each.places):,} pictures was cut short, and is taken back.")
                yield
        except Timeout:
            raise InputError(f"Another `can-flower app` is changing {self.data}.") from None
        except OSError as error:
            raise InputError(f"Cannot change {error.filename or self.data}: {error.strerror}.") from None

    @contextmanager
    def filing(self, kind: Kind, plan: Plan) -> Iterator[None]:
        """Move the pictures and write the tables. If that or the block fails, all is as it was."""
        for path in (*(source for source, target in plan.places.items() if source != target), *plan.tables):
            if path.is_symlink():
                raise InputError(f"{path} is a link, which is not moved or rewritten.")
        tables = [(path, hashlib.sha256(content).hexdigest()) for path, content in plan.tables.items()]
        with self._making(Decision(kind=kind, places=list(plan.places.items()), tables=tables)):
            for source, target in plan.places.items():
                if source != target:
                    _move(source, target)
                    self._prune(source.parent)
            for path, content in plan.tables.items():
                _replace(path, content)
            yield

    def keep(self, pictures: Sequence[Path]) -> None:
        """Note that these pictures' labels are right."""
        with self._making(Decision(kind="keep", places=[(path, path) for path in pictures])):
            pass

    def erase(self, pictures: Sequence[Path]) -> None:
        """Have the next ``extend`` take these pictures out of the model. Their files stay."""
        if not (records := self.records()):
            raise InputError("Only a site's kit, or a simulated run, knows which pictures the model has learnt.")
        digests = set(map(file_digest, pictures)) - {each.digest for each in records.instructions.erased()}
        with self._making(Decision(kind="erase", places=[(path, path) for path in pictures], erased=sorted(digests))):
            instructing.erase(records, pictures)

    def undo(self, number: int) -> Decision:
        """Take back the last decision, which must be the one of this number."""
        if not (made := self.made()) or made[-1].number != number:
            raise InputError("That is no longer the last decision. Look again, and then undo.")
        self._require_reversible(last := made[-1])
        self._write(last.model_copy(update={"is_made": False}))
        self._take_back(last)
        return last

    @contextmanager
    def _making(self, decision: Decision) -> Iterator[None]:
        decision.number = max((each.number for each in self._all()), default=0) + 1
        self._require_own(decision)
        for index, (path, _) in enumerate(decision.tables):
            write_atomically(self._earlier_table(decision, index), path.read_bytes())
        self._write(decision)
        try:
            yield
        except Exception:
            self._take_back(decision)
            raise
        self._write(decision.model_copy(update={"is_made": True}))
        for copy in sorted(self.folder.glob("*.table"))[:-TABLES_KEPT]:
            copy.unlink()

    def _take_back(self, decision: Decision) -> None:
        """Put everything back, however much of the decision was carried out or taken back already."""
        self._require_own(decision)
        for index, (path, digest) in enumerate(decision.tables):
            if path.exists() and file_digest(path) == digest:
                _replace(path, self._earlier_table(decision, index).read_bytes())
        for source, target in decision.places:
            if source != target and target.exists():
                is_copy = source.exists() and filecmp.cmp(source, target, shallow=False)
                if is_copy:  # A move between two disks was cut short.
                    target.unlink()
                elif decision.is_made or not source.exists():
                    _move(target, free_name(source, set()))
            self._prune(target.parent)
        if decision.erased and (records := self.records()):
            records.instructions.spare(decision.erased)
            log_event(records.audit, "spare", pictures=len(decision.erased))
        self._record(decision.number).unlink()
        for index in range(len(decision.tables)):
            self._earlier_table(decision, index).unlink(missing_ok=True)

    def _require_reversible(self, decision: Decision) -> None:
        self._require_own(decision)
        for index, (path, digest) in enumerate(decision.tables):
            if not (self._earlier_table(decision, index).exists() and path.exists() and file_digest(path) == digest):
                raise InputError(f"{path} has changed too much since, so that cannot be undone. Change it there.")

    def _require_own(self, decision: Decision) -> None:
        """Refuse a decision on any file outside the folders that were given, whoever has written its record."""
        for path in (*(each for pair in decision.places for each in pair), *(path for path, _ in decision.tables)):
            if not lies_within(path, self.data, self.inbox):
                advice = f"Start `app` with the folders that it had then, or delete {self._record(decision.number)}"
                raise InputError(f"{path} is outside this site's folder and inbox. {advice}.")

    def _prune(self, folder: Path) -> None:
        """Remove the folders of the site that a move has left empty, since each would be a class without pictures."""
        with suppress(OSError):
            for each in takewhile(lambda each: self.data in each.parents, (folder, *folder.parents)):
                each.rmdir()

    def _all(self) -> list[Decision]:
        decisions = []
        for path in sorted(self.folder.glob("[0-9]*.json")):
            try:
                decisions.append(Decision.model_validate(json.loads(path.read_bytes())))
            except FileNotFoundError:
                continue
            except ValueError:
                raise InputError(f"{path} is damaged. Delete it; that decision then stands for good.") from None
        return decisions

    def _write(self, decision: Decision) -> None:
        write_atomically(self._record(decision.number), json.dumps(decision.model_dump(), default=str).encode())

    def _record(self, number: int) -> Path:
        return self.folder / f"{number:08}.json"

    def _earlier_table(self, decision: Decision, index: int) -> Path:
        return self.folder / f"{decision.number:08}-{index}.table"


def _move(source: Path, target: Path) -> None:
    """Move a file to where none is. At every moment it is whole in at least one of the two places."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists():
        raise FileExistsError(errno.EEXIST, "another file is there", str(target))
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        write_atomically(target, source.read_bytes())
        shutil.copystat(source, target)
        source.unlink()
    sync_folder(target.parent)


def _replace(path: Path, content: bytes) -> None:
    """Write a table anew, with the permissions that it had."""
    mode = path.stat().st_mode
    write_atomically(path, content)
    path.chmod(mode)
