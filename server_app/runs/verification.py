"""``verify``: every stored byte against its checksum."""

import json
import os
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from can_flower.console import say
from can_flower.errors import InputError
from can_flower.storage.edition import MODEL_FILE
from can_flower.storage.files import file_digest
from can_flower.storage.model_file import read_as_stored
from server_app.reports.report import has_checksum, is_intact
from server_app.runs.directory import LOCK_FILE, RunDirectory, held, model_after, require_run
from server_app.runs.journal import log_checksum
from server_app.runs.state import CHECKPOINT, MANIFEST, Checkpoint, Manifest, read_document
from server_app.runs.transactions import LOG, NAMED_BY_HASH, REPORT, RESULTS, UNDO, current, files_of


def verify(path: Path) -> None:
    """Raise ``InputError`` with every fault of the run. If it is writable, first finish a change that was cut short."""
    require_run(path)
    with held(path) if os.access(path / LOCK_FILE, os.W_OK) else nullcontext():
        root = current(path)
        inspections = [Inspection(folder) for folder in (root, root / UNDO) if folder.is_dir()]
    if unchecked := [str(file.relative_to(root)) for each in inspections for file in each.unchecked]:
        cause = "which an earlier release or an unfinished run wrote"
        say(f"Only the form could be checked of these files without a checksum, {cause}: {', '.join(unchecked)}.")
    if inspections[0].sites_keep_state:
        say("The state that deployed sites keep is not here, and was not checked.")
    if faults := [fault for each in inspections for fault in each.faults]:
        raise InputError("\n".join([f"The run in {path} is not whole.", *faults]))
    say(f"No damage found in {sum(len(each.files) for each in inspections)} files.")


class Inspection:
    """What is wrong with one run, or with the one that ``undo`` would bring back."""

    def __init__(self, root: Path) -> None:
        self.root, self.files = root, files_of(root)
        self.faults: list[str] = []
        self.unchecked: list[Path] = []
        self.run: RunDirectory | None = None
        self.recorded: dict[str, str] = {}
        self.sites_keep_state = False
        try:
            self.run = run = RunDirectory.open(root)
        except InputError as error:
            self.faults.append(str(error))
        else:
            self.recorded = run.checkpoint.files if run.finished else run.checkpoint.lasting_files
            self.sites_keep_state = bool(run.checkpoint.site_states) and not (root / "sites").exists()
            self.faults += [f"{root / name} is missing." for name in sorted({*self._needed(run)} - {*self.files})]
        for name in self.files:
            self._check(name)

    def _needed(self, run: RunDirectory) -> Iterator[str]:
        """Yield the files that the checkpoint says the run has."""
        checkpoint = run.checkpoint
        yield from self.recorded
        yield from (f"objects/{digest}.safetensors" for digest in checkpoint.digests)
        if not self.sites_keep_state:
            yield from (f"sites/{site}/states/{digest}.safetensors" for site, digest in checkpoint.site_states.items())
        if checkpoint.task:
            yield from (MODEL_FILE, RESULTS)
        if checkpoint.log_bytes:
            yield LOG
        if RESULTS in self.recorded and run.manifest.settings.report.html:
            yield REPORT

    def _check(self, name: str) -> None:
        path = self.root / name
        try:
            intact = self._is_intact(name)
        except InputError as error:
            if str(error) not in self.faults:
                self.faults.append(str(error))
            return
        except OSError as error:
            self.faults.append(f"{path} cannot be read: {error.strerror}.")
            return
        except ValueError:
            intact = False
        if intact is None and self.run:
            self.unchecked.append(path)
        elif intact is False:
            advice = " `can-flower report` writes it again." if name == REPORT else ""
            self.faults.append(f"{path} is damaged.{advice}")

    def _is_intact(self, name: str) -> bool | None:
        """Return whether the file fits its checksum, or ``None`` if it has the right form and no checksum."""
        path = self.root / name
        if name in self.recorded:
            return file_digest(path) == self.recorded[name]
        if path.parent.name in NAMED_BY_HASH:
            return file_digest(path) == path.stem
        if path.name == MODEL_FILE:
            if "checksum" in read_as_stored(path)[0]:
                return True
            self._require_same_as_copy(name)
        if name in (MANIFEST, CHECKPOINT):
            read_document(path, Manifest if name == MANIFEST else Checkpoint)
            return "checksum" in json.loads(path.read_bytes()) or None
        if name == REPORT:
            page = path.read_bytes()
            is_current = self.run and self.run.manifest.settings.report.html and RESULTS in self.recorded
            return is_intact(page) if is_current or has_checksum(page) else None
        if name == LOG and self.run:
            return _is_log_intact(path, self.run)
        if name == RESULTS:
            json.loads(path.read_bytes())
        return None

    def _require_same_as_copy(self, name: str) -> None:
        """Refuse a finished run's model, which has no checksum, if it differs from that of the last task."""
        if not (self.run and self.run.finished and name == MODEL_FILE):
            return
        model, copy = self.root / name, self.root / model_after(self.run.checkpoint.task - 1)
        if copy.exists() and file_digest(copy) != file_digest(model):
            raise InputError(f"{model} or {copy} is damaged: they should be the same.")


def _is_log_intact(path: Path, run: RunDirectory) -> bool | None:
    """Check the log as far as the checkpoint covers it. Only an unfinished run's may be longer."""
    size, counted = path.stat().st_size, run.checkpoint.log_bytes
    if size < counted or (run.finished and size > counted):
        return False
    if run.checkpoint.log_checksum is not None:
        return log_checksum(path, 0, counted) == run.checkpoint.log_checksum
    for line in path.read_bytes()[:counted].splitlines():
        json.loads(line)
    return None
