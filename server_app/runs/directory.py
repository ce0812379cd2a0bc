"""The run directory, format 1. docs/runs.md describes it."""

import json
import re
import shlex
import shutil
import uuid
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import AcquireReturnProxy, FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError, field_validator

from can_flower.config import Preprocessing, Settings
from can_flower.console import warn
from can_flower.data.tasks import registry
from can_flower.errors import InputError
from can_flower.messages import RETIRED, Bundle, Payload
from can_flower.storage.files import (
    BundleStore,
    blank_checksum,
    file_digest,
    json_bytes,
    require_intact,
    with_checksum,
    write_atomically,
    write_json,
)
from can_flower.storage.model_file import MODEL_FILE, read_model, without_classes
from server_app.runs.transactions import CHECKPOINT, LOG, MANIFEST, RESULTS, UNDO, current, files_of, settle

FORMAT = 1
LOCK_FILE = ".lock"


class Versioned(BaseModel):
    format: int = FORMAT


Document = TypeVar("Document", bound=Versioned)


class Stage(BaseModel):
    """One ``run`` or ``extend``. Its tasks are empty until the sites have described their classes."""

    settings: Settings
    tasks: list[list[str]] = []
    domains: list[list[str]] = []
    """Each task's domains, if the stage's images are sorted by domain."""
    fingerprints: dict[str, int] = {}
    """In simulation, a checksum of the images of each class that the stage learns."""
    name: str = ""
    """Under it, sites record which images they have learnt. Stages of release 0.1 have none."""
    calibration: float = 0
    """The share of images that calibrates the model, unless those of ``data.holdout`` do."""
    held_back: float = 0
    """The share that entered neither training nor the head, for either reason."""

    @field_validator("settings")
    @classmethod
    def _as_trained(cls, settings: Settings) -> Settings:
        """These methods always train over all logits. Older runs of theirs say "new", which is now refused."""
        if settings.method.get("name") in ("cache", "re-fed", "sr-fdil", "glfc", "fedcil"):
            return settings.model_copy(update={"method": settings.method | {"cross_entropy": "all"}})
        return settings

    @property
    def place(self) -> tuple[str, Path | None]:
        return self.settings.data.source, self.settings.data.path


class Manifest(Versioned):
    run: str = Field(default_factory=lambda: uuid.uuid4().hex)
    stages: list[Stage]
    aliases: dict[str, str] = {}
    """Each name that a class once had, and its name now."""

    @property
    def tasks(self) -> list[list[str]]:
        return [task for stage in self.stages for task in stage.tasks]

    @property
    def domains(self) -> list[list[str]]:
        return [each for stage in self.stages for each in stage.domains or [[] for _ in stage.tasks]]

    @property
    def settings(self) -> Settings:
        return self.stages[-1].settings


class Checkpoint(Versioned):
    task: int = 0
    """How many tasks are finished."""
    round: int | None = None
    """How many rounds of the next task are finished; ``None`` before its preparation."""
    model: str | None = None
    values: dict[str, Any] = {}
    bundles: dict[str, str] = {}
    site_states: dict[str, str] = {}
    holders: dict[int, list[str]] = {}
    """The deployed sites known to have images of each unfinished task, over which a resume counts the quorum."""
    accuracy: list[list[float | None]] = []
    overall_accuracy: list[float | None] = []
    top_k_accuracy: dict[int, float | None] = {}
    task_id_accuracy: dict[int, float | None] = {}
    """Both by task. A run may have begun before they were measured."""
    evaluated_on: str | None = None
    evaluation: dict[str, Any] | None = None
    """The last model's figures, by class name."""
    sites: dict[str, dict[str, float | None]] = {}
    """Each site's ``accuracy`` with the last model, and what it reaches ``alone``."""
    tested: list[list[int | None]] = []
    """After each task, a checksum of the test images of every task so far."""
    left_out: dict[str, int] = {}
    seconds: dict[str, float] = {}
    traffic: dict[str, dict[str, int]] = {}
    log_bytes: int = 0
    log_checksum: int | None = None
    """Of the first ``log_bytes`` of rounds.jsonl."""
    files: dict[str, str] = {}
    """The SHA-256 of the run's other files, noted when it finishes or is mended."""

    @property
    def lasting_files(self) -> dict[str, str]:
        """Those that are written once, so that more training leaves them as they are."""
        lasting = re.compile("tasks/|tensorboard/|sites/[^/]+/learnt/")
        return {name: digest for name, digest in self.files.items() if lasting.match(name)}


