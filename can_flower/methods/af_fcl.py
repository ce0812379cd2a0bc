"""AF-FCL's class-conditional normalising flow, from features to a standard normal latent."""

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from can_flower.config import Count, Fixed, Section

BLOCKS = 4
LABEL_SCALE = 2
"""The deviation of a label's first code. From much smaller ones, the mean of the sites' flows ignores the label."""


class FlowOptions(Section):
    flow_width: Fixed[Count] = 512
    """The width of the flow's conditioners."""


class Coupling(nn.Module):
    """An affine coupling layer: one half of the permuted dimensions and the label scale and shift the other half."""

    order: Tensor

    def __init__(self, order: Tensor, width: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("order", order, persistent=False)
        self.halves = [len(order) // 2, len(order) - len(order) // 2]
        self.first = nn.Linear(self.halves[0], width)
        self.last = nn.Linear(width, 2 * self.halves[1])
        self.by_class = nn.Parameter(LABEL_SCALE * torch.randn(classes, width))
        blocks = ((nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)) for _ in range(2))
        self.residuals = nn.ModuleList(nn.Sequential(*layers) for layers in blocks)

    def forward(self, values: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the transformed values, and the log of the Jacobian's determinant."""
        kept, changed = values[:, self.order].split(self.halves, dim=1)
        scale, shift = self._affine(kept, labels)
        return torch.cat([kept, changed * scale + shift], dim=1), scale.log().sum(1)

    def inverse(self, values: Tensor, labels: Tensor) -> Tensor:
        kept, changed = values.split(self.halves, dim=1)
        scale, shift = self._affine(kept, labels)
        return torch.cat([kept, (changed - shift) / scale], dim=1)[:, self.order.argsort()]

    def _affine(self, kept: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale, which is positive, and the shift."""
        hidden = self.first(kept) + self.by_class[labels]
        for residual in self.residuals:
            hidden = hidden + residual(hidden)
        raw, shift = self.last(hidden).chunk(2, dim=1)
        return (raw + 2).sigmoid() + 1e-3, shift


class Flow(nn.Module):
    """A stack of coupling layers."""

    def __init__(self, dimensions: int, width: int, classes: int) -> None:
        super().__init__()
        self.dimensions = dimensions
        # NumPy never changes this generator, so every site has the same permutations.
        random = np.random.RandomState(0)
        backwards = np.arange(dimensions)[::-1]
        orders = [backwards.copy() if block < 2 else random.permutation(dimensions) for block in range(BLOCKS)]
        self.blocks = nn.ModuleList(Coupling(torch.from_numpy(order), width, classes) for order in orders)

    def forward(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latents, and the log-likelihood of the features given their labels."""
        total = features.new_full((len(features),), -self.dimensions / 2 * math.log(2 * math.pi))
        for block in self.blocks:
            features, log_determinant = block(features, labels)
            total = total + log_determinant
        return features, total - features.square().sum(1) / 2

    def inverse(self, latents: Tensor, labels: Tensor) -> Tensor:
        """Return the features that have these latents."""
        for block in reversed(self.blocks):
            latents = cast(Coupling, block).inverse(latents, labels)
        return latents
