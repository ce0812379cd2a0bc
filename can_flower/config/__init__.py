"""Typed settings. docs/reference/settings.md describes every key."""

import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Mapping
from enum import Enum
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from can_flower.errors import InputError, suggestion

MAXIMUM_CLASSES = 10_000
TIMM = "timm/"
HUGGING_FACE = "hf/"
PRETRAINED = rf"({TIMM}[\w.]+|{HUGGING_FACE}[\w.-]+/[\w.-]+(@[\w.-]+)?)"
OUR_NETWORKS = ("cnn", "cnn6", "resnet7", "resnet18", "resnet18-imagenet", "acgan")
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
Heading = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
ClassNames = Annotated[list[Annotated[str, AfterValidator(normal_name)]], Field(min_length=1)]


class Change(Enum):
    """When a setting may change during a run's life. One without a mark may change with ``extend``."""

    NEVER = "never"
    ANY_TIME = "any time"


Value = TypeVar("Value")
Fixed = Annotated[Value, Change.NEVER]
"""Marks a setting on which the stored model or state depends."""
Operational = Annotated[Value, Change.ANY_TIME]
"""Marks a setting that says how and where a run works, and not what it learns. Even ``resume`` may change it."""


class Section(BaseModel):
    """A group of settings that refuses keys it does not know. The docstring below a field describes it in the docs."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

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
    def dotted_keys(cls, prefix: str = "", marked: Change | None = None) -> list[str]:
        """Return the keys of the section and of its subsections: all of them, or those with a mark."""
        keys = []
        for name, field in cls.model_fields.items():
            if marked is None or cls._has_mark(name, marked):
                keys.append(prefix + name)
            if isinstance(field.default, Section):
                keys += field.default.dotted_keys(f"{prefix}{name}.", marked)
        return keys

    @classmethod
    def _has_mark(cls, name: str, mark: Change) -> bool:
        """A subclass that gives a field another default keeps its mark."""
        fields = (base.model_fields.get(name) for base in cls.__mro__ if issubclass(base, Section))
        return any(field and mark in field.metadata for field in fields)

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
    """The largest random shift, in pixels."""
    shifted: Share = 1
    """The fraction of images that get such a shift. Below 1, classes that differ only in position can be learnt."""
    flip: bool = True
    """Random mirroring. The presets for your own images have none, since left and right may be different classes."""
    brightness: Share = 63 / 255
    """The largest random change of brightness, for real images only. The presets for your own images have none."""


class Preprocessing(Section):
    """What turns a picture into model input. It never changes during a run's life."""

    image_size: Fixed[Annotated[int, Field(ge=8, le=1024)]] = 32
    """The side of the square that images are resized to, from 8 to 1024."""
    mean: Fixed[tuple[float, float, float]] = (0.5071, 0.4867, 0.4408)
    """Three channel means, on a scale of 0 to 1. The default is CIFAR-100's."""
    std: Fixed[tuple[Positive, Positive, Positive]] = (0.2675, 0.2565, 0.2761)
    """Three channel deviations."""
    bits: Fixed[Annotated[int, Field(ge=8, le=16)] | None] = None
    """How many bits of 16-bit or float pictures are in use, from 8 to 16."""


