"""A user's own backbone: ``model.name=FILE.py:FUNCTION``."""

import inspect

import torch
from torch import Tensor, nn

from can_flower.config import ModelSettings, Preprocessing, Published
from can_flower.errors import InputError
from can_flower.imports import import_object, users_line
from can_flower.messages import Bundle
from can_flower.models.external import ExternalBackbone


class OwnBackbone(ExternalBackbone):
    """Building this runs the file that the settings name, so stored settings must not get here unasked."""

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
            cause, line = " ".join(str(error).split())[:300], users_line(error)
            cause = f"{type(error).__name__} at {line}: {cause}" if line else cause
            raise InputError(f"model.name: {model.name}: {cause}") from None

    def convert(self, images: Tensor) -> Tensor:
        """A predictor's images are channels-last, on which a ``view`` in the network would fail."""
        return super().convert(images).contiguous()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.convert(images))

    def stage_maps(self, images: Tensor) -> list[Tensor]:
        return list(self.network.stage_maps(self.convert(images)))

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)  # A site may build its teacher in the middle of a step.
    def _try_out(self) -> int:
        """The number of features."""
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
