"""A run directory: creating, opening and locking it, and storing its stages, checkpoints and models."""

import json
import shlex
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Self

from filelock import AcquireReturnProxy, FileLock, Timeout

from can_flower.config import Preprocessing, Settings
from can_flower.console import warn
from can_flower.data.tasks import registry
from can_flower.errors import InputError
from can_flower.messages import FEATURE_EXTRACTOR, RETIRED, TEACHER, Bundle, Payload
from can_flower.storage import frozen
from can_flower.storage.edition import MODEL_FILE
from can_flower.storage.files import (
    BundleStore,
    file_digest,
    write_atomically,
    write_json,
)
from can_flower.storage.ledger import LEDGER, LedgerStore
from can_flower.storage.model_file import OBJECTS, read_model, without_backbone, without_classes
from server_app.runs import migrations
from server_app.runs.journal import log_checksum
from server_app.runs.state import (
    CHECKPOINT,
    FORMAT,
    MANIFEST,
    Checkpoint,
    Manifest,
    Stage,
    read_document,
    write_document,
)
from server_app.runs.transactions import (
    LOG,
    NAMED_BY_HASH,
    RESULTS,
    UNDO,
    changing,
    current,
    files_of,
    forget_undo,
    settle,
)

LOCK_FILE = ".lock"
NETWORKS = (FEATURE_EXTRACTOR, TEACHER)
"""The bundles of a strategy's state that may contain the backbone."""


