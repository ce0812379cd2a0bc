"""The base of backbones that others wrote, and a user's own. Only a run's first server reads their weights."""

import inspect
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional

from can_flower.config import ModelSettings, Preprocessing, Published
from can_flower.console import say
from can_flower.errors import InputError
from can_flower.imports import import_object, users_line
from can_flower.messages import Bundle, Tensors, under
from can_flower.models.backbones import Backbone
from can_flower.models.hub import given_file, read_weights

STAGES = 4


class ExternalBackbone(Backbone):
    """Wraps ``network``, and converts the run's model input to the size and normalisation that it wants."""

    network: Any
    scale: Tensor
    offset: Tensor
    remedy: str
    """What to do when a run's weights do not fit the network that was built."""

    def __init__(self, model: ModelSettings, preprocessing: Preprocessing, published: Published) -> None:
        super().__init__()
        self.settings, self.published = model, published
        self.size = model.input_size or published.size
        self.interpolation = model.interpolation or published.interpolation
        self.antialias = True
        mean, deviation, theirs = map(torch.tensor, (preprocessing.mean, preprocessing.std, published.std))
        self.register_buffer("scale", deviation / theirs)
        self.register_buffer("offset", (mean - torch.tensor(published.mean)) / theirs)

    def download_weights(self) -> Path | None:
        """Return the file of the published weights, if there are any."""
        return None

    def adopt(self, weights: Tensors) -> None:
        """Load weights under the authors' names. Raise ``ValueError`` unless they fill the network."""
        if lacking := self.network.load_state_dict(weights, strict=False).missing_keys:
            raise ValueError(f"it lacks {lacking[0]}.")

    def load_initial_weights(self) -> None:
        """Load ``model.weights``, or else the published weights, and say which tensors were left out."""
        path = given_file(self.settings) or self.download_weights()
        if not path:
            return
        fault = f"{path} does not hold weights for {self.settings.name}"
        try:
            weights = read_weights(path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{fault} ({error}). It must be a .safetensors file; pickles are not read.") from None
        try:
            prefix = find_prefix(weights, self.network.state_dict())
            self.adopt(under(prefix, weights))
        except (RuntimeError, LookupError, ValueError) as error:
            raise InputError(f"{fault}: {' '.join(str(error).split())[:200]}") from None
        if self.settings.weights and (spare := unused(weights, self.network.state_dict(), prefix)):
            listed = ", ".join(spare[:4]) + (f" and {len(spare) - 4} more" if spare[4:] else "")
            say(f"Left out of model.weights, since {self.settings.name} has no place for them: {listed}.")

    @torch.no_grad()
    def stage_widths(self) -> list[int]:
        try:
            stages = self.eval().stage_maps(torch.zeros(1, 3, self.size, self.size))
        except (AttributeError, AssertionError):
            stages = []
        if not stages or any(maps.ndim != 4 for maps in stages):
            raise InputError(f"{self.settings.name} shows no stages. Set method.descriptor=features.")
        return [maps.shape[1] for maps in stages]

    @torch.no_grad()
    def layer_widths(self) -> list[int]:
        try:
            layers = self.eval().layer_features(torch.zeros(1, 3, self.size, self.size, device=self.scale.device))
        except (AttributeError, NotImplementedError, TypeError):
            layers = []
        if not layers or any(features.ndim != 2 for features in layers):
            raise InputError(f"{self.settings.name} shows no layers of tokens. Set method.descriptor=features.")
        return [features.shape[1] for features in layers]

    def convert(self, images: Tensor) -> Tensor:
        """Normalise and resize model input for the network."""
        images = images * self.scale.view(3, 1, 1) + self.offset.view(3, 1, 1)
        if images.shape[-1] == self.size:
            return images
        return functional.interpolate(images, (self.size, self.size), mode=self.interpolation, antialias=self.antialias)

    def require_fit(self, weights: Tensors) -> None:
        """Raise ``InputError`` unless stored weights fit the network, whose code may have changed since."""
        built, stored = ({(name, each[name].shape) for name in each} for each in (self.state_dict(), weights))
        if misfits := built ^ stored:
            name = min(misfits)[0].removeprefix("network.")
            raise InputError(f"{self.settings.name} does not fit the run's weights, first at {name}. {self.remedy}")


class OwnBackbone(ExternalBackbone):
    """A user's own backbone: ``model.name=FILE.py:FUNCTION``.

    Building it runs the file that the settings name, so stored settings must not get here unasked.
    """

    remedy = "Name the function that the run was trained with."

    def __init__(self, model: ModelSettings, preprocessing: Preprocessing) -> None:
        as_it_is = Published(size=preprocessing.image_size, mean=preprocessing.mean, std=preprocessing.std)
        super().__init__(model, preprocessing, as_it_is)
        build = import_object(model.name)
        try:
            asks_for_size = "image_size" in inspect.signature(build).parameters
            self.network = build(image_size=self.size) if asks_for_size else build()
            self.width = self._try_out()
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            line = users_line(error)
            cause = f"{type(error).__name__} at {line}: {cause}" if line else cause
            raise InputError(f"model.name: {model.name}: {cause}") from None

    def convert(self, images: Tensor) -> Tensor:
        """Also make the images contiguous, since a ``view`` in the network would fail on channels-last ones."""
        return super().convert(images).contiguous()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.convert(images))

    def stage_maps(self, images: Tensor) -> list[Tensor]:
        return list(self.network.stage_maps(self.convert(images)))

    def layer_features(self, images: Tensor) -> list[Tensor]:
        return list(self.network.layer_features(self.convert(images)))

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)  # A site may build its teacher in the middle of a step.
    def _try_out(self) -> int:
        """Check the network on two blank images, and return its number of features."""
        if not isinstance(self.network, nn.Module):
            raise TypeError(f"it must return a torch.nn.Module, not {type(self.network).__name__}.")
        features = self.network.eval()(torch.zeros(2, 3, self.size, self.size))
        shape = tuple(features.shape) if isinstance(features, Tensor) else ()
        if len(shape) != 2 or shape[0] != 2 or not shape[1]:
            raise ValueError(f"for 2 images it must give 2 × features, not {shape or type(features).__name__}.")
        if features.dtype != torch.float32:
            raise TypeError(f"its features must be torch.float32, not {features.dtype}.")
        Bundle.of(self.network.train().state_dict())  # This refuses weights that go by two names.
        return shape[1]


def find_prefix(weights: Tensors, network: Tensors) -> str:
    """Return the prefix under which a file has most of the network's tensors, such as ``module.backbone.``."""
    fitting = Counter({"": 0})
    for key, tensor in weights.items():
        for name in {key.split(".", depth)[-1] for depth in range(key.count(".") + 1)} & network.keys():
            fitting[key.removesuffix(name)] += tensor.shape == network[name].shape
    most = max(fitting.values())
    first, *others = sorted(prefix for prefix, count in fitting.items() if count == most)
    if first and others:
        raise ValueError(f"it has the network twice, under {first!r} and {others[0]!r}.")
    return first


def unused(weights: Tensors, network: Tensors, prefix: str) -> list[str]:
    """List the file's tensors that the loaded network has neither by name nor, if it renamed them, by value."""
    return [
        key
        for key in sorted(weights.keys() - {prefix + name for name in network})
        if not any(each.shape == weights[key].shape and each.equal(weights[key].to(each)) for each in network.values())
    ]
