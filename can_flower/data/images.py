"""Labelled images held as 8-bit tensors, the batches drawn from them, and their augmentation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.config import Augmentation, Preprocessing, Settings
from can_flower.messages import Bundle
from can_flower.training.compute import Compute
from can_flower.training.transfers import move

CHUNK_PIXELS = {"cpu": 2**17, "cuda": 2**23}
"""How much is transformed at once: what suits a CPU's cache, or keeps a GPU's launches few."""
INFERENCE_PIXELS = {"cpu": 2**23, "cuda": 2**21}
"""The most that a network sees at once, at the size to which it scales images."""
SMALLEST_INFERENCE = 8
"""With fewer images at once, a large network spends its time in reading its weights."""


class Batch(NamedTuple):
    """Images and their labels, on the device."""

    images: Tensor
    """Model input: images × 3 × height × width."""
    labels: Tensor


def normalisation(preprocessing: Preprocessing) -> tuple[Tensor, Tensor]:
    """Return the scale and offset by channel that turn 0..255 into model input."""
    mean, deviation = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
    return 1 / (255 * deviation), -mean / deviation


@dataclass(frozen=True)
class ImageSet:
    """A set of labelled images to draw batches from: ``pixels[rows]``, with model input ``pixels * scale + offset``.

    ``pixels`` (any × size × size × 3) is on the device, or else in main memory or a
    memory-mapped file, from which a chunk is read at a time. The other tensors are on the device.
    """

    pixels: Tensor
    rows: Tensor
    labels: Tensor
    scale: Tensor
    offset: Tensor
    compute: Compute
    groups: Tensor | None = None
    """A number for each image, which those of one group share. With ``None`` each image is a group of its own."""

    @classmethod
    def of(cls, pixels: Tensor, labels: Tensor, scale: Tensor, offset: Tensor, compute: Compute) -> Self:
        """Make a set of all these images, on the device."""
        pixels, labels, scale, offset = (move(each, compute.device) for each in (pixels, labels, scale, offset))
        return cls(pixels, torch.arange(len(labels), device=compute.device), labels, scale, offset, compute)

    @classmethod
    def unpack(cls, bundle: Bundle, compute: Compute) -> Self:
        """Make a set from a bundle that ``pack`` made."""
        return cls.of(**bundle.tensors(), compute=compute)

    def pack(self) -> Bundle:
        """Return the images as a bundle. It is for synthetic images, since real ones never leave a site."""
        pixels = self.read(slice(None))
        return Bundle.of({"pixels": pixels, "labels": self.labels, "scale": self.scale, "offset": self.offset})

    def __len__(self) -> int:
        return len(self.labels)

    def class_counts(self, classes: int) -> Tensor:
        """Count the images of each class, without ``bincount``, which waits for a GPU."""
        return self.labels.new_zeros(classes).index_add_(0, self.labels, torch.ones_like(self.labels))

    def subset(self, indices: Tensor | list[int]) -> Self:
        """Return the images at these positions, without copying their pixels."""
        chosen = move(torch.as_tensor(indices, dtype=torch.long), self.compute.device)
        groups = None if self.groups is None else self.groups[chosen]
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen], groups=groups)

    def joined(self, other: "ImageSet") -> Self:
        """Return a copy of these images followed by the other's, on this set's scale."""
        theirs = other.read(slice(None))
        if not torch.cat([other.scale, other.offset]).equal(torch.cat([self.scale, self.offset])):
            theirs = ((theirs * other.scale + other.offset - self.offset) / self.scale).round().clamp(0, 255).byte()
        pixels, labels = torch.cat([self.read(slice(None)), theirs]), torch.cat([self.labels, other.labels])
        return self.of(pixels, labels, self.scale, self.offset, self.compute)

    def draw(self, count: int, augmentation: Augmentation, generator: torch.Generator) -> Batch:
        """Draw an augmented batch at random, with replacement."""
        indices = torch.randint(len(self), (count,), generator=generator, device=self.compute.device)
        return self.augmented(indices, augmentation, generator)

    def read(self, indices: Tensor | slice) -> Tensor:
        """Return the 8-bit pixels of the images at these positions, on the device."""
        rows = self.rows[indices].to(self.pixels.device)
        return move(self.pixels.index_select(0, rows), self.compute.device)

    def as_input(self, pixels: Tensor) -> Tensor:
        """Normalise pixels, and lay them out as model input."""
        # Whole rows of pixels vectorise; three channels at a time do not.
        width = pixels.shape[2]
        inputs = torch.addcmul(self.offset.repeat(width), pixels.flatten(2).float(), self.scale.repeat(width))
        return inputs.view(pixels.shape).permute(0, 3, 1, 2).contiguous(memory_format=self.compute.layout)

    def inference_size(self, side: int = 0) -> int:
        """Return the batch size for inference by a network that scales images to this side.

        On a GPU, lowering ``training.batch_size`` lowers it too.
        """
        kind = self.compute.device.type
        most = min(1024, 8 * self.compute.training.batch_size) if kind == "cuda" else 1024
        wanted = max(SMALLEST_INFERENCE, self._chunk_size() // 4)
        return max(1, min(most, wanted, INFERENCE_PIXELS[kind] // max(side, self.pixels.shape[1]) ** 2))

    def in_order(self, side: int = 0) -> Iterator[Batch]:
        """Yield every image once, not augmented, in batches of ``inference_size``."""
        size = self.inference_size(side)
        for start in range(0, len(self), size):
            chunk = slice(start, start + size)
            yield Batch(self.as_input(self.read(chunk)), self.labels[chunk])

    def augmented(self, indices: Tensor, augmentation: Augmentation, generator: torch.Generator) -> Batch:
        """Return the images at these positions as one augmented batch."""
        pixels = crop_and_flip(self.read(indices), augmentation, generator)
        if augmentation.brightness:
            pixels = jitter_brightness(pixels, augmentation.brightness, generator)
        return Batch(self.as_input(pixels), self.labels[indices])

    def epoch(self, batch_size: int, augmentation: Augmentation, generator: torch.Generator) -> Iterator[Batch]:
        """Yield every image once, shuffled and augmented. A lone last image is doubled, for BatchNorm's sake.

        Where batches have fixed lengths, the first images come again to fill the last one.
        """
        order = torch.randperm(len(self), generator=generator, device=self.compute.device)
        last = len(self) % batch_size
        if last and (added := self.compute.batch_length(last, batch_size) - last):
            order = torch.cat([order, order[torch.arange(added, device=order.device) % len(self)]])
        elif last == 1:
            order = torch.cat([order, order[-1:]])
        for chunk in order.split(batch_size * max(1, self._chunk_size() // batch_size)):
            images, labels = self.augmented(chunk, augmentation, generator)
            yield from map(Batch, images.split(batch_size), labels.split(batch_size))

    def epochs(self, count: int, settings: Settings, generator: torch.Generator) -> Iterator[Batch]:
        """Yield so many epochs, with the run's batch size and augmentation."""
        for _ in range(count):
            yield from self.epoch(settings.training.batch_size, settings.data.augmentation, generator)

    def _chunk_size(self) -> int:
        return CHUNK_PIXELS[self.compute.device.type] // self.pixels.shape[1] ** 2


def crop_and_flip(images: Tensor, augmentation: Augmentation, generator: torch.Generator) -> Tensor:
    """Shift and flip each channels-last image at random, padded with zeros, in one differentiable gather."""
    count, size, _, channels = images.shape
    padding = augmentation.padding
    device = images.device
    side = size + 2 * padding
    corners = torch.randint(2 * padding + 1, (2, count, 1), generator=generator, device=device)
    if augmentation.shifted < 1:
        shifted = torch.rand(count, 1, generator=generator, device=device) < augmentation.shifted
        corners = corners.where(shifted, padding)
    top, left = corners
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