class DataSettings(Preprocessing):
    source: Operational[Literal["digits", "npz", "folders", "cifar10", "cifar100"]] = "digits"
    """``digits``, ``npz``, ``folders``, ``cifar10`` or ``cifar100``."""
    path: Operational[Path | None] = None
    """The folder or ``.npz`` of images. Given without ``data.source``, it also chooses the source."""
    download: bool = False
    """Let torchvision fetch CIFAR."""
    domains: bool = False
    """The folder holds ``<domain>/<class>/``, and each domain is a task."""
    site_folders: bool = False
    """In simulation, each folder in ``data.path`` is a site of that name."""
    label: Operational[Heading | None] = None
    """A table's column of classes, where that is not clear, or ``folder`` to take them from the folders."""
    file: Operational[Heading | None] = None
    """A table's column of file names, where that is not clear."""
    group: Heading = "auto"
    """What ties pictures together, such as a patient: a table's column, ``folder`` for ``<class>/<group>/``, or ``top``
    for ``<group>/<class>/``. ``auto`` takes a plain column, DICOM's ``PatientID`` or a level of folders, and ``none``
    nothing."""
    separate_copies: bool = True
    """Score no copy or near copy of a training picture. The papers' presets switch it off, to keep their protocols."""
    split_lists: bool = True
    """Follow a split that lists without labels give, such as ``meta/train.txt``, or ``<class>/train/`` folders."""
    spellings: list[ClassNames] = []
    """Classes that you spell out, each as its name and then any other labels for it. ``[[elephant, elefant], [NA]]``
    joins two labels, and makes ``NA`` a class."""
    test_share: Annotated[float, Field(ge=0, le=0.5)] = 0.2
    """The fraction of test images in data that has no split of its own."""
    split_seed: Whole = 0
    """The seed that chooses those test images."""
    public: Path | None = None
    """A folder of unlabelled pictures that every site may see, for a method that needs some."""
    classes: Count | None = None
    """Keep at most so many classes, the first in the shuffled order."""
    order_seed: LegacySeed = 2023
    """The seed of the class order, as in TARGET and LANDER. One task with every class is not shuffled."""
    holdout: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """Score on this fraction of the training images, up to 0.5. Test images are then never opened, so use it for
    tuning. Unset, it is 0.1 in a deployment whose server has no test images, and otherwise 0."""
    calibration: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """The fraction of training images that calibrates the model, up to 0.5, or 0 for none. Unset, it suits the method
    and the number of images."""
    augmentation: Augmentation = Augmentation()
    resident_megabytes: Operational[Whole] = 2048
    """A site's images for a task stay on its GPU up to this size. Beyond it, and on a CPU, they are read in chunks."""

    @field_validator("spellings")
    @classmethod
    def _each_label_once(cls, spellings: list[list[str]]) -> list[list[str]]:
        for label, count in Counter(chain(*spellings)).items():
            if count > 1 or not label.strip():
                raise ValueError(f"the label {label!r} is empty, or is given twice.")
        return spellings

    @model_validator(mode="after")
    def _path_suits_source(self) -> Self:
        if self.source == "digits" and self.path:
            raise ValueError("the source 'digits' reads no data.path; set data.source too.")
        if self.source in ("npz", "cifar10", "cifar100") and not self.path:
            raise ValueError(f"the source {self.source!r} needs data.path.")
        if self.domains and self.source != "folders":
            raise ValueError(f"domains come from folders, not from the source {self.source!r}.")
        if self.source != "folders" and (self.label or self.file):
            raise ValueError(f"label and file name a table's columns, and the source {self.source!r} has none.")
        if self.source not in ("folders", "npz") and self.group not in ("auto", "none"):
            raise ValueError(f"the source {self.source!r} has no groups.")
        if self.site_folders and not (self.source == "folders" and self.path):
            raise ValueError("site_folders needs data.path=FOLDER, with a folder in it for each site.")
        return self


class TaskSettings(Section):
    count: Count | None = None
    """Split the shuffled classes into so many tasks; the earlier ones take the remainder. Unset, there is one."""
    classes: Annotated[list[ClassNames], Field(min_length=1)] | None = None
    """In place of ``tasks.count``, each task's class names. A class may come again."""
    domains: ClassNames | None = None
    """With ``data.domains``, each task's domain; unset, all of them by name. ``tasks.classes`` may then limit each
    one's classes."""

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
    """Sites to simulate, or to wait for in a deployment."""
    dirichlet: Positive | None = 0.5
    """Label skew between simulated sites. Smaller is more skewed, and ``null`` is IID."""
    partition_seed: LegacySeed = 2023
    """The seed of the partition, as in TARGET and LANDER."""
    weighting: Literal["images", "uniform"] = "images"
    """Average by count of ``images``, or ``uniform``."""
    participation: PositiveShare = 1
    """The fraction of the sites with images of the task that each round invites."""
    staleness: Whole = 0
    """Above 0, a round goes on once it has its quorum, and a reply this many rounds late still counts."""
    slow_sites: Whole = 0
    """How many simulated sites are slow."""
    slowdown: Annotated[float, Field(ge=1, le=1000)] = 5
    """How many times slower they are."""
    quorum: Operational[PositiveShare] = 0.5
    """The fraction of the invited sites that a round needs."""
    deadline: Operational[Positive] = 3600
    """Seconds to wait for replies. It must cover a site's first decoding of its folder."""
    wait: Operational[Weight] = 300
    """Seconds to wait for sites to connect, to come back for a quorum, or to restart in mid-round."""
    transport: Literal["float32", "float16"] = "float32"
    """``float16`` halves the traffic of models. The server still averages and stores in float32."""
    secure_sums: Literal["auto"] | bool = "auto"
    """Sites mask their replies, so that the server sees only sums. ``auto`` does so if the method needs only sums and
    there are at least two sites."""
    group_size: Annotated[int, Field(ge=3)] | None = None
    """Sites mask within fixed groups of so many, whose sums the defence compares. Unset, all are one group."""
    defence: Literal["auto", "none", "robust"] = "auto"
    """``robust`` keeps sites that look wrong out of the model, and ``none`` only names them. ``auto`` is ``robust``
    from three sites on."""


