"""manifest.json and checkpoint.json: what a run is to learn, and how far it has come."""

import json
import re
import uuid
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from can_flower.config import Settings
from can_flower.console import now
from can_flower.data.class_names import Naming
from can_flower.data.split import DataSplit
from can_flower.data.tasks import Cell, Task, registry
from can_flower.errors import InputError
from can_flower.messages.envelope import Correction
from can_flower.storage.files import blank_checksum, json_bytes, require_intact, with_checksum, write_atomically

FORMAT = 1
MANIFEST, CHECKPOINT = "manifest.json", "checkpoint.json"


class Versioned(BaseModel):
    format: int = FORMAT


Document = TypeVar("Document", bound=Versioned)


class Stage(BaseModel):
    """One ``run`` or ``extend``. A new run's stage has only its settings, until the sites have come."""

    settings: Settings
    tasks: list[list[str]] = []
    domains: list[list[str]] = []
    """Each task's domains, if the stage's images are sorted by domain."""
    fingerprints: dict[str, int] = {}
    """In simulation, a checksum of the images of each class that the stage learns."""
    name: str = ""
    """Under it, sites record which images they have learnt. Stages of release 0.1 have none."""
    calibration: float = 0
    """The fraction of images that calibrates the model, unless those of ``data.holdout`` do."""
    held_back: float = 0
    """The fraction that entered neither training nor the head, for either reason."""
    masked: bool = False
    """Whether its sums were masked. Where ``federation.secure_sums`` is not ``auto``, that says so too."""
    too_small: bool = False
    """Whether it divides so small a source among simulated sites that it goes without the minimum count."""
    in_ledgers: bool = False
    """Whether the sites' ledgers have its images. Earlier releases kept none."""
    offered: list[str] = []
    corrections: list[Correction] = []
    """In a later stage, the classes with new images and the pairs with corrected ones, also those that wait."""
    amends: bool = False
    """Whether it begins with an amendment of the head, by the sites' corrections and erasures."""
    learns: bool = True
    """Whether it has new images. Otherwise its one task stands for the amendment."""
    deployed: bool = False
    """Whether its sites were deployed. Earlier releases do not say."""
    anew: bool = False
    """Whether it has a new backbone, and so begins with nothing learnt."""

    @property
    def place(self) -> tuple[str, Path | None]:
        return place_of(self.settings)

    def split(self, scoring: float) -> DataSplit:
        """Return how the stage divides the sites' images, given the fraction that they keep for scoring."""
        if self.held_back:
            return DataSplit(scoring=scoring, calibration=self.calibration)
        return DataSplit(scoring=scoring, head_calibration=self.calibration)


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
    def cells(self) -> list[list[Cell]]:
        """Each task's pairs of domain and class."""
        return Task(self.tasks, self.domains).cells

    @property
    def since_last_backbone(self) -> list[Stage]:
        """The stages whose images the model has."""
        return self.stages[max((place for place, stage in enumerate(self.stages) if stage.anew), default=0) :]

    @property
    def settings(self) -> Settings:
        return self.stages[-1].settings

    def classes_with(self, settings: Settings) -> list[str]:
        """Return the classes of the planned tasks, and then those that a stage with these settings lists."""
        return registry([*self.tasks, *(settings.tasks.classes or [])])

    def naming(self, settings: Settings) -> Naming:
        """Return how a stage with these settings finds the class of a label."""
        return Naming(settings.data.spellings, self.classes_with(settings), self.aliases)


class Change(BaseModel):
    """An entry of the run's history."""

    time: str | None = Field(default_factory=now)
    kind: str
    added: int | None = 0
    corrected: int = 0
    erased: int = 0
    waiting: int | None = None
    accuracy: float | None = None
    about: list[str] = []
    """The classes of an edit, the sites that have left or been rebuilt, or a new backbone."""
    stage: str = ""


class Checkpoint(Versioned):
    task: int = 0
    """How many tasks are finished."""
    round: int | None = None
    """How many rounds of the next task are finished; ``None`` before its preparation."""
    model: str | None = None
    values: dict[str, Any] = {}
    bundles: dict[str, str] = {}
    backbones: list[str] = []
    """The frozen backbones that the model, the bundles and the models in tasks/ refer to, the newest last."""
    site_states: dict[str, str] = {}
    ledgers: dict[str, str] = {}
    """The revision of each site's ledger that counts."""
    taught: dict[int, list[str]] = {}
    """For each task of the last stage, the sites whose images have counted."""
    absent: list[str] = []
    history: list[Change] = []
    erased_in: int = 0
    """The task, from 0, in which images were erased, for as long as older models or ``undo`` may still have them."""
    holders: dict[int, list[str]] = {}
    """The deployed sites known to have images of each unfinished task, over which a resume counts the quorum."""
    accuracy: list[list[float | None]] = []
    overall_accuracy: list[float | None] = []
    last_rounds: list[float | None] = []
    """The overall accuracy after each round of the present task that was scored."""
    top_k_accuracy: dict[int, float | None] = {}
    task_id_accuracy: dict[int, float | None] = {}
    """Both by task. A run of release 0.1 lacks them for the tasks that it learnt."""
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
    """The SHA-256 of the run's other files, noted when it finishes or is edited."""

    @property
    def digests(self) -> list[str]:
        """The content hashes of the stored objects that it needs."""
        return list(filter(None, (self.model, *self.bundles.values(), *self.backbones)))

    @property
    def lasting_files(self) -> dict[str, str]:
        """The entries of ``files`` that are written once, so that more training leaves them as they are."""
        lasting = re.compile("tasks/|tensorboard/|sites/[^/]+/learnt/")
        return {name: digest for name, digest in self.files.items() if lasting.match(name)}


def place_of(settings: Settings) -> tuple[str, Path | None]:
    """Return where a stage with these settings reads its images."""
    return settings.data.source, settings.data.path


def read_document(path: Path, kind: type[Document]) -> Document:
    """Read a manifest or a checkpoint, and refuse one that is damaged or of a later format."""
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


def write_document(path: Path, document: dict[str, Any]) -> None:
    write_atomically(path, with_checksum(json_bytes(blank_checksum(document))))
