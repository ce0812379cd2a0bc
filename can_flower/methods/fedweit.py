"""FedWeIT's exchanges, and which of a model's weights it decomposes."""

import torch
from torch import Tensor

from can_flower.messages.exchange import Exchange, Expected, Layout, Reveals
from can_flower.messages.training import Train
from can_flower.models.classifier import Classifier


class FedweitRound(Train):
    """A round's weights, and which channels of each layer the site sends. The others are zeros."""

    may_be_late = False

    shapes: dict[str, tuple[int, ...]]

    def layout(self) -> Layout:
        return {name: Expected(shape[:1], torch.uint8, 0, 1) for name, shape in self.shapes.items()}


class Adaptives(Exchange):
    """The site's sparse weights for the task, in these layers."""

    name = "end"
    combine = None
    reveals = Reveals.WEIGHTS

    shapes: dict[str, tuple[int, ...]]

    def layout(self) -> Layout:
        return {name: Expected(shape, torch.float32) for name, shape in self.shapes.items()}


def body_shapes(model: Classifier) -> dict[str, tuple[int, ...]]:
    return {name: tuple(each.shape) for name, each in body_weights(model).items()}


def body_weights(model: Classifier) -> dict[str, Tensor]:
    """Return the weights that are decomposed: the backbone's matrices and kernels. Each task has its own rest."""
    return {name: each for name, each in model.named_parameters() if name.startswith("backbone.") and each.ndim > 1}


def by_channel(values: Tensor, like: Tensor) -> Tensor:
    """Reshape one value for each output channel so that it broadcasts over a layer's weight."""
    return values.view(-1, *[1] * (like.ndim - 1))