class BadSites(Section):
    """Simulated sites that misbehave."""

    kind: Literal["none", "shuffled", "swapped", "flipped", "scaled", "inflated", "shifted", "absent"] = "none"
    """How simulated sites misbehave: ``shuffled``, ``swapped``, ``flipped``, ``scaled``, ``inflated``, ``shifted`` or
    ``absent``."""
    names: ClassNames = ["site-1"]
    """The sites that misbehave."""
    factor: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """By how much. Unset, it is 100 for ``scaled``, 1000 for ``inflated`` and 0.5 for ``shifted``."""
    classes: Annotated[ClassNames, Field(min_length=2, max_length=2)] | None = None
    """For ``swapped``, two classes of one task. Unset, the site's two largest in each task."""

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
    epsilon: Fixed[Epsilon | None] = None
    """The ε of differential privacy for each image, from 0.01 to 100. It needs the extra ``privacy``."""
    delta: Fixed[Delta] = 1e-5
    """The δ of that guarantee, at most 0.01."""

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
    revision: str | None = None
    """The commit on the hub from which all its files came, unless ``model.weights`` gave them."""


def is_own_backbone(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r".+\.py:\w+", name))


class ModelSettings(Section):
    name: Fixed[str] = "resnet18"
    """The backbone: ``cnn``, ``cnn6``, ``resnet7``, ``resnet18``, ``resnet18-imagenet``, ``acgan``, ``patches``,
    ``patches-small``, a pretrained ``hf/ORG/NAME``, ``hf/ORG/NAME@REVISION`` or ``timm/NAME``, several of those joined
    by ``+``, or your own ``FILE.py:FUNCTION``."""
    weights: Fixed[Path | None] = None
    """Safetensors weights for a backbone that is not built in. Unset, the server fetches a pretrained network's from
    huggingface.co."""
    input_size: Fixed[Annotated[int, Field(ge=16, le=1024)] | None] = None
    """The size to which such a backbone's input is scaled, after augmentation. Unset, the network's own."""
    interpolation: Fixed[Interpolation | None] = None
    """How it is scaled: ``bilinear`` or ``bicubic``. Unset, the network's own."""
    frozen: bool = False
    """Train only the head. The backbone then travels once, not in every round."""
    adapt: Fixed[Annotated[int, Field(ge=0, le=100)]] = 0
    """With ``closed-form`` on a transformer, rounds in which the first task tunes a small part of it. Try 5."""
    hidden_layers: Fixed[Annotated[int, Field(ge=0, le=8)]] = 0
    """Linear layers between the backbone and the head."""
    published: Fixed[Published | tuple[Published, ...] | None] = None
    """Do not set it. The run records here each pretrained network's size, normalisation, interpolation, architecture
    and revision."""

    def members(self) -> list[Self]:
        """Return the settings of each network that is joined. Its weights are in a subfolder with its last name."""
        names = self.name.split("+")
        if len(names) == 1:
            return [self]
        records = self.published if isinstance(self.published, tuple) else [None] * len(names)
        folders = [self.weights and self.weights / name.rpartition("/")[2].partition("@")[0] for name in names]
        return [
            self.model_copy(update={"name": name, "published": record, "weights": folder})
            for name, record, folder in zip(names, records, folders, strict=True)
        ]

    @property
    def record(self) -> Published | None:
        """What is published of a network that is not joined."""
        return self.published if isinstance(self.published, Published) else None

    @model_validator(mode="after")
    def _known(self) -> Self:
        if self.name in OUR_NETWORKS + PATCH_NETWORKS:
            if self.weights or self.input_size or self.interpolation:
                raise ValueError(f"weights, input_size and interpolation are not for the built-in {self.name!r}.")
        elif not (is_own_backbone(self.name) or re.fullmatch(rf"{PRETRAINED}(\+{PRETRAINED})*", self.name)):
            forms = f"{', '.join(OUR_NETWORKS)}, FILE.py:FUNCTION, {HUGGING_FACE}ORG/NAME or {TIMM}NAME"
            raise ValueError(f"name must be {forms}, not {self.name!r}.")
        if isinstance(self.published, tuple) and len(self.published) != len(self.name.split("+")):
            raise ValueError("published must have a record for each network.")
        return self


