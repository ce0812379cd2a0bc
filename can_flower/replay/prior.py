"""The BatchNorm prior: synthetic images should have the statistics that real ones left in the model."""

import torch
from torch import Tensor, nn

from can_flower.internals import ChannelStatistics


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
                layer.register_forward_pre_hook(self._observe)

    def _observe(self, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        statistics = ChannelStatistics.apply(inputs[0])
        if layer in self.history:
            statistics = statistics.lerp(self.history[layer], self.momentum)
        self.latest[layer] = statistics

    def loss(self) -> Tensor | float:
        return sum((self.targets[layer] - each).norm(dim=1).sum() for layer, each in self.latest.items())

    def end_round(self) -> None:
        self.history = {layer: statistics.detach() for layer, statistics in self.latest.items()}