class RunDirectory:
    def __init__(self, path: Path, manifest: Manifest, checkpoint: Checkpoint) -> None:
        self.path, self.manifest, self.checkpoint = path, manifest, checkpoint
        self.objects = BundleStore(path / "objects")
        self.cache = path / "cache"
        self.planned = bool(manifest.stages[-1].tasks)
        """Whether the manifest on disk has the tasks of the last stage."""
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._writing: Future[None] | None = None

    @classmethod
    def create(cls, path: Path, settings: Settings) -> Self:
        require_unused(path)
        run = cls(path, Manifest(stages=[Stage(settings=settings)]), Checkpoint())
        run.save_manifest()
        return run

    @classmethod
    def open(cls, path: Path) -> Self:
        root = current(path)
        if not (root / MANIFEST).is_file():
            raise InputError(f"{path} is not a run directory: it has no manifest.json.")
        manifest = read_document(root / MANIFEST, Manifest)
        run = cls(path, manifest, _last_checkpoint(root, manifest))
        run.objects = BundleStore(root / "objects")
        return run

    @property
    def finished(self) -> bool:
        return bool(self.manifest.stages[-1].tasks) and self.checkpoint.task == len(self.manifest.tasks)

    @property
    def retired(self) -> list[str]:
        """The names in the tasks that only hold the label of a class which a mend took out of the model."""
        return self.checkpoint.values.get(RETIRED, [])

    @property
    def classes(self) -> list[str]:
        retired = set(self.retired)
        return [name for name in registry(self.manifest.tasks) if name not in retired]

    def require_finished(self) -> None:
        if not self.finished:
            other_way = f", or take the extension back with: {self.command('undo')}" if self.undoable else "."
            raise InputError(f"The run in {self.path} is not finished. Resume it first{other_way}")

    @property
    def undoable(self) -> bool:
        return (current(self.path) / UNDO).is_dir()

    def command(self, name: str) -> str:
        return f"can-flower {name} {shlex.quote(str(self.path))}"

    def check_model(self) -> None:
        if (self.path / MODEL_FILE).exists():
            read_model(self.path / MODEL_FILE)

    def check_log(self) -> None:
        """A power cut may shorten the log, since it is not written durably. The run then goes on with what is left."""
        checkpoint, path = self.checkpoint, self.path / LOG
        if (size := path.stat().st_size if path.exists() else 0) < checkpoint.log_bytes:
            warn(f"{path} is missing or cut short, so the report lacks some rounds.")
            checkpoint.log_bytes, checkpoint.log_checksum = size, None
        elif checkpoint.log_checksum not in (None, log_checksum(path, 0, checkpoint.log_bytes)):
            raise InputError(f"{path} is damaged. Restore it from a backup, or delete it to go on without.")

    def save_manifest(self) -> None:
        preprocessing = Preprocessing.pick(dict(self.manifest.settings.data)).model_dump()
        frozen = {"classes": self.classes, "preprocessing": preprocessing}
        _write_document(self.path / MANIFEST, self.manifest.model_dump(mode="json") | frozen)
        self.planned = bool(self.manifest.stages[-1].tasks)

    def record_files(self) -> None:
        """Note the hashes of a finished run's files. One that is noted already stays, so no damage is taken over."""
        checkpoint = self.checkpoint
        checkpoint.files.pop(RESULTS, None)
        for name in files_of(self.path, (MODEL_FILE, MANIFEST, RESULTS, "tasks", "sites", "tensorboard")):
            if name not in checkpoint.files:
                path = self.path / name
                checkpoint.files[name] = path.stem if path.parent.name == "states" else file_digest(path)
        checkpoint.files = dict(sorted(checkpoint.files.items()))
        self._save(checkpoint)

    def commit(self, checkpoint: Checkpoint, model: Bundle, state: Payload) -> None:
        """Start to store a checkpoint, once the one before is on disk. The next round need not wait for it."""
        self.flush()
        snapshot = checkpoint.model_copy(update={"values": state.values}).model_copy(deep=True)
        self._writing = self._writer.submit(self._store, snapshot, model, dict(state.bundles))

    def flush(self) -> None:
        """Wait until the last checkpoint is on disk, and raise what stopped it."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _store(self, checkpoint: Checkpoint, model: Bundle, bundles: dict[str, Bundle]) -> None:
        """Store the bundles, make the checkpoint visible by one rename, and prune what it no longer needs."""
        checkpoint.model = self.objects.put(model)
        checkpoint.bundles = {name: self.objects.put(bundle) for name, bundle in bundles.items()}
        checkpoint.files = checkpoint.lasting_files
        self._save(checkpoint)
        self.objects.keep_only([checkpoint.model, *checkpoint.bundles.values()])

    def _save(self, checkpoint: Checkpoint) -> None:
        """The log's checksum goes on from the last one, over the new lines alone."""
        last = self.checkpoint
        start, checksum = (0, 0) if last.log_checksum is None else (last.log_bytes, last.log_checksum)
        checkpoint.log_checksum = log_checksum(self.path / LOG, start, checkpoint.log_bytes, checksum)
        _write_document(self.path / CHECKPOINT, checkpoint.model_dump())
        self.checkpoint = checkpoint

    def bundle(self, digest: str) -> Bundle:
        if bundle := self.objects.get(digest):
            return bundle
        raise InputError(f"{self.objects.path(digest)} is missing or damaged. Restore it from a backup.")

    def publish(self, task: int, model: bytes) -> None:
        model = self.without_retired(model)
        for name in (model_after(task), MODEL_FILE):
            write_atomically(self.path / name, model)

    def without_retired(self, model: bytes) -> bytes:
        return without_classes(model, set(self.retired)) if self.retired else model

    def clear_cache(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)

    def discard(self) -> None:
        """Undo ``create``, so that the corrected command can use the same directory."""
        self.clear_cache()
        for name in (MANIFEST, RESULTS, LOCK_FILE):
            (self.path / name).unlink(missing_ok=True)


