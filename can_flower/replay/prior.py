"""The BatchNorm prior: synthetic images should have the statistics that real ones left in the model."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class BatchNormPrior:
    """L_BN of TARGET and LANDER, measured on the last forward pass of a frozen model.

    With ``momentum``, a batch's statistics are blended with those of earlier rounds,
    so the pool as a whole has to match, not each batch.
    """

    def __init__(self, model: nn.Module, momentum: float) -> None:
        self.momentum = momentum
        self.latest: dict[nn.Module, Tensor] = {}
        self.history: dict[nn.Module, Tensor] = {}
        self.targets: dict[nn.Module, Tensor] = {}
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d) and layer.running_mean is not None:
                assert layer.running_var is not None
                self.targets[layer] = torch.stack([layer.running_mean, layer.running_var])
                with torch.no_grad():
                    scale = (layer.running_var + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
                    shift = (layer.bias if layer.affine else 0) - scale * layer.running_mean
                layer.forward = partial(self._observe, layer, scale, shift)  # type: ignore[method-assign]

    def _observe(self, layer: nn.Module, scale: Tensor, shift: Tensor, maps: Tensor) -> Tensor:
        output, statistics = ObservedBatchNorm.apply(maps, scale, shift)
        if layer in self.history:
            statistics = statistics.lerp(self.history[layer], self.momentum)
        self.latest[layer] = statistics
        return output if type(layer) is nn.BatchNorm2d else type(layer).forward(layer, maps)  # timm's also activate.

    def loss(self) -> Tensor | float:
        """Return the distance of the last batch's statistics from the model's running ones, summed over layers."""
        return sum((self.targets[layer] - each).norm(dim=1).sum() for layer, each in self.latest.items())

    def end_round(self) -> None:
        """Keep the last batch's statistics, to blend into those of the next round."""
        self.history = {layer: statistics.detach() for layer, statistics in self.latest.items()}


class ObservedBatchNorm(torch.autograd.Function):
    """A frozen BatchNorm's ``maps * scale + shift``, and each channel's mean and biased variance before it, stacked.

    Both gradients reach the maps in two passes. docs/results.md has the gain over ``var_mean``.
    """

    @staticmethod
    def forward(context: Any, maps: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(maps.float(), None, None, 0.0)
        context.save_for_backward(maps, mean, scale)
        return _affine(maps, scale, shift), torch.stack([mean, variance])

    @staticmethod
    def backward(context: Any, of_output: Tensor, of_statistics: Tensor) -> tuple[Tensor, None, None]:
        maps, mean, scale = context.saved_tensors
        per_value = maps.shape[1] / maps.numel()  # Each value's weight in its channel's mean.
        slope = 2 * per_value * of_statistics[1]
        gradient = _affine(maps, slope, per_value * of_statistics[0] - slope * mean)
        return gradient.addcmul_(of_output, scale.view(1, -1, 1, 1)), None, None


def _affine(maps: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift.view(1, -1, 1, 1), maps, scale.view(1, -1, 1, 1), out=torch.empty_like(maps))
