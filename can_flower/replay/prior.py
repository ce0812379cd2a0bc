"""The BatchNorm prior: synthetic images should have the statistics that real ones left in the model."""

from functools import partial

import torch
from torch import Tensor, nn

from can_flower.training.channels import ObservedBatchNorm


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
        return sum((self.targets[layer] - each).norm(dim=1).sum() for layer, each in self.latest.items())

    def end_round(self) -> None:
        self.history = {layer: statistics.detach() for layer, statistics in self.latest.items()}