def model_after(task: int) -> str:
    return f"tasks/{task + 1}/{MODEL_FILE}"


def log_checksum(path: Path, start: int, end: int, checksum: int = 0) -> int:
    if end <= start or not path.exists():
        return checksum
    with path.open("rb") as file:
        file.seek(start)
        return zlib.crc32(file.read(end - start), checksum)


def require_run(path: Path) -> None:
    if not any((path / name).is_file() for name in (MANIFEST, CHECKPOINT)):
        raise InputError(f"{path} is not a run directory: it has no manifest.json.")


def require_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(not _is_scrap(each) for each in path.iterdir())):
        raise InputError(f"{path} is not empty. Choose another directory, or resume or extend the run in it.")


def note_refusal(path: Path, error: str) -> None:
    """Say in results.json that a run never started. The directory still counts as unused."""
    require_unused(path)
    write_json(path / RESULTS, {"format": FORMAT, "status": "failed", "error": error})


def _is_scrap(path: Path) -> bool:
    if path.name == RESULTS:
        with suppress(ValueError, AttributeError):
            return json.loads(path.read_bytes()).keys() == {"format", "status", "error"}
    return path.name in (LOCK_FILE, ".manifest.json.partial", ".DS_Store")


def locked(path: Path) -> AcquireReturnProxy:
    """Hold a run directory for one server. The system releases the lock if the process dies."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(path / LOCK_FILE, thread_local=False).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another server is working in {path}.") from None


@contextmanager
def held(path: Path) -> Iterator[None]:
    """Lock a stored run, and tidy up after a change that was cut short."""
    require_run(path)  # Leave no lock file in what is not a run.
    with locked(path):
        settle(path)
        yield


@contextmanager
def opened(path: Path) -> Iterator[RunDirectory]:
    """A stored run, for a command that may change it."""
    with held(path):
        run = RunDirectory.open(path)
        run.check_model()
        run.check_log()
        yield run


def read_document(path: Path, kind: type[Document]) -> Document:
    data = path.read_bytes()
    try:
        version = Versioned.model_validate_json(data).format
        require_intact(data, json.loads(data), path)
        if version > FORMAT:
            raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade it.")
        return kind.model_validate_json(data)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path} is damaged: {'.'.join(map(str, fault['loc']))} {fault['msg']}") from None


def _write_document(path: Path, document: dict[str, Any]) -> None:
    write_atomically(path, with_checksum(json_bytes(blank_checksum(document))))


def _last_checkpoint(root: Path, manifest: Manifest) -> Checkpoint:
    """Only a run that stopped before its first checkpoint has none. Its first round may be in the log by then."""
    path, log = root / CHECKPOINT, root / LOG
    if path.exists():
        checkpoint = read_document(path, Checkpoint)
        if checkpoint.task > len(manifest.tasks):
            raise InputError(f"{path} has more tasks than {root / MANIFEST}. Restore both from one backup.")
        return checkpoint
    rounds = log.read_bytes().count(b"\n") if log.exists() else 0
    if rounds > 1 or len(manifest.stages) > 1 or files_of(root, (MODEL_FILE, "tasks")):
        raise InputError(f"{path} is missing. Restore it from a backup. predict and export work without it.")
    return Checkpoint()
