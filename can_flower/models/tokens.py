"""The descriptor ``layers``: features from the tokens of several of a transformer's layers."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

LAYERS = 3
CENTRE_WEIGHT = 10
"""A token in the middle of the image counts so many times as much as one near its edge."""


def chosen_layers(depth: int) -> list[int]:
    """Return the indices of the layers that end each third of a transformer."""
    return sorted({-(-depth * part // LAYERS) - 1 for part in range(1, LAYERS + 1)})


def centre_weights(side: int) -> Tensor:
    """Return a weight for each token of a square grid, by rows. They add up to 1, and favour its central half."""
    margin = round(side / 4)
    weights = torch.ones(side, side)
    weights[margin : side - margin, margin : side - margin] = CENTRE_WEIGHT
    return weights.flatten() / weights.sum()


def token_features(pooled: Tensor, layers: Sequence[Tensor], side: int) -> list[Tensor]:
    """Return the pooled output, each layer's weighted mean of its image tokens, and the lower layers' class tokens.

    A layer is images × tokens × width. It ends with the side × side image tokens, and any class token is its first.
    """
    normalised = [functional.layer_norm(tokens.float(), tokens.shape[-1:]) for tokens in layers]
    weights = centre_weights(side).to(pooled.device)
    means = [(tokens[:, -(side**2) :] * weights[:, None]).sum(1) for tokens in normalised]
    class_tokens = [tokens[:, 0] for tokens in normalised[:-1] if tokens.shape[1] > side**2]
    return [pooled, *means, *class_tokens]
