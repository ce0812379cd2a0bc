"""Model inversion: what the methods share that synthesise images from a trained model."""

from collections.abc import Callable
from typing import Annotated, Any, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from can_flower.config import Count, Positive, Weight, Whole
from can_flower.data.images import Batch, ImageSet, crop_and_flip, normalisation
from can_flower.errors import InputError
from can_flower.models.classifier import Classifier, freeze
from can_flower.models.generator import GeneratorSettings
from can_flower.replay.prior import BatchNormPrior
from can_flower.training import seeds
from can_flower.training.loop import train
from strategies.continual import ContinualStrategy
from strategies.replay.buffers import BufferOptions, quantise


class Schedule(GeneratorSettings):
    """A generator's size, and how long and how fast it is trained."""

    warmup_rounds: Whole = 10
    """Rounds of synthesis whose images are thrown away. ``target`` keeps them, and starts its student after them."""
    rounds: Count = 40
    """Rounds of synthesis whose images join the pool."""
    steps: Count = 40
    """Adam steps in each round of synthesis."""
    lr: Positive = 2e-3
    """The generator's learning rate."""
    reference_steps: Whole = 50
    """Steps of the reference model, or student, after each round that follows the warm-up."""


class InversionOptions(BufferOptions):
    """Options of the BatchNorm prior."""

    bn_weight: Weight = 1
    """The weight of the BatchNorm prior."""
    bn_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The weight of earlier rounds in the prior's statistics."""


class AdversaryOptions(InversionOptions):
    """Options of a synthesis against a student, as in TARGET and LANDER."""

    label_weight: Weight = 0.5
    """The weight of cross-entropy in synthesis."""
    adversarial_weight: Weight = 1
    """The weight of the disagreement with the student."""
    student_temperature: Positive = 20
    """The student's distillation temperature."""


class Inversion:
    """Base of a synthesis: the frozen global model, its BatchNorm prior, and the channels-last batches kept so far."""

    def __init__(self, strategy: ContinualStrategy) -> None:
        model, settings, compute = strategy.model, strategy.settings, strategy.compute
        options = cast(InversionOptions, strategy.options)
        self.model, self.settings, self.compute = model, settings, compute
        self.bn_weight = options.bn_weight
        self.augmentation = settings.data.augmentation.model_copy(update={"brightness": 0})
        scale, self.black = (each.to(compute.device) for each in normalisation(settings.data))
        self.span = 255 * scale
        self.server = freeze(model, compute, fold=not options.bn_weight)
        self.prior = BatchNormPrior(self.server, options.bn_momentum) if options.bn_weight else None
        self.classes = len(model.head.bias)
        self.kept: list[Batch] = []
        seed = seeds.derive_seed(settings.seed, strategy.task.index, "synthesis")
        torch.manual_seed(seed)
        self.random = seeds.generator(compute.device, seed, "images")

    def new_student(self) -> Classifier:
        """Return an untrained model with all classes. A frozen backbone is copied, since no site has trained it."""
        student = self.compute.place(Classifier(self.settings))
        if self.settings.model.frozen:
            student.backbone.load_state_dict(self.model.backbone.state_dict())
        student.head.grow(self.classes)
        return student

    def adam(self, groups: list[dict[str, Any]], lr: float) -> torch.optim.Adam:
        """Return Adam with the momenta that are usual for generators."""
        fused = self.compute.training.fused or None
        return torch.optim.Adam(groups, lr, betas=(0.5, 0.999), fused=fused, capturable=self.compute.graphs)

    def shifted(self, images: Tensor) -> Tensor:
        """Crop and flip images at random. Black must be zero in them, since that is the padding."""
        return crop_and_flip(images, self.augmentation, self.random)

    def as_input(self, images: Tensor) -> Tensor:
        """Turn channels-last images into model input."""
        return images.permute(0, 3, 1, 2).contiguous(memory_format=self.compute.layout)

    def with_prior(self, loss: Tensor) -> Tensor:
        """Add L_BN of the server model's last forward pass."""
        return loss + self.bn_weight * self.prior.loss() if self.prior else loss

    def best_of(self, steps: int, step: Callable[[], tuple[Tensor, Tensor]]) -> Tensor:
        """Run a round of steps, each of which gives images and their loss, and return the images with the lowest."""
        best, lowest = step()
        for _ in range(steps - 1):
            images, loss = step()
            best = torch.where(loss < lowest, images, best)
            lowest = torch.minimum(loss, lowest)
        if self.prior:
            self.prior.end_round()
        return best

    def pool(self, *, newest_first: bool = True) -> ImageSet:
        """Return the kept batches in 8 bits. The newest are the best, and buffers are filled from the front."""
        images, labels = map(torch.cat, zip(*(self.kept[::-1] if newest_first else self.kept), strict=True))
        if not images.isfinite().all():
            raise InputError("Synthesis diverged. Start again with a lower training.lr or method.synthesis.lr.")
        return quantise(images, labels, self.compute)

    def teach(self, student: nn.Module, loss: Callable[[Batch], Tensor], steps: int, size: int, lr: float) -> None:
        """Train the student on augmented batches of this size from the pool so far."""
        pool = self.pool(newest_first=False)
        draws = torch.randint(len(pool), (steps, size), generator=self.random, device=self.compute.device)
        train(student, loss, (pool.augmented(each, self.augmentation, self.random) for each in draws), lr, self.compute)
