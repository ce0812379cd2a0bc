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


def resize_by_products(pixels: Tensor, size: int) -> Tensor:
    """The levels that ``resize`` gives 8-bit images, as floats. ONNX's own resize is often off by one.

    It is exact unless a side shrinks more than fourfold. Then a few pixels in 10,000 are off by one.
    """
    levels = pixels.permute(0, 3, 1, 2).float()
    levels = (levels @ _resize_weights(levels.shape[3], size) + 0.5).floor()
    levels = (_resize_weights(levels.shape[2], size).T @ levels + 0.5).floor()
    return levels.permute(0, 2, 3, 1)


def _resize_weights(length: int, size: int) -> Tensor:
    """Triangular weights, length × size, rounded as torch rounds them: to the finest step that fits 15 bits."""
    sources, targets = (torch.arange(count, dtype=torch.float64) + 0.5 for count in (length, size))
    scale = (sources[-1] + 0.5) / size
    weights = (1 - (sources[:, None] - targets * scale).abs() / scale.clamp(min=1)).clamp(min=0)
    weights = weights / weights.sum(0)
    steps = 2.0 ** torch.arange(1, 23, dtype=torch.float64)
    finest = (steps * (weights.max() * steps + 0.5 < 2**15)).max()
    return ((weights * finest + 0.5).floor() / finest).float()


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
