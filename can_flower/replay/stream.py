"""An endless stream of replay images with the teacher's outputs for them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from can_flower.config import Augmentation
from can_flower.data.augment import crop_and_flip
from can_flower.data.images import ImageSet
from can_flower.models.classifier import Classifier


class Replayed(NamedTuple):
    images: Tensor
    labels: Tensor
    teacher_features: Tensor


@dataclass(frozen=True)
class Views:
    """A fixed number of augmented copies of a buffer, on which the teacher has already run."""

    images: ImageSet
    teacher_features: Tensor

    @classmethod
    @torch.no_grad()
    def of(
        cls, buffer: ImageSet, teacher: Classifier, count: int, augmentation: Augmentation, random: torch.Generator
    ) -> Self:
        pixels = torch.cat([crop_and_flip(buffer.read(slice(None)), augmentation, random) for _ in range(count)])
        images = ImageSet.of(pixels, buffer.labels.repeat(count), buffer.scale, buffer.offset, buffer.compute)
        with buffer.compute.autocast():
            return cls(images, torch.cat([teacher.backbone(batch.images) for batch in images.in_order()]))


class ReplayStream:
    """Shuffled passes over a buffer: over its stored views if there are any, or else augmented afresh."""

    def __init__(
        self,
        buffer: ImageSet,
        teacher: Classifier,
        views: Views | None,
        augmentation: Augmentation,
        random: torch.Generator,
    ) -> None:
        self.images = views.images if views else buffer
        self.teacher, self.views, self.random = teacher, views, random
        self.augmentation = augmentation.model_copy(update={"brightness": 0})
        self.queue = buffer.rows[:0]

    def take(self, count: int) -> Replayed:
        while len(self.queue) < count:
            order = torch.randperm(len(self.images), generator=self.random, device=self.queue.device)
            self.queue = torch.cat([self.queue, order])
        indices, self.queue = self.queue[:count], self.queue[count:]
        if self.views:
            images = self.images.as_input(self.images.read(indices))
            return Replayed(images, self.images.labels[indices], self.views.teacher_features[indices])
        images, labels = self.images.augmented(indices, self.augmentation, self.random)
        return Replayed(images, labels, self.teacher.backbone(images))
