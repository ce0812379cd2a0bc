"""Image transforms on whole batches, laid out as images × height × width × channels."""

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.config import Augmentation


def resize(pixels: Tensor, size: int) -> Tensor:
    """Stretch or shrink to a square, bilinear with antialiasing. Nothing is cropped."""
    if pixels.shape[1:3] == (size, size):
        return pixels
    resized = functional.interpolate(pixels.permute(0, 3, 1, 2), (size, size), mode="bilinear", antialias=True)
    return resized.permute(0, 2, 3, 1).contiguous()


def crop_and_flip(images: Tensor, augmentation: Augmentation, generator: torch.Generator) -> Tensor:
    """Give each image its own shift, padded with zeros, and its own flip, in one differentiable gather."""
    count, size, _, channels = images.shape
    padding, device = augmentation.padding, images.device
    side = size + 2 * padding
    top, left = torch.randint(2 * padding + 1, (2, count, 1), generator=generator, device=device)
    rows = columns = torch.arange(size, device=device)
    if augmentation.flip:
        flipped = torch.rand(count, 1, generator=generator, device=device) < 0.5
        columns = torch.where(flipped, size - 1 - columns, columns)
    rows = (torch.arange(count, device=device)[:, None] * side + top + rows) * side
    index = rows[:, :, None] + (left + columns)[:, None, :]
    padded = functional.pad(images, (0, 0, padding, padding, padding, padding))
    return padded.reshape(-1, channels).index_select(0, index.flatten()).view(images.shape)


def jitter_brightness(pixels: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    """Scale each image, 0 to 255, by its own factor within 1 ± ``strength``."""
    factors = torch.empty(len(pixels), 1, 1, 1, device=pixels.device)
    factors.uniform_(1 - strength, 1 + strength, generator=generator)
    return pixels.float().mul_(factors).clamp_(max=255)
