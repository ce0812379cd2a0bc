"""Muon (Jordan et al., 2024): steps of equal length in every direction that a layer's gradient has."""

import math

import torch
from torch import Tensor, nn

MOMENTUM = 0.6
POLYNOMIAL = (3.4445, -4.775, 2.0315)
"""The coefficients of s, s³ and s⁵ in the published Newton-Schulz iteration."""
ITERATIONS = 3


def filters_of(model: nn.Module) -> list[Tensor]:
    """Return the trained weights of the convolutions without a bias. A BatchNorm follows, so their norm is free."""
    layers = (each for each in model.modules() if isinstance(each, nn.Conv2d) and each.bias is None)
    return [layer.weight for layer in layers if layer.weight.requires_grad]


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, whose larger singular values are all roughly 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, factor, matrix, beta=linear)
    return matrix


def step(weight: Tensor, gradient: Tensor, momentum: Tensor, lr: float, dtype: torch.dtype) -> None:
    """Bring the filters to a mean square norm of 1, and move them against the orthogonalised Nesterov momentum."""
    momentum.mul_(MOMENTUM).add_(gradient)
    ahead = gradient.add(momentum, alpha=MOMENTUM).permute(0, 2, 3, 1)  # In this order, channels-last is contiguous.
    direction = orthogonalised(ahead.flatten(1).to(dtype)).reshape(ahead.shape)
    weight.mul_(math.sqrt(len(weight)) / weight.norm())
    weight.sub_(direction.permute(0, 3, 1, 2), alpha=lr)
