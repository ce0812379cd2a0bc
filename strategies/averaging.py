"""The weighted mean of models."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


def average(models: Sequence[Mapping[str, Tensor]], weights: Sequence[float]) -> dict[str, Tensor]:
    """Sum in the order given. Integer buffers, such as BatchNorm's step count, are rounded and keep their type."""
    shares = [weight / sum(weights) for weight in weights]
    mean = {}
    for name, first in models[0].items():
        whole = not first.is_floating_point()
        total = torch.zeros_like(first, dtype=torch.float64 if whole or first.itemsize == 8 else torch.float32)
        for model, share in zip(models, shares, strict=True):
            total.add_(model[name], alpha=share)
        mean[name] = total.round().to(first.dtype) if whole else total
    return mean
