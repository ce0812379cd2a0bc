"""BatchNorm's own kernel, for the statistics of feature maps."""

from typing import Any

import torch
from torch import Tensor


class ObservedBatchNorm(torch.autograd.Function):
    """A frozen BatchNorm's ``maps * scale + shift``, and each channel's mean and biased variance before it, stacked.

    Both gradients reach the maps in two passes. docs/performance.md has the gain over ``var_mean``.
    """

    @staticmethod
    def forward(context: Any, maps: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(maps.float(), None, None, 0.0)
        context.save_for_backward(maps, mean, scale)
        return _affine(maps, scale, shift), torch.stack([mean, variance])

    @staticmethod
    def backward(context: Any, of_output: Tensor, of_statistics: Tensor) -> tuple[Tensor, None, None]:
        maps, mean, scale = context.saved_tensors
        share = maps.shape[1] / maps.numel()
        slope = 2 * share * of_statistics[1]
        gradient = _affine(maps, slope, share * of_statistics[0] - slope * mean)
        return gradient.addcmul_(of_output, scale.view(1, -1, 1, 1)), None, None


def _affine(maps: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift.view(1, -1, 1, 1), maps, scale.view(1, -1, 1, 1), out=torch.empty_like(maps))
