"""What the backbones that others wrote have in common. Only a run's first server reads their weights."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from can_flower.config import ModelSettings, Preprocessing, Published
from can_flower.console import say
from can_flower.errors import InputError
from can_flower.messages import Tensors, under
from can_flower.models.backbones import Backbone
from can_flower.models.weight_files import find_prefix, given_file, unused

STAGES = 4


class ExternalBackbone(Backbone):
    """Takes the run's model input, and converts it to the size and normalisation that ``network`` wants."""

    network: Any
    scale: Tensor
    offset: Tensor
    remedy: str
    """What to do when a run's weights do not fit the network that was built."""

    def __init__(self, model: ModelSettings, preprocessing: Preprocessing, published: Published) -> None:
        super().__init__()
        self.settings, self.size = model, model.input_size or published.size
        self.interpolation, self.antialias = model.interpolation or published.interpolation, True
        mean, deviation, theirs = map(torch.tensor, (preprocessing.mean, preprocessing.std, published.std))
        self.register_buffer("scale", deviation / theirs)
        self.register_buffer("offset", (mean - torch.tensor(published.mean)) / theirs)

    def download_weights(self) -> Path | None:
        return None

    def adopt(self, weights: Tensors) -> None:
        """Take weights as the authors named them. Raise unless they fill the network."""
        if lacking := self.network.load_state_dict(weights, strict=False).missing_keys:
            raise ValueError(f"it lacks {lacking[0]}.")

    def load_initial_weights(self) -> None:
        if not (path := given_file(self.settings) or self.download_weights()):
            return
        fault = f"{path} does not hold weights for {self.settings.name}"
        try:
            weights = load_file(path)  # By content, since a download cache names a file by its hash.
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

    def convert(self, images: Tensor) -> Tensor:
        images = images * self.scale.view(3, 1, 1) + self.offset.view(3, 1, 1)
        if images.shape[-1] == self.size:
            return images
        return functional.interpolate(images, (self.size, self.size), mode=self.interpolation, antialias=self.antialias)

    def require_fit(self, weights: Tensors) -> None:
        """The code that builds the network is not ours, and may have changed since the weights were stored."""
        built, stored = ({(name, each[name].shape) for name in each} for each in (self.state_dict(), weights))
        if misfits := built ^ stored:
            name = min(misfits)[0].removeprefix("network.")
            raise InputError(f"{self.settings.name} does not fit the run's weights, first at {name}. {self.remedy}")
