"""The run directory, format 1. docs/runs.md describes it."""

import json
import shutil
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import AcquireReturnProxy, FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError, field_validator

from can_flower.config import Preprocessing, Settings
from can_flower.data.tasks import registry
from can_flower.errors import InputError
from can_flower.messages import Bundle, Payload
from can_flower.model_file import MODEL_FILE
from can_flower.storage import BundleStore, write_atomically, write_json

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


class RunDirectory:
    def __init__(self, path: Path, manifest: Manifest, checkpoint: Checkpoint) -> None:
        self.path, self.manifest, self.checkpoint = path, manifest, checkpoint
        self.objects = BundleStore(path / "objects")
        self.cache = path / "cache"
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
        if not (path / "manifest.json").is_file():
            raise InputError(f"{path} is not a run directory: it has no manifest.json.")
        checkpoint = path / "checkpoint.json"
        manifest = _read(path / "manifest.json", Manifest)
        return cls(path, manifest, _read(checkpoint, Checkpoint) if checkpoint.exists() else Checkpoint())

    @property
    def finished(self) -> bool:
        return bool(self.manifest.stages[-1].tasks) and self.checkpoint.task == len(self.manifest.tasks)

    def save_manifest(self) -> None:
        preprocessing = Preprocessing.pick(dict(self.manifest.settings.data)).model_dump()
        frozen = {"classes": registry(self.manifest.tasks), "preprocessing": preprocessing}
        write_json(self.path / "manifest.json", self.manifest.model_dump(mode="json") | frozen)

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
        write_json(self.path / "checkpoint.json", checkpoint.model_dump())
        self.checkpoint = checkpoint
        self.objects.keep_only([checkpoint.model, *checkpoint.bundles.values()])

    def bundle(self, digest: str) -> Bundle:
        if bundle := self.objects.get(digest):
            return bundle
        raise InputError(f"{self.objects.path(digest)} is missing or damaged. Restore it from a backup.")

    def publish(self, task: int, model: bytes) -> None:
        for path in (self.path / "tasks" / str(task + 1) / MODEL_FILE, self.path / MODEL_FILE):
            write_atomically(path, model)

    def clear_cache(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)

    def discard(self) -> None:
        """Undo ``create``, so that the corrected command can use the same directory."""
        self.clear_cache()
        for name in ("manifest.json", "results.json", LOCK_FILE):
            (self.path / name).unlink(missing_ok=True)


def require_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(not _is_scrap(each) for each in path.iterdir())):
        raise InputError(f"{path} is not empty. Choose another directory, or resume or extend the run in it.")


def note_refusal(path: Path, error: str) -> None:
    """Say in results.json that a run never started. The directory still counts as unused."""
    require_unused(path)
    write_json(path / "results.json", {"format": FORMAT, "status": "failed", "error": error})


def _is_scrap(path: Path) -> bool:
    if path.name == "results.json":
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


def _read(path: Path, kind: type[Document]) -> Document:
    try:
        data = path.read_bytes()
        if (version := Versioned.model_validate_json(data).format) > FORMAT:
            raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade it.")
        return kind.model_validate_json(data)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path} is damaged: {'.'.join(map(str, fault['loc']))} {fault['msg']}") from None
