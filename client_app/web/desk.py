"""A site's pictures as the page works on them: listed, assessed in the background, and decided on."""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Literal

from can_flower.config import DataSettings
from can_flower.console import noting_warnings, warn
from can_flower.data import discovery
from can_flower.data.class_names import Naming
from can_flower.data.discovery import Filing, Plan
from can_flower.data.files import lies_within, scan
from can_flower.data.folders import key_of_file
from can_flower.errors import InputError
from client_app.site.instructing import Records
from client_app.web.assessments import Assessments, Picture
from client_app.web.decisions import Decision, Decisions, Kind
from client_app.web.inference import Batcher, ModelFolder, Served

MOST_PICTURES = 200_000
"""In the inbox, and in the site's folder."""
DECODED_AT_ONCE, ASSESSED_AT_ONCE = 8, 512
SECONDS_BETWEEN_LISTINGS = 3
LISTING_SHARE = 0.1
"""The most of the time that goes into listing the folders again."""
SECONDS_WITHOUT_A_VISITOR = 60

Place = Literal["inbox", "train", "test"]


class StaleError(InputError):
    """The folders are no longer as the page shows them."""


@dataclass(frozen=True)
class Shelves:
    """The pictures in each place by their ids, and in the order of those, which is as good as random."""

    pictures: Mapping[Place, dict[str, Picture]]
    decisions: list[Decision] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What is not shown, and why."""

    def decided(self, *kinds: Kind, since: str = "") -> set[Path]:
        """Return where the pictures are that decisions of these kinds have been about, from this time on."""
        chosen = (each for each in self.decisions if each.kind in kinds and each.time >= since)
        return {place for each in chosen for _, place in each.places}


class Desk:
    """``deployed`` says whether the folder is a deployed site's, which takes fewer settings from the run."""

    def __init__(
        self,
        models: ModelFolder,
        batcher: Batcher,
        data: Path | None,
        inbox: Path | None,
        records: Callable[[], Records | None],
        *,
        deployed: bool,
    ) -> None:
        self.models, self.batcher, self.records, self.deployed = models, batcher, records, deployed
        self.data, self.inbox = data, inbox
        self.decisions = Decisions(data, inbox, records) if data else None
        self.focus: Place = "inbox"
        """The place that a visitor has looked at last, whose pictures are assessed first."""
        self._shelves: Shelves | None = None
        self._assessments: Assessments | None = None
        self._listed_at = self._visited_at = self._listing_seconds = 0.0
        self._reading: tuple[Served | None, DataSettings] = None, DataSettings()
        self._changing = threading.RLock()

    def recover(self) -> None:
        """Take back a decision that a kill has cut short, if there is one."""
        if self.decisions and self.decisions.folder.exists():
            try:
                with self.decisions.locked():
                    pass
            except InputError as error:
                warn(f"No decision can be made for now. {error}")

    def visit(self, focus: Place | None = None) -> tuple[Shelves, Assessments]:
        """Return the pictures and what is known of them so far. Nothing is worked out before the first visit."""
        self.focus, self._visited_at = focus or self.focus, time.monotonic()
        return self._current()

    def find(self, identifier: str) -> Picture:
        """Return a listed picture, if it still lies within the folders that were given."""
        places = self._shelves.pictures.values() if self._shelves else ()
        picture = next((each[identifier] for each in places if identifier in each), None)
        if not (picture and picture.key == key_of_file(picture.path) and self._is_within(picture.path)):
            raise StaleError("A picture has been moved or changed since the page showed it. Look again.")
        return picture

    def work(self) -> bool:
        """Do a little in the background, and return whether that has got anywhere."""
        if not self._shelves:
            return False
        shelves, assessments = self._current()
        now = time.monotonic()
        pause = max(SECONDS_BETWEEN_LISTINGS, self._listing_seconds / LISTING_SHARE)
        if now > self._listed_at + pause and now < self._visited_at + SECONDS_WITHOUT_A_VISITOR:
            self._list(assessments.served)
            return True
        places = sorted(shelves.pictures, key=lambda place: place != self.focus)
        every = (picture for place in places for picture in shelves.pictures[place].values())
        pending = list(islice(filter(assessments.is_pending, every), ASSESSED_AT_ONCE))
        assessments.assess(pending)
        unread = list(filter(assessments.is_pending, pending))
        for start in range(0, len(unread), DECODED_AT_ONCE):
            assessments.features.extract(unread[start : start + DECODED_AT_ONCE], assessments.served, self.batcher)
            assessments.assess(unread[start : start + DECODED_AT_ONCE])
            if time.monotonic() > now + 1:
                break
        return not all(map(assessments.is_pending, pending))

    def decide(self, kind: Kind, labels: Mapping[str, str | None]) -> list[str]:
        """Carry out a decision on the pictures with these ids, and return any warnings."""
        decisions, served = self._writable(), self.models.current()
        with self._changing, decisions.locked(), noting_warnings() as warnings:
            filing = self._filing(served)
            pictures = {self.find(identifier): label for identifier, label in labels.items()}
            if any((each.label is None) != (kind == "label") for each in pictures):
                raise InputError("Only pictures in the inbox can be labelled, and only the others reviewed.")
            if any(each.label and filing.train.get(each.path) != each.label for each in pictures):
                raise StaleError("A picture's label has changed since the page showed it. Look again.")
            if kind in ("keep", "erase"):
                (decisions.keep if kind == "keep" else decisions.erase)([each.path for each in pictures])
            else:
                names = {label: filing.class_of(label or "") for label in set(pictures.values())}
                plan = filing.plan({each.path: names[label] for each, label in pictures.items()}, self.inbox)
                with decisions.filing(kind, plan):
                    filing.require_as_planned(plan, self._filing(served))
                self._reshelve(pictures, plan)
            assert self._shelves
            self._shelves = replace(self._shelves, decisions=decisions.made())
            return warnings

    def undo(self, number: int) -> list[str]:
        """Take back the last decision, and return any warnings."""
        decisions, served = self._writable(), self.models.current()
        with self._changing, decisions.locked(), noting_warnings() as warnings:
            decision = decisions.undo(number)
            if decision.kind == "label" and decision.time < served.edition.time:
                warn("The model may have learnt these pictures since. If so, it keeps them until they are erased.")
            self._list(served)
            return warnings

    def reading(self, served: Served) -> DataSettings:
        """Return how the run reads the site's folder. A deployed site's ledger knows better than the server."""
        if self._reading[0] is not served:
            readings = dict(records.readings()) if self.deployed and (records := self.records()) else {}
            self._reading = served, readings.get(served.edition.run, served.edition.data)
        return self._reading[1]

    def _current(self) -> tuple[Shelves, Assessments]:
        served = self.models.current()
        if not (self._assessments and self._assessments.served is served):
            with self._changing:
                if not (self._assessments and self._assessments.served is served):
                    self._list(served)
                    self._assessments = Assessments(served, self._assessments)
        assert self._shelves and self._assessments
        return self._shelves, self._assessments

    def _writable(self) -> Decisions:
        if not self.decisions:
            raise InputError("There is no folder to keep labels in. Start `can-flower app` with --data FOLDER.")
        return self.decisions

    def _filing(self, served: Served) -> Filing:
        assert self.data
        data = self.reading(served)
        naming = Naming(data.spellings, served.predictor.classes, served.edition.aliases)
        return discovery.filing_of(self.data, naming.reading(data), naming, secret=self.deployed)

    def _list(self, served: Served) -> None:
        """List both folders anew. One that cannot be read is empty, and a note says why."""
        with self._changing:
            started, notes = time.monotonic(), list[str]()
            pictures: dict[Place, dict[str, Picture]] = {"inbox": {}, "train": {}, "test": {}}
            decisions = []
            try:
                if self.inbox:
                    top = scan(self.inbox)
                    pictures["inbox"] = self._shelf(dict.fromkeys(top.all_pictures), notes)
                    others = sum(len(folder.others) for folder in top.walk())
                    notes += top.faults() + [f"Files in the inbox that are no pictures: {others:,}."] * bool(others)
                if self.decisions:
                    decisions, filing = self.decisions.made(), self._filing(served)
                    pictures |= {"train": self._shelf(filing.train, notes), "test": self._shelf(filing.test, notes)}
            except (InputError, OSError) as error:
                notes.append(str(error))
            self._shelves = Shelves(pictures, decisions, notes)
            self._listed_at = time.monotonic()
            self._listing_seconds = self._listed_at - started

    def _reshelve(self, pictures: Iterable[Picture], plan: Plan) -> None:
        """Put the pictures of a decision where they are now, which is quicker than listing the folders again."""
        assert self._shelves
        shelves = {place: dict(each) for place, each in self._shelves.pictures.items()}
        for picture in pictures:
            del shelves["inbox" if picture.label is None else "train"][picture.id]
        shelves["train"] |= self._shelf(plan.classes, [])
        self._shelves = replace(self._shelves, pictures=shelves)

    def _shelf(self, labels: Mapping[Path, str | None], notes: list[str]) -> dict[str, Picture]:
        if len(labels) > MOST_PICTURES:
            raise InputError(f"{next(iter(labels))} is among {len(labels):,} pictures; the limit is {MOST_PICTURES:,}.")
        folders = {folder: self._is_within(folder) for folder in {path.parent for path in labels}}
        within = [path for path in labels if (self._is_within(path) if path.is_symlink() else folders[path.parent])]
        if outside := len(labels) - len(within):
            notes.append(f"Pictures that are not shown, since links lead to them out of the folders: {outside:,}.")
        pictures = (Picture(_id_of(path), path, key_of_file(path), labels[path]) for path in within)
        return {each.id: each for each in sorted(pictures)}

    def _is_within(self, path: Path) -> bool:
        return lies_within(path, self.data, self.inbox)


def _id_of(path: Path) -> str:
    return hashlib.blake2b(os.fsencode(path), digest_size=10).hexdigest()
