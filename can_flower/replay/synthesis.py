"""Expert-driven synthesis of replay images (CAN, Eqs. 1 and 3 to 5)."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.compute import Compute
from can_flower.config import Positive, Settings, Share, Weight
from can_flower.console import track
from can_flower.data.images import Batch, ImageSet
from can_flower.models.classifier import Classifier, freeze
from can_flower.models.generator import CODE_LENGTH, Generator
from can_flower.replay.inversion import Inversion, PriorOptions, Schedule
from can_flower.replay.losses import gap_loss, navigation_loss, synthesis_loss
from can_flower.training import train


class SynthesisSettings(Schedule):
    code_scale: Weight = 0.2
    code_lr: Positive = 0.1


class SynthesisOptions(PriorOptions):
    synthesis: SynthesisSettings = SynthesisSettings()
    gap_weight: Share = 0.67


class Synthesis(Inversion):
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
        super().__init__(model, options, settings, compute, seed)
        self.options, self.schedule, self.experts = options, options.synthesis, experts
        self.generator = compute.place(
            Generator(settings.data.image_size, self.schedule.width, self.schedule.doublings)
        )
        self.codes = torch.randn(len(experts), CODE_LENGTH).to(compute.device)
        self.reference = self.new_student()
        self.frozen_reference: Classifier | None = None

    def run(self) -> ImageSet:
        schedule = self.schedule
        for index in track(range(schedule.warmup_rounds + schedule.rounds), "Synthesis"):
            batch = Batch(*self.generate(index))
            if index < schedule.warmup_rounds:
                continue
            self.kept.append(batch)
            if self.options.gap_weight and schedule.reference_steps and len(self.kept) < schedule.rounds:
                self._train_reference()
        return self.pool()

    def generate(self, index: int) -> tuple[Tensor, Tensor]:
        """Optimise the generator and one batch of codes; return the last images and their labels."""
        labels, spans = self.labels_of(index)
        noise = torch.randn(len(labels), CODE_LENGTH, generator=self.random, device=self.compute.device)
        codes = (self.schedule.code_scale * self.codes[labels] + noise).requires_grad_()
        parameters: list[dict[str, Any]] = [
            {"params": self.generator.parameters()},
            {"params": [codes], "lr": self.schedule.code_lr},
        ]
        optimiser = self.adam(parameters, self.schedule.lr)
        for _ in range(self.schedule.steps):
            with self.compute.autocast():
                images = self.generator(codes).float().permute(0, 2, 3, 1)
                loss = self.loss(self.as_input(self.shifted(images - self.black) + self.black), labels, spans)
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
        return self.with_prior(synthesis_loss(navigation_loss(torch.cat(guided), labels), gap, self.options.gap_weight))

    def labels_of(self, index: int) -> tuple[Tensor, list[tuple[nn.Module | None, int]]]:
        """The next classes in turn, sorted so that each expert's rows are one span."""
        size = self.schedule.batch_size
        labels = [(index * size + row) % len(self.experts) for row in range(size)]
        rank = {expert: position for position, expert in enumerate(dict.fromkeys(self.experts))}
        labels.sort(key=lambda label: rank[self.experts[label]])
        spans = groupby(self.experts[label] for label in labels)
        return torch.tensor(labels, device=self.compute.device), [(each, len(list(rows))) for each, rows in spans]

    def _train_reference(self) -> None:
        """The reference model Π sees nothing but the pool."""
        train(
            self.reference,
            lambda batch: functional.cross_entropy(self.reference(batch.images), batch.labels),
            self.draws(self.schedule.reference_steps, self.compute.training.batch_size),
            self.compute.training.lr,
            self.compute,
        )
        self.frozen_reference = freeze(self.reference, self.compute)