class RunDirectory:
    """A run's manifest and last checkpoint, and the folder that they are stored in."""

    def __init__(self, path: Path, manifest: Manifest, checkpoint: Checkpoint) -> None:
        self.path, self.manifest, self.checkpoint = path, manifest, checkpoint
        self.objects = BundleStore(path / OBJECTS)
        self.ledgers = LedgerStore(path / LEDGER)
        """Those of simulated sites."""
        self.cache = path / "cache"
        self._undone_ledgers: list[str] | None = None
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
        manifest = migrations.with_logits_as_trained(read_document(root / MANIFEST, Manifest))
        manifest = migrations.with_splits_as_made(manifest)
        run = cls(path, manifest, _last_checkpoint(root, manifest))
        run.objects = BundleStore(root / OBJECTS)
        return run

    @property
    def finished(self) -> bool:
        return bool(self.manifest.stages[-1].tasks) and self.checkpoint.task == len(self.manifest.tasks)

    @property
    def in_progress(self) -> bool:
        """Whether a stage has begun and has tasks left."""
        return self.checkpoint.task < len(self.manifest.tasks)

    @property
    def finished_stages(self) -> list[Stage]:
        return self.manifest.stages if self.finished else self.manifest.stages[:-1]

    @property
    def retired(self) -> list[str]:
        """The placeholder names, in the tasks, of the classes that an edit took out of the model."""
        return self.checkpoint.values.get(RETIRED, [])

    @property
    def dropped(self) -> dict[str, str]:
        """The name that each dropped class had, by its placeholder."""
        parts = {placeholder: placeholder.rpartition(" (") for placeholder in self.retired}
        return {placeholder: name for placeholder, (name, _, cause) in parts.items() if cause.startswith("dropped")}

    @property
    def classes(self) -> list[str]:
        retired = set(self.retired)
        return [name for name in registry(self.manifest.tasks) if name not in retired]

    @property
    def is_deployed(self) -> bool:
        """Whether the sites are known to keep their records themselves."""
        return self.manifest.stages[-1].deployed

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
        """Refuse a damaged log, but go on with one that a power cut has shortened."""
        checkpoint, path = self.checkpoint, self.path / LOG
        if (size := path.stat().st_size if path.exists() else 0) < checkpoint.log_bytes:
            warn(f"{path} is missing or cut short, so the report lacks some rounds.")
            checkpoint.log_bytes, checkpoint.log_checksum = size, None
        elif checkpoint.log_checksum not in (None, log_checksum(path, 0, checkpoint.log_bytes)):
            raise InputError(f"{path} is damaged. Restore it from a backup, or delete it to go on without.")

    def begin(self, stage: Stage, *, undoable: bool = True) -> None:
        """Store a planned stage after the finished ones. A finished run is kept as it was, for ``undo``."""
        manifest = self.manifest.model_copy(update={"stages": [*self.finished_stages, stage]})
        with changing(self.path, earlier=self.path) if undoable and self.finished else nullcontext(self.path) as folder:
            RunDirectory(folder, manifest, self.checkpoint).save_manifest()
        self.manifest = manifest
        self._undone_ledgers = None

    def kept_ledgers(self) -> list[str]:
        """Return the revisions of the sites' ledgers that ``resume`` or ``undo`` would go back to."""
        if self._undone_ledgers is None:
            self._undone_ledgers = []
            with suppress(InputError, OSError):
                self._undone_ledgers = list(read_document(self.path / UNDO / CHECKPOINT, Checkpoint).ledgers.values())
        return sorted({*self.checkpoint.ledgers.values(), *self._undone_ledgers})

    def forget_erased(self) -> None:
        """Once a stage that has erased images is finished, delete the earlier models and what ``undo`` holds."""
        checkpoint = self.checkpoint
        if not (checkpoint.erased_in and self.finished):
            return
        forget_undo(self.path)
        self._undone_ledgers = None
        for task in range(checkpoint.erased_in):
            checkpoint.files.pop(model_after(task), None)
            with suppress(FileNotFoundError):
                shutil.rmtree((self.path / model_after(task)).parent)
        checkpoint.erased_in = 0
        self._save(checkpoint)

    def prune_ledgers(self) -> None:
        """Delete the simulated sites' revisions that the checkpoint does not name."""
        self.ledgers.keep_only(list(self.checkpoint.ledgers.values()))

    def save_manifest(self) -> None:
        preprocessing = Preprocessing.pick(dict(self.manifest.settings.data)).model_dump()
        frozen = {"classes": self.classes, "preprocessing": preprocessing}
        write_document(self.path / MANIFEST, self.manifest.model_dump(mode="json") | frozen)

    def record_files(self) -> None:
        """Note the hashes of a finished run's files. One that is noted already stays, so no damage is taken over."""
        checkpoint = self.checkpoint
        checkpoint.files.pop(RESULTS, None)
        for name in files_of(self.path, (MODEL_FILE, MANIFEST, RESULTS, "tasks", "sites", LEDGER, "tensorboard")):
            if name not in checkpoint.files:
                path = self.path / name
                checkpoint.files[name] = path.stem if path.parent.name in NAMED_BY_HASH else file_digest(path)
        checkpoint.files = dict(sorted(checkpoint.files.items()))
        self._save(checkpoint)

    def commit(self, checkpoint: Checkpoint, model: Bundle, state: Payload, *, is_frozen: bool) -> None:
        """Start to store a checkpoint, once the one before is on disk. The next round need not wait for it."""
        self.flush()
        snapshot = checkpoint.model_copy(update={"values": state.values}).model_copy(deep=True)
        self._writing = self._writer.submit(self._store, snapshot, model, dict(state.bundles), is_frozen)

    def flush(self) -> None:
        """Wait until the last checkpoint is on disk, and raise what stopped it."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _store(self, checkpoint: Checkpoint, model: Bundle, bundles: dict[str, Bundle], is_frozen: bool) -> None:
        """Store the bundles, make the checkpoint visible by one rename, and prune what it no longer needs."""
        backbone = frozen.backbone_of(model) if is_frozen else None
        newest = [self.objects.put(backbone)] if backbone else []
        checkpoint.backbones = [*(each for each in self.checkpoint.backbones if each not in newest), *newest]
        checkpoint.model = self._put_network(model, backbone)
        checkpoint.bundles = self.put_bundles(bundles, backbone)
        checkpoint.files = checkpoint.lasting_files
        self._save(checkpoint)
        self.objects.keep_only(checkpoint.digests)

    def put_bundles(self, bundles: dict[str, Bundle], backbone: Bundle | None) -> dict[str, str]:
        """Store the bundles of a strategy's state, less this frozen backbone, and return their hashes."""
        return {name: self._put_network(each, backbone if name in NETWORKS else None) for name, each in bundles.items()}

    def _put_network(self, network: Bundle, backbone: Bundle | None) -> str:
        return self.objects.put(Bundle.of(frozen.with_reference(network.tensors(), backbone)) if backbone else network)

    def _save(self, checkpoint: Checkpoint) -> None:
        """Write checkpoint.json. The log's checksum continues the last one, over the new lines alone."""
        last = self.checkpoint
        start, checksum = (0, 0) if last.log_checksum is None else (last.log_bytes, last.log_checksum)
        checkpoint.log_checksum = log_checksum(self.path / LOG, start, checkpoint.log_bytes, checksum)
        write_document(self.path / CHECKPOINT, checkpoint.model_dump())
        self.checkpoint = checkpoint

    def bundle(self, digest: str) -> Bundle:
        if bundle := self.objects.get(digest):
            return bundle
        raise InputError(f"{self.objects.path(digest)} is missing or damaged. Restore it from a backup.")

    def bundles(self) -> dict[str, Bundle]:
        """Read the bundles of the strategy's state."""
        stored = self.checkpoint.bundles.items()
        return {name: self.network(digest) if name in NETWORKS else self.bundle(digest) for name, digest in stored}

    def network(self, digest: str) -> Bundle:
        """Read a network's weights, with the frozen backbone that they refer to."""
        weights = (stored := self.bundle(digest)).tensors()
        return Bundle.of(frozen.whole(weights, self.objects)) if frozen.has_reference(weights) else stored

    def frozen_backbone(self) -> Bundle | None:
        """Read the newest frozen backbone, if the run has had one."""
        return self.bundle(self.checkpoint.backbones[-1]) if self.checkpoint.backbones else None

    def publish(self, task: int, model: bytes) -> None:
        """Write the model file as the run's current model and as the model after this task."""
        self.flush()
        for name, data in self.model_files(task, model).items():
            write_atomically(self.path / name, data)

    def model_files(self, task: int, model: bytes) -> dict[str, bytes]:
        """Return the two files of a model, without retired classes. Only the run's current one has to be whole."""
        model = without_classes(model, set(self.retired)) if self.retired else model
        backbone = self.frozen_backbone()
        return {model_after(task): without_backbone(model, backbone) if backbone else model, MODEL_FILE: model}

    def clear_cache(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)

    def discard(self) -> None:
        """Undo ``create``, so that the corrected command can use the same directory."""
        self.clear_cache()
        for name in (MANIFEST, RESULTS, LOCK_FILE):
            (self.path / name).unlink(missing_ok=True)


def model_after(task: int) -> str:
    """Return where in a run the model after this task lies."""
    return f"tasks/{task + 1}/{MODEL_FILE}"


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
    """Return whether a directory with this file in it still counts as unused."""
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
    """Lock, open and check a stored run, for a command that may change it."""
    with held(path):
        run = RunDirectory.open(path)
        run.check_model()
        run.check_log()
        run.forget_erased()
        yield run


def _last_checkpoint(root: Path, manifest: Manifest) -> Checkpoint:
    """Read the checkpoint. Only a run that stopped before its first, with at most one round logged, may lack it."""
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
