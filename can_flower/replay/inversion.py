"""What the ways of turning a trained model into a pool of images have in common."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from can_flower import seeds
from can_flower.compute import Compute
from can_flower.config import Count, Positive, Section, Settings, Weight, Whole
from can_flower.data.augment import crop_and_flip
from can_flower.data.images import Batch, ImageSet, normalisation
from can_flower.errors import FederationError
from can_flower.models.classifier import Classifier, freeze
from can_flower.replay.prior import BatchNormPrior


class GeneratorSettings(Section):
    width: Annotated[int, Field(ge=2)] = 128
    doublings: Annotated[int, Field(ge=1, le=6)] = 2
    batch_size: Annotated[int, Field(ge=2)] = 256


class Schedule(GeneratorSettings):
    warmup_rounds: Whole = 10
    rounds: Count = 40
    steps: Count = 40
    lr: Positive = 2e-3
    reference_steps: Whole = 50


class PriorOptions(Section):
    bn_weight: Weight = 1
    bn_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9


def quantise(images: Tensor, labels: Tensor, compute: Compute) -> ImageSet:
    """Store model input, channels last, in 8 bits that span each channel's own range."""
    low, high = images.flatten(0, 2).aminmax(dim=0)
    scale = ((high - low) / 255).clamp(min=1e-8)
    return ImageSet.of(((images - low) / scale).round().to(torch.uint8), labels, scale, low, compute)


class Inversion:
    """The frozen global model, its BatchNorm prior and the batches kept so far. Images are channels last."""

    def __init__(
        self, model: Classifier, options: PriorOptions, settings: Settings, compute: Compute, seed: int
    ) -> None:
        self.settings, self.compute, self.bn_weight = settings, compute, options.bn_weight
        self.augmentation = settings.data.augmentation.model_copy(update={"brightness": 0})
        scale, self.black = (each.to(compute.device) for each in normalisation(settings.data))
        self.span = 255 * scale
        self.server = freeze(model, compute, fold=not options.bn_weight)
        self.prior = BatchNormPrior(self.server, options.bn_momentum) if options.bn_weight else None
        self.classes, self.model = len(model.head.bias), model
        self.kept: list[Batch] = []
        torch.manual_seed(seed)
        self.random = seeds.generator(compute.device, seed, "images")

    def new_student(self) -> Classifier:
        """A model that has learnt nothing from any site's images, which a frozen backbone has not."""
        student = self.compute.place(Classifier(self.settings))
        if self.settings.model.frozen:
            student.backbone.load_state_dict(self.model.backbone.state_dict())
        student.head.grow(self.classes)
        return student

    def adam(self, groups: list[dict[str, Any]], lr: float) -> torch.optim.Adam:
        return torch.optim.Adam(groups, lr, betas=(0.5, 0.999), fused=self.compute.training.fused or None)

    def shifted(self, lit: Tensor) -> Tensor:
        """Crop and flip images whose black is zero."""
        return crop_and_flip(lit, self.augmentation, self.random)

    def as_input(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2).contiguous(memory_format=self.compute.layout)

    def with_prior(self, loss: Tensor) -> Tensor:
        """Add L_BN of the server model's last forward pass."""
        return loss + self.bn_weight * self.prior.loss() if self.prior else loss

    def best_of(self, steps: int, step: Callable[[], tuple[Tensor, Tensor]]) -> Tensor:
        """A round: call ``step``, which gives images and their loss, and return the images with the lowest."""
        best, lowest = step()
        for _ in range(steps - 1):
            images, loss = step()
            best, lowest = torch.where(loss < lowest, images, best), torch.minimum(loss, lowest)
        if self.prior:
            self.prior.end_round()
        return best

    def pool(self, *, newest_first: bool = True) -> ImageSet:
        """The kept batches. Buffers are filled from the front, and the generator improves."""
        images, labels = map(torch.cat, zip(*(self.kept[::-1] if newest_first else self.kept), strict=True))
        if not images.isfinite().all():
            raise FederationError("Synthesis diverged. Lower training.lr or method.synthesis.lr.")
        return quantise(images, labels, self.compute)

    def draws(self, steps: int, batch_size: int) -> Iterator[Batch]:
        """Augmented batches from the pool so far."""
        pool = self.pool(newest_first=False)
        for indices in torch.randint(len(pool), (steps, batch_size), generator=self.random, device=self.compute.device):
            yield pool.augmented(indices, self.augmentation, self.random)
