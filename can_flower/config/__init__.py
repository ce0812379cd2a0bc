"""Typed settings. docs/settings.md describes every key."""

import re
import reprlib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from can_flower.errors import InputError, suggestion

MAXIMUM_CLASSES = 10_000
TIMM = "timm/"
HUGGING_FACE = "hf/"
OUR_NETWORKS = ("cnn", "cnn6", "resnet18", "resnet18-imagenet", "acgan")
PATCH_NETWORKS = ("patches", "patches-small")


def normal_name(name: str) -> str:
    """Compose accents, so that a class is one class whichever system spelt its name."""
    return unicodedata.normalize("NFC", name)


def _no_separator(value: object) -> object:
    if isinstance(value, str) and value.endswith(".000"):
        raise ValueError(f"{value} may mean thousands. Write a whole number without a point.")
    return value


Count = Annotated[int, Field(gt=0), BeforeValidator(_no_separator)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_no_separator)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
LegacySeed = Annotated[int, Field(ge=0, lt=2**32)]
Epsilon = Annotated[float, Field(ge=0.01, le=100)]
Delta = Annotated[float, Field(ge=1e-12, le=0.01)]
Interpolation = Literal["bilinear", "bicubic"]
ClassNames = Annotated[list[Annotated[str, AfterValidator(normal_name)]], Field(min_length=1)]


class Section(BaseModel):
    """A group of settings that refuses keys it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate what a user typed; an error names the key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError("\n".join(cls._explain(fault, prefix) for fault in error.errors()[:5])) from None

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Take this section's own keys from values that were already checked."""
        return cls.model_validate({key: value for key, value in values.items() if key in cls.model_fields})

    @classmethod
    def dotted_keys(cls, prefix: str = "") -> list[str]:
        keys = []
        for name, field in cls.model_fields.items():
            keys.append(prefix + name)
            if isinstance(field.default, Section):
                keys += field.default.dotted_keys(f"{prefix}{name}.")
        return keys

    @classmethod
    def _explain(cls, fault: Mapping[str, Any], prefix: str) -> str:
        key = prefix + ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            return f"Unknown setting {key!r}.{suggestion(key, cls.dotted_keys(prefix))}"
        if fault["type"] == "value_error":
            return f"{key.rstrip('.') or 'settings'}: {fault['ctx']['error']}"
        problem = "Input should be a group of keys" if fault["type"] == "model_type" else fault["msg"]
        return f"{key}: {problem}, not {reprlib.repr(fault['input'])}."


Declared = TypeVar("Declared", bound=Section, covariant=True)


class Half(Protocol[Declared]):
    """A strategy or a learner, whose ``options`` have the type that its own ``Options`` declares."""

    settings: "Settings"

    @property
    def Options(self) -> type[Declared]: ...


class Augmentation(Section):
    padding: Annotated[int, Field(ge=0, le=256)] = 4
    flip: bool = True
    brightness: Share = 63 / 255


class Preprocessing(Section):
    """What turns a picture into model input. It never changes during a run's life."""

    image_size: Annotated[int, Field(ge=8, le=1024)] = 32
    mean: tuple[float, float, float] = (0.5071, 0.4867, 0.4408)
    std: tuple[Positive, Positive, Positive] = (0.2675, 0.2565, 0.2761)
    bits: Annotated[int, Field(ge=8, le=16)] | None = None
    """How many bits of a 16-bit picture are in use."""


class DataSettings(Preprocessing):
    source: Literal["digits", "npz", "folders", "cifar10", "cifar100"] = "digits"
    path: Path | None = None
    download: bool = False
    domains: bool = False
    site_folders: bool = False
    test_share: Annotated[float, Field(ge=0, le=0.5)] = 0.2
    split_seed: Whole = 0
    public: Path | None = None
    classes: Count | None = None
    order_seed: LegacySeed = 2023
    holdout: Annotated[float, Field(ge=0, le=0.5)] | None = None
    calibration: Annotated[float, Field(ge=0, le=0.5)] | None = None
    augmentation: Augmentation = Augmentation()
    resident_megabytes: Whole = 2048

    @model_validator(mode="after")
    def _path_suits_source(self) -> Self:
        if self.source == "digits" and self.path:
            raise ValueError("the source 'digits' reads no data.path; set data.source too.")
        if self.source in ("npz", "cifar10", "cifar100") and not self.path:
            raise ValueError(f"the source {self.source!r} needs data.path.")
        if self.domains and self.source != "folders":
            raise ValueError(f"domains come from folders, not from the source {self.source!r}.")
        if self.site_folders and not (self.source == "folders" and self.path):
            raise ValueError("site_folders needs data.path=FOLDER, with a folder in it for each site.")
        return self


class TaskSettings(Section):
    count: Count | None = None
    classes: Annotated[list[ClassNames], Field(min_length=1)] | None = None
    domains: ClassNames | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.count and self.classes:
            raise ValueError("give tasks.count or tasks.classes, not both.")
        if any(len(set(names)) < len(names) for names in self.classes or []):
            raise ValueError("a task in tasks.classes names one class twice.")
        if self.classes and self.domains and len(self.classes) != len(self.domains):
            raise ValueError("tasks.classes and tasks.domains must each have one entry per task.")
        return self


