"""``erase``, ``leave`` and ``rebuild``: an operator's instructions to a site, which the next ``extend`` follows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from can_flower.config import DataSettings
from can_flower.console import say, some_of, warn
from can_flower.data import discovery, groups
from can_flower.data.files import find_pictures
from can_flower.data.marks import mark_of
from can_flower.data.pictures import decode
from can_flower.errors import InputError
from can_flower.hosting import kit as files
from can_flower.hosting.kit import Kit
from can_flower.storage.files import file_digest, write_atomically
from can_flower.storage.instructions import INSTRUCTIONS, Erased, Instructions, reading_of
from can_flower.storage.ledger import LEDGER, Ledger, LedgerStore, State, entries_of
from client_app.guard.outbound import log_event
from client_app.guard.policy import read_policy

WHAT_REMAINS = "Patch filters, a trained or adapted backbone, and copies of a run keep what they have learnt."


@dataclass(frozen=True)
class Records:
    """What a deployed site keeps, or all the sites of a simulated run."""

    instructions: Instructions
    ledgers: Mapping[str, list[Ledger]]
    """By run, every revision that is kept."""
    audit: Path | None = None
    minimum_count: int = 1

    @classmethod
    def of_kit(cls, kit: Kit, state: Path | None = None) -> Self:
        state = state or kit.state_folder()
        if not state.is_dir():
            raise InputError(f"There is no state folder {state}. If `join` has another, name it with --state.")
        minimum_count = read_policy(kit.path / files.POLICY).minimum_count
        return cls.of_state(state, kit.path / files.AUDIT, minimum_count)

    @classmethod
    def of_state(cls, state: Path, audit: Path, minimum_count: int) -> Self:
        homes = sorted(path for path in state.glob("[0-9a-f]" * 32))
        ledgers = {home.name: LedgerStore(home / LEDGER).all() for home in homes}
        return cls(Instructions(state / INSTRUCTIONS), ledgers, audit, minimum_count)

    @classmethod
    def of_run(cls, path: Path, run: str) -> Self:
        return cls(Instructions(path / INSTRUCTIONS), {run: LedgerStore(path / LEDGER).all()})

    def readings(self) -> Iterator[tuple[str, DataSettings]]:
        """Yield each run with each way in which it has read the pictures."""
        for run, ledgers in self.ledgers.items():
            by_text = {reading.model_dump_json(): reading for each in ledgers if (reading := each.header.reading)}
            yield from ((run, reading) for reading in by_text.values())


def erase(records: Records, places: Sequence[Path], group: str | None = None) -> None:
    """Have these pictures, or a group's, taken out of every run at its next ``extend``, and never learnt again."""
    paths = _pictures_in(places) if group is None else _pictures_of_group(records, group)
    erased: list[Erased] = []
    copies: dict[tuple[str, int], np.ndarray] = {}
    learnt, subtracted = set[Path](), set[Path]()
    sizes = {(run, reading.image_size, reading.bits) for run, reading in records.readings()}
    entries = {run: entries_of(ledgers) for run, ledgers in records.ledgers.items()}
    erasable = {
        run: {each for ledger in ledgers for each in ledger.erasable.tolist()}
        for run, ledgers in records.ledgers.items()
    }
    for path in paths:
        hashes = {}
        for run, size, bits in sizes or {("", 8, None)}:
            pixels, _ = decode(path, size, bits, clip=True)
            picture = hashes[reading_of(size, bits)] = mark_of(pixels)[0]
            if picture in erasable.get(run, ()):
                copies[run, picture] = pixels
                subtracted.add(path)
            if run and ((entries[run]["picture"] == picture) & (entries[run]["state"] == State.LEARNT)).any():
                learnt.add(path)
        erased.append(Erased(size=path.stat().st_size, digest=file_digest(path), pictures=hashes))
    for (run, picture), pixels in copies.items():
        write_atomically(records.instructions.copy_of(run, picture), pixels.tobytes())
    records.instructions.erase(erased)
    log_event(records.audit, "erase", pictures=len(paths), in_a_model=len(learnt))
    say(f"Pictures to erase: {len(paths):,}. No run will use them again, and their files may now be deleted.")
    if subtracted:
        say(
            f"The next extend takes {len(subtracted):,} out of the model. "
            f"Until then a decoded copy is in {records.instructions.folder}."
        )
        say(WHAT_REMAINS)
    if unknown := [path for path in paths if path not in learnt]:
        warn(
            f"No ledger has these as learnt: {some_of(unknown)}. "
            "If an earlier release has learnt them, they stay in its model."
        )
    if stuck := learnt - subtracted:
        warn(f"These stay in a model that has trained on them, or has them with noise: {some_of(sorted(stuck))}.")
    for run in {run for run, _ in copies}:
        _warn_of_what_shows(records, run, [picture for each, picture in copies if each == run])