class TrainingSettings(Section):
    rounds: Count = 100
    """Rounds in each task."""
    epochs: Count = 2
    """Local epochs in each round."""
    batch_size: Annotated[int, Field(ge=2)] = 128
    """Real images in each step."""
    lr: Positive = 0.04
    """SGD's rate at the start of each task. A pretrained network needs less. A run stops as diverged when a round's
    loss passes 50 and a weight of the head passes 20."""
    muon_lr: Weight = 0
    """Above 0, convolutions are trained by Muon, which starts at this rate and follows the schedule. It is for networks
    that start untrained. Methods with an optimiser of their own do not use it."""
    later_lr: Positive = 1
    """A factor on both rates in every task after the first."""
    final_lr: Weight = 0.001
    """The rate at which the cosine schedule ends."""
    schedule: Literal["cosine", "constant", "steps"] = "cosine"
    """``cosine``, ``constant``, or ``steps``, which divides by ten at half and at three quarters of the rounds."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum. It starts from zero in each round."""
    weight_decay: Weight = 5e-4
    """SGD's weight decay."""
    clip: Positive | None = 10
    """The largest gradient norm, or ``null``."""
    logit_adjustment: bool = False
    """Add the log of the site's class counts, plus one, to the logits in cross-entropy, to offset its skew."""
    device: Operational[Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]] = "auto"
    """``cpu``, ``cuda``, ``cuda:N``, or ``auto``, which takes a GPU if torch can use one. A deployed site has its
    own."""
    threads: Operational[Annotated[int, Field(gt=0, le=1024)] | None] = None
    """CPU threads for each process. Unset, the server and deployed sites take every core, and simulated sites an equal
    part. Set, it keeps an in-process run to one process. The count changes the last bits of results."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """``float32``, ``bfloat16``, or ``auto``, which takes bfloat16 where the hardware has it. Features for the Gaussian
    head and for scoring are in float32, except those of ``hf/`` networks and patch filters."""
    channels_last: bool = True
    """The channels-last memory layout. The default is false for your own backbone."""
    fused: bool = True
    """Fused optimiser steps."""
    fold_batch_norm: bool = True
    """Fold BatchNorm into the convolutions of teachers and experts."""
    tf32: bool = True
    """TensorFloat-32 in convolutions, on CUDA. Matrix products in float32 always have full precision."""
    autotune: bool = True
    """cuDNN's search for the fastest kernels. On a GPU it also pads short batches, so some images come twice in an
    epoch."""
    compile: bool = False
    """``torch.compile`` the sites' backbone, once in each process. On a CPU it needs a C++ compiler."""
    graphs: bool = False
    """Replay the steps of training and synthesis as CUDA graphs. Only for ``can`` and ``can-plus`` on a built-in
    network, without ``training.compile``. No GPU has run it."""


class ReportSettings(Section):
    html: Operational[bool] = True
    """Rewrite ``report.html`` after each task."""
    tensorboard: Operational[bool] = False
    """Also write ``tensorboard/``. It needs the extra ``tensorboard``."""
    top_k: Fixed[Count] = 5
    """The k of top-k accuracy."""
    last_rounds: Operational[Whole] = 0
    """Score so many of the last task's final rounds, for ``last_rounds_accuracy``. It takes the global model's trained
    head, and test images."""
    alone: bool = False
    """In simulation, also train each site alone, for comparison."""


class Settings(Section):
    seed: Whole = 0
    """The seed of weights, batches and synthesis. The class order and the partition have their own."""
    method: dict[str, Any] = {}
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
        if self.tasks.domains and not self.data.domains:
            raise ValueError("tasks.domains needs data.domains=true.")
        if self.data.domains and self.tasks.count:
            raise ValueError("with data.domains each domain is a task. In place of tasks.count, give tasks.domains.")
        if self.data.domains and self.tasks.classes and not self.tasks.domains:
            raise ValueError("with data.domains, tasks.classes needs tasks.domains to name each task's domain.")
        return self