class FederationSettings(Section):
    sites: Annotated[int, Field(gt=0, le=10_000)] = 5
    dirichlet: Positive | None = 0.5
    partition_seed: LegacySeed = 2023
    weighting: Literal["images", "uniform"] = "images"
    participation: PositiveShare = 1
    staleness: Whole = 0
    slow_sites: Whole = 0
    slowdown: Annotated[float, Field(ge=1, le=1000)] = 5
    quorum: PositiveShare = 0.5
    deadline: Positive = 3600
    wait: Weight = 300
    transport: Literal["float32", "float16"] = "float32"
    secure_sums: bool = False
    defence: Literal["none", "robust"] = "none"


class BadSites(Section):
    """Simulated sites that misbehave."""

    kind: Literal["none", "shuffled", "swapped", "flipped", "scaled", "inflated", "shifted", "absent"] = "none"
    names: ClassNames = ["site-1"]
    factor: Annotated[float, Field(gt=0, le=1e6)] | None = None
    classes: Annotated[ClassNames, Field(min_length=2, max_length=2)] | None = None

    @model_validator(mode="after")
    def _suit_the_kind(self) -> Self:
        if self.factor and self.kind not in ("scaled", "inflated", "shifted"):
            raise ValueError("factor is only for the kinds scaled, inflated and shifted.")
        if self.classes and (self.kind != "swapped" or self.classes[0] == self.classes[1]):
            raise ValueError("classes is only for the kind swapped, and takes two different names.")
        return self

    def kind_of(self, site: str | None) -> str:
        return self.kind if site in self.names else "none"


class PrivacySettings(Section):
    epsilon: Epsilon | None = None
    delta: Delta = 1e-5

    @model_validator(mode="after")
    def _delta_has_epsilon(self) -> Self:
        if self.delta != 1e-5 and not self.epsilon:
            raise ValueError("delta does nothing without privacy.epsilon.")
        return self


class Published(Section):
    """What a pretrained network's authors say of it. A run looks it up once, and keeps it with its settings."""

    size: Count
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]
    interpolation: Interpolation = "bilinear"
    configuration: str = ""
    """For transformers, the architecture as JSON."""


def is_own_backbone(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r".+\.py:\w+", name))


class ModelSettings(Section):
    name: str = "resnet18"
    weights: Path | None = None
    input_size: Annotated[int, Field(ge=16, le=1024)] | None = None
    interpolation: Interpolation | None = None
    frozen: bool = False
    hidden_layers: Annotated[int, Field(ge=0, le=8)] = 0
    published: Published | None = None

    @model_validator(mode="after")
    def _known(self) -> Self:
        if self.name in OUR_NETWORKS + PATCH_NETWORKS:
            if self.weights or self.input_size or self.interpolation:
                raise ValueError(f"weights, input_size and interpolation are not for the built-in {self.name!r}.")
        elif not (
            is_own_backbone(self.name) or re.fullmatch(rf"{TIMM}[\w.]+|{HUGGING_FACE}[\w.-]+/[\w.-]+", self.name)
        ):
            forms = f"{', '.join(OUR_NETWORKS)}, FILE.py:FUNCTION, {HUGGING_FACE}ORG/NAME or {TIMM}NAME"
            raise ValueError(f"name must be {forms}, not {self.name!r}.")
        return self


class TrainingSettings(Section):
    rounds: Count = 100
    epochs: Count = 2
    batch_size: Annotated[int, Field(ge=2)] = 128
    lr: Positive = 0.04
    final_lr: Weight = 0.001
    schedule: Literal["cosine", "constant", "steps"] = "cosine"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: Weight = 5e-4
    clip: Positive | None = 10
    logit_adjustment: bool = False
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    channels_last: bool = True
    fused: bool = True
    fold_batch_norm: bool = True
    tf32: bool = True
    autotune: bool = True
    compile: bool = False
    graphs: bool = False


class ReportSettings(Section):
    html: bool = True
    tensorboard: bool = False
    top_k: Count = 5
    alone: bool = False


class Settings(Section):
    seed: Whole = 0
    method: dict[str, Any] = Field(default_factory=lambda: {"name": "can"})
    """The method's name and its options, which its strategy and learner declare."""
    data: DataSettings = DataSettings()
    tasks: TaskSettings = TaskSettings()
    federation: FederationSettings = FederationSettings()
    privacy: PrivacySettings = PrivacySettings()
    bad_sites: BadSites = BadSites()
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    report: ReportSettings = ReportSettings()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.report.alone and self.data.holdout:
            raise ValueError("report.alone scores on test images, which a run with data.holdout never opens.")
        graphable = self.method.get("name") in ("can", "can-plus") and self.model.name in OUR_NETWORKS
        if self.training.graphs and (self.training.compile or not graphable):
            raise ValueError("training.graphs is for can and can-plus on a built-in network, without training.compile.")
        if self.tasks.domains and not self.data.domains:
            raise ValueError("tasks.domains needs data.domains=true.")
        if self.data.domains and self.tasks.count:
            raise ValueError("with data.domains each domain is a task. In place of tasks.count, give tasks.domains.")
        if self.data.domains and self.tasks.classes and not self.tasks.domains:
            raise ValueError("with data.domains, tasks.classes needs tasks.domains to name each task's domain.")
        return self
