"""A backbone under a head that grows with each task."""

import copy
import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from can_flower.config import HUGGING_FACE, TIMM, ModelSettings, Published, Settings, is_own_backbone
from can_flower.errors import InputError
from can_flower.evaluation.calibration import Calibration, softened
from can_flower.evaluation.drift import Variation
from can_flower.messages import Bundle, under
from can_flower.models.backbones import FROM_SCRATCH, Backbone, Deepened, Joined
from can_flower.models.descriptor import Descriptor, DescriptorOptions, described_width
from can_flower.models.external import ExternalBackbone, OwnBackbone
from can_flower.models.huggingface import TransformersBackbone
from can_flower.models.patches import FROM_PATCHES, Patches
from can_flower.models.timm import TimmBackbone
from can_flower.training.compute import Compute
from can_flower.training.transfers import HOST, move_all

Library = type[TimmBackbone | TransformersBackbone]
LIBRARIES: dict[str, Library] = {TIMM: TimmBackbone, HUGGING_FACE: TransformersBackbone}
"""The libraries of pretrained backbones, by the prefix of ``model.name``."""


class LinearHead(nn.Module):
    """A linear layer that starts with no classes. A Gaussian head also has the classes' means of the first features."""

    centres: Tensor | None

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0, width))
        self.bias = nn.Parameter(torch.empty(0))
        self.register_buffer("centres", None)

    def forward(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.weight, self.bias)

    def load(self, weights: Mapping[str, Tensor]) -> Self:
        """Load these weights, with however many classes they have, and centres if they have any."""
        if self.weight.shape != weights["weight"].shape:
            self.assign(weights["weight"], weights["bias"])
        self.centres = torch.empty_like(weights["centres"]) if "centres" in weights else None
        self.load_state_dict(weights)
        return self

    def novelty(self, features: Tensor) -> Tensor:
        """Return one less the cosine to the nearest class: to its centre, or without centres to its weights."""
        directions = functional.normalize(self.weight if self.centres is None else self.centres)
        return 1 - (functional.normalize(features[:, : directions.shape[1]]) @ directions.T).amax(1)

    def assign(self, weight: Tensor, bias: Tensor) -> None:
        """Replace the weights and biases by copies of these, with however many classes they have."""
        self.weight = nn.Parameter(weight.detach().to(self.weight, copy=True).contiguous())
        self.bias = nn.Parameter(bias.detach().to(self.bias, copy=True))

    def grow(self, classes: int) -> None:
        """Add rows up to this many classes. New weights are uniform within ±√(3/width), and new biases are 0."""
        old, width = self.weight.shape
        rows = torch.empty(classes - old, width).uniform_(-math.sqrt(3 / width), math.sqrt(3 / width))
        self.assign(torch.cat([self.weight, rows.to(self.weight)]), functional.pad(self.bias, (0, classes - old)))


