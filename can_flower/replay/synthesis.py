"""Expert-driven synthesis of replay images (CAN, Eqs. 1 and 3 to 5)."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from can_flower import seeds
from can_flower.compute import Compute
from can_flower.config import Count, Positive, Section, Settings, Share, Weight, Whole
from can_flower.console import track
from can_flower.data.augment import crop_and_flip
from can_flower.data.images import ImageSet, normalisation
from can_flower.errors import FederationError
from can_flower.models.classifier import Classifier, freeze
from can_flower.models.generator import CODE_LENGTH, Generator
from can_flower.replay.losses import gap_loss, navigation_loss, synthesis_loss
from can_flower.replay.prior import BatchNormPrior
from can_flower.training import train


class SynthesisSettings(Section):
    width: Annotated[int, Field(ge=2)] = 128
    warmup_rounds: Whole = 10
    rounds: Count = 40
    steps: Count = 40
    batch_size: Annotated[int, Field(ge=2)] = 256
    lr: Positive = 2e-3
    code_scale: Weight = 0.2
    code_lr: Positive = 0.1
    reference_steps: Whole = 50


class SynthesisOptions(Section):
    synthesis: SynthesisSettings = SynthesisSettings()
    gap_weight: Share = 0.67
    bn_weight: Weight = 1
    bn_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9


def quantise(images: Tensor, labels: Tensor, compute: Compute) -> ImageSet:
    """Store model input, channels last, in 8 bits that span each channel's own range."""
    low, high = images.flatten(0, 2).aminmax(dim=0)
    scale = ((high - low) / 255).clamp(min=1e-8)
    return ImageSet.of(((images - low) / scale).round().to(torch.uint8), labels, scale, low, compute)


class Synthesis:
    """One generator's life: from a task's final models to a pool of labelled images.

    ``experts[label]`` is that class's frozen expert, or ``None`` where the global model guides.
    """

    def __init__(
        self,
        model: Classifier,
        experts: Sequence[Classifier | None],
        options: SynthesisOptions,
        settings: Settings,
        compute: Compute,
        seed: int,
    ) -> None:
        self.options, self.schedule, self.compute, self.experts = options, options.synthesis, compute, experts
        self.augmentation = settings.data.augmentation.model_copy(update={"brightness": 0})
        self.black = normalisation(settings.data)[1].to(compute.device)
        self.server = freeze(model, compute, fold=not options.bn_weight)
        self.prior = BatchNormPrior(self.server, options.bn_momentum) if options.bn_weight else None
        torch.manual_seed(seed)
        self.random = seeds.generator(compute.device, seed, "images")
        self.generator = compute.place(Generator(settings.data.image_size, self.schedule.width))
        self.codes = torch.randn(len(experts), CODE_LENGTH).to(compute.device)
        self.reference = compute.place(Classifier(settings))
        if settings.model.frozen:  # A frozen backbone has learnt nothing from any site's images.
            self.reference.backbone.load_state_dict(model.backbone.state_dict())
        self.reference.head.grow(len(experts))
        self.frozen_reference: Classifier | None = None

    def run(self) -> ImageSet:
        schedule, images, labels = self.schedule, [], []
        for index in track(range(schedule.warmup_rounds + schedule.rounds), "Synthesis"):
            batch_images, batch_labels = self.generate(index)
            if index < schedule.warmup_rounds:
                continue
            images.append(batch_images)
            labels.append(batch_labels)
            if self.options.gap_weight and schedule.reference_steps and len(images) < schedule.rounds:
                self._train_reference(quantise(torch.cat(images), torch.cat(labels), self.compute))
        if not all(batch.isfinite().all() for batch in images):
            raise FederationError("Synthesis diverged. Lower training.lr or method.synthesis.lr.")
        # Later rounds come first: buffers are filled from the front, and the generator improves.
        return quantise(torch.cat(images[::-1]), torch.cat(labels[::-1]), self.compute)

    def generate(self, index: int) -> tuple[Tensor, Tensor]:
        """Optimise the generator and one batch of codes; return the last images and their labels."""
        labels, spans = self.labels_of(index)
        noise = torch.randn(len(labels), CODE_LENGTH, generator=self.random, device=self.compute.device)
        codes = (self.schedule.code_scale * self.codes[labels] + noise).requires_grad_()
        parameters: list[dict[str, Any]] = [
            {"params": self.generator.parameters()},
            {"params": [codes], "lr": self.schedule.code_lr},
        ]
        fused = self.compute.training.fused or None
        optimiser = torch.optim.Adam(parameters, self.schedule.lr, betas=(0.5, 0.999), fused=fused)
        for _ in range(self.schedule.steps):
            with self.compute.autocast():
                images = self.generator(codes).float().permute(0, 2, 3, 1)
                shifted = crop_and_flip(images - self.black, self.augmentation, self.random) + self.black
                inputs = shifted.permute(0, 3, 1, 2).contiguous(memory_format=self.compute.layout)
                loss = self.loss(inputs, labels, spans)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        if self.prior:
            self.prior.end_round()
        return images.detach(), labels

    def loss(self, images: Tensor, labels: Tensor, spans: list[tuple[nn.Module | None, int]]) -> Tensor:
        sizes = [size for _, size in spans]
        server_logits = self.server(images)
        guided = [
            logits if expert is None else expert(rows)
            for (expert, _), rows, logits in zip(spans, images.split(sizes), server_logits.split(sizes), strict=True)
        ]
        gap = gap_loss(self.frozen_reference(images), server_logits, labels) if self.frozen_reference else 0.0
        loss = synthesis_loss(navigation_loss(torch.cat(guided), labels), gap, self.options.gap_weight)
        return loss + self.options.bn_weight * self.prior.loss() if self.prior else loss

    def labels_of(self, index: int) -> tuple[Tensor, list[tuple[nn.Module | None, int]]]:
        """The next classes in turn, sorted so that each expert's rows are one span."""
        size = self.schedule.batch_size
        labels = [(index * size + row) % len(self.experts) for row in range(size)]
        rank = {expert: position for position, expert in enumerate(dict.fromkeys(self.experts))}
        labels.sort(key=lambda label: rank[self.experts[label]])
        spans = groupby(self.experts[label] for label in labels)
        return torch.tensor(labels, device=self.compute.device), [(each, len(list(rows))) for each, rows in spans]

    def _train_reference(self, pool: ImageSet) -> None:
        """The reference model Π sees nothing but the pool."""
        shape = (self.schedule.reference_steps, self.compute.training.batch_size)
        draws = torch.randint(len(pool), shape, generator=self.random, device=self.compute.device)
        train(
            self.reference,
            lambda batch: functional.cross_entropy(self.reference(batch.images), batch.labels),
            (pool.augmented(indices, self.augmentation, self.random) for indices in draws),
            self.compute.training.lr,
            self.compute,
        )
        self.frozen_reference = freeze(self.reference, self.compute)