def leave(records: Records) -> None:
    """Have all the site's pictures taken out of every run at its next ``extend``."""
    records.instructions.leave(run for run, ledgers in records.ledgers.items() if ledgers)
    log_event(records.audit, "leave")
    say("This site now offers no picture. The next extend subtracts its total, so keep `join` running until then.")
    say("The server then sees that total: the count and the sum of features of each class, and their second moment.")
    if any(len(each.learnt) and not each.header.total for ledgers in records.ledgers.values() for each in ledgers):
        warn("A run that trains, is private or is of an earlier release keeps what it has learnt.")
    say(f"{WHAT_REMAINS} Afterwards stop `join` for good, since starting it again offers the pictures anew.")


def rebuild(records: Records, places: Sequence[Path]) -> None:
    """Declare these files as learnt, under the labels that they have now."""
    paths = _pictures_in(places, may_be_empty=True)
    records.instructions.declare(path.resolve() for path in paths)
    log_event(records.audit, "rebuild", pictures=len(paths))
    say(f"Files declared as learnt: {len(paths):,}. The next extend rebuilds the ledger from them. Any other is new.")


def _pictures_in(places: Sequence[Path], *, may_be_empty: bool = False) -> list[Path]:
    paths = []
    for place in places:
        if not place.exists():
            raise InputError(f"There is no {place}. The picture itself is needed, so restore it if it is deleted.")
        paths += find_pictures(place) if place.is_dir() else [place]
    if not (paths or may_be_empty):
        raise InputError(f"There is no picture in {some_of(places)}.")
    return list(dict.fromkeys(paths))


def _pictures_of_group(records: Records, group: str) -> list[Path]:
    """List the files of a group, as the runs have read the folder. Warn of its learnt pictures that are gone."""
    found: dict[Path, str] = {}
    learnt: dict[str, set[int]] = {}
    for run, reading in records.readings():
        if not (reading.source == "folders" and reading.path and reading.path.is_dir()):
            continue
        for split in ("train", "test"):
            whole = reading.model_copy(update={"test_share": 0, "separate_copies": False})
            names = listing.groups if (listing := discovery.find_split(reading.path, split, whole)) else {}
            found |= {path: name for path, name in names.items() if groups.normal_id(name) == groups.normal_id(group)}
        entries, digests = entries_of(records.ledgers[run]), groups.digests([group, *found.values()])
        is_learnt = np.isin(entries["group"], [] if digests is None else digests) & (entries["state"] == State.LEARNT)
        present = {mark_of(decode(path, reading.image_size, reading.bits, clip=True)[0])[0] for path in found}
        learnt[run] = learnt.get(run, set(entries["picture"][is_learnt].tolist())) - present
    if not learnt:
        raise InputError(
            "No run has noted how it reads this site's folder, so its groups are not known. Name the files."
        )
    gone = max(map(len, learnt.values()))
    lacking = f"{gone:,} learnt pictures of {group!r} are no longer in the folder. To erase them, restore their files."
    if not found:
        raise InputError(lacking if gone else f"The folder has no picture of the group {group!r}.")
    if gone:
        warn(lacking)
    return sorted(found)


def _warn_of_what_shows(records: Records, run: str, pictures: list[int]) -> None:
    """Say what the server could learn of these pictures, where others cannot hide them."""
    if records.minimum_count == 1:
        return
    entries = entries_of(records.ledgers[run])
    entries = entries[entries["state"] == State.LEARNT]
    persons = np.where(entries["group"] > 0, entries["group"], entries["picture"])
    labels = np.unique(entries["label"][np.isin(entries["picture"], pictures)])
    if any(len(np.unique(persons[entries["label"] == label])) < records.minimum_count for label in labels):
        warn(
            f"This site has fewer than {records.minimum_count} persons of such a picture's class to take out together. "
            "The server will see the sum of those few, from which it could approximate their pictures."
        )
    else:
        say("To hide them, other pictures of their class may be taken out too, and come back with new ones.")
    if any(batch.zeroed for ledger in records.ledgers[run] for batch in ledger.header.batches):
        warn(
            "This backbone's features are often zero, so the server may be able to tell apart the pictures that leave."
        )