class Classifier(nn.Module):
    """A backbone and a linear head, which gives one logit for each class so far."""

    calibration: Calibration | None = None

    def __init__(self, settings: Settings, descriptor: DescriptorOptions | None = None) -> None:
        super().__init__()
        backbone = build_backbone(settings)
        if settings.model.hidden_layers:
            backbone = Deepened(backbone, settings.model.hidden_layers)
        self.backbone = Descriptor(backbone, descriptor, settings.data.image_size) if descriptor else backbone
        self.width: int = self.backbone.width
        self.descriptor = descriptor
        self.frozen = settings.model.frozen
        if self.frozen:
            self.backbone.requires_grad_(False)
        self.head = LinearHead(self.width)
        self.variation: Variation | None = None

    @classmethod
    def initial(cls, settings: Settings) -> Self:
        """Build the model that a run starts from, with pretrained weights if the backbone has any."""
        model = cls(settings)
        for part in [module for module in model.modules() if isinstance(module, ExternalBackbone)]:
            part.load_initial_weights()
        if settings.method.get("head") == "gaussian":  # Refuse a descriptor now, and not after a task's training.
            described_width(cast(Backbone, model.backbone), settings.method["descriptor"])
        return model

    @property
    def blueprint(self) -> dict[str, Any]:
        """What ``assemble`` needs, besides the settings, to build this model again."""
        calibration = {"calibration": self.calibration.model_dump()} if self.calibration else {}
        return {"descriptor": self.descriptor and self.descriptor.model_dump(), **calibration}

    def with_backbone_of(self, model: "Classifier") -> Self:
        """Put another model's backbone weights under this one's descriptor."""
        assert isinstance(self.backbone, Descriptor)
        self.backbone.backbone.load_state_dict(model.backbone.state_dict())
        return self

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. A frozen backbone stays in evaluation mode, and so keeps its BatchNorm statistics."""
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))

    def probabilities(self, logits: Tensor) -> Tensor:
        """Turn logits into probabilities, calibrated if the model has a calibration."""
        if self.calibration is None:
            return logits.softmax(1)
        return softened(logits, self.calibration.temperature, self.calibration.tail)

    def load(self, weights: Mapping[str, Tensor]) -> Self:
        """Load these weights, with however many classes they have."""
        for name, part in self.named_modules():
            if isinstance(part, ExternalBackbone):
                part.require_fit(under(f"{name}.", weights))
        weights = move_all(weights, self.head.weight.device)
        self.head.load(under("head.", weights))
        variation = under("variation.", weights)
        self.variation = Variation.shaped_like(variation) if variation else None
        self.load_state_dict(weights)
        return self

    def pack(self, transport: str = "float32") -> Bundle:
        """Return the weights as a bundle. Vectors stay in float32, since a running variance can overflow float16."""
        weights = self.state_dict()
        if transport == "float16":
            weights = {name: each.half() if each.ndim > 1 else each for name, each in weights.items()}
        return Bundle.of(weights)


def build_backbone(settings: Settings) -> Backbone:
    """Build the backbone that ``model.name`` names, without loading any weights."""
    model = settings.model
    if is_own_backbone(model.name):
        return OwnBackbone(model, settings.data)
    if members := [library(each, settings.data) for library, each in _pretrained(model)]:
        return members[0] if len(members) == 1 else Joined(list(members))
    return (FROM_SCRATCH | FROM_PATCHES)[model.name](settings.data.image_size)


def with_published(settings: Settings) -> Settings:
    """Return a new run's settings with ``model.published``: all that is needed to rebuild a pretrained network."""
    records = tuple(library.look_up(each) for library, each in _pretrained(settings.model))
    published: Published | tuple[Published, ...] | None = records[0] if len(records) == 1 else records or None
    if settings.model.published not in (None, published):
        raise InputError("model.published is the run's own record of a pretrained network. Leave it out.")
    return settings.model_copy(update={"model": settings.model.model_copy(update={"published": published})})


def freeze(model: Classifier, compute: Compute, *, fold: bool = True) -> Classifier:
    """Return a copy for inference, with each BatchNorm folded into the convolution before it if ``fold``."""
    frozen = copy.deepcopy(model).eval()
    if fold and compute.training.fold_batch_norm:
        for block in [module for module in frozen.modules() if type(module) is nn.Sequential]:
            for position, (layer, norm) in enumerate(list(pairwise(block))):
                if type(layer) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                    block[position], block[position + 1] = fuse_conv_bn_eval(layer, norm), nn.Identity()
    for part in [module for module in frozen.modules() if isinstance(module, TransformersBackbone)]:
        if compute.bfloat16:
            part.infer_in_bfloat16()
    for network in [module for module in frozen.modules() if isinstance(module, Patches)]:
        network.work_on(compute)
    return compute.place(frozen).requires_grad_(False)


def take_over(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load the weights of an earlier network that had fewer classes. The rows of new classes stay as they are."""
    own = network.state_dict()
    weights = move_all(weights, next((each.device for each in own.values()), HOST))
    for name, tensor in own.items():
        tensor[tuple(map(slice, weights[name].shape))] = weights[name]


def _pretrained(model: ModelSettings) -> list[tuple[Library, ModelSettings]]:
    """Return the library and the settings of each pretrained network that ``model.name`` names."""
    if is_own_backbone(model.name):
        return []
    libraries = ((LIBRARIES.get(f"{each.name.partition('/')[0]}/"), each) for each in model.members())
    return [(library, each) for library, each in libraries if library]
