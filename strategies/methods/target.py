"""TARGET (Zhang et al., ICCV 2023) on the server: a meta-learnt generator inverts the global model."""

import copy
import math
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.config import Count, Positive, Weight, Whole
from can_flower.console import track
from can_flower.data.images import Batch, ImageSet
from can_flower.messages import Payload
from can_flower.models.classifier import Classifier, freeze
from can_flower.models.generator import CODE_LENGTH, Decoder
from can_flower.replay.losses import adversarial_loss, distillation_loss
from strategies.continual import ContinualStrategy
from strategies.replay.buffers import Buffers
from strategies.replay.inversion import AdversaryOptions, Inversion, Schedule

STUDENT_LR = 0.2
STUDENT_FINAL_LR = 2e-4
STUDENT_COSINE_ROUNDS = 200


class TargetSchedule(Schedule):
    warmup_rounds: Whole = 20
    rounds: Count = 10
    steps: Count = 10
    reference_steps: Whole = 400
    code_lr: Positive = 0.01
    """The learning rate of the generator's inputs."""
    meta_lr: Positive = 0.02
    """The rate at which the generator follows its adapted clone."""
    meta_update: Literal["gradients", "reptile"] = "gradients"
    """How the generator follows its clone: by ``gradients``, or by ``reptile``."""


class TargetOptions(AdversaryOptions):
    synthesis: TargetSchedule = TargetSchedule()
    buffer_size: Count = 2560
    bn_weight: Weight = 10


class TargetSynthesis(Inversion):
    """Makes a pool of each round's best batch. The student and L_adv start only after the warm-up rounds."""

    def __init__(self, strategy: "TargetStrategy") -> None:
        super().__init__(strategy)
        self.options = strategy.options
        self.schedule = strategy.options.synthesis
        self.generator = self.compute.place(Decoder(self.settings.data.image_size, self.schedule))
        self.meta_optimiser = self.adam([{"params": self.generator.parameters()}], self.schedule.meta_lr)
        self.student = self.new_student()
        for layer in self.student.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.weight.requires_grad:
                nn.init.xavier_normal_(layer.weight)

    def run(self) -> ImageSet:
        schedule = self.schedule
        for index in track(range(schedule.rounds), "Synthesis"):
            against_student = index >= schedule.warmup_rounds and self.options.adversarial_weight > 0
            self.kept.append(self.generate(freeze(self.student, self.compute) if against_student else None))
            if against_student and index + 1 < schedule.rounds:
                self._train_student(index - schedule.warmup_rounds)
        return self.pool()

    def generate(self, student: Classifier | None) -> Batch:
        """Adapt a clone of the generator to one batch of noise, and move the generator the way that the clone went."""
        schedule = self.schedule
        device = self.compute.device
        labels = torch.randint(self.classes, (schedule.batch_size,), generator=self.random, device=device)
        noise = torch.randn(len(labels), CODE_LENGTH, generator=self.random, device=device).requires_grad_()
        clone = copy.deepcopy(self.generator)
        groups: list[dict[str, Any]] = [{"params": clone.parameters()}, {"params": [noise], "lr": schedule.code_lr}]
        optimiser = self.adam(groups, schedule.lr)
        pairs = list(zip(self.generator.parameters(), clone.parameters(), strict=True))
        sums = [torch.zeros_like(own) for own, _ in pairs]

        def step() -> tuple[Tensor, Tensor]:
            with self.compute.autocast():
                above_black = clone(noise).float().sigmoid().permute(0, 2, 3, 1) * self.span
                loss = self.loss(self.as_input(self.shifted(above_black) + self.black), labels, student)
            optimiser.zero_grad()
            loss.backward()
            for total, (_, adapted) in zip(sums, pairs, strict=True):
                total += adapted.grad  # type: ignore[arg-type]
            optimiser.step()
            return above_black.detach() + self.black, loss.detach()

        images = self.best_of(schedule.steps, step)
        for total, (own, adapted) in zip(sums, pairs, strict=True):
            own.grad = (own - adapted).detach() if schedule.meta_update == "reptile" else total
        self.meta_optimiser.step()
        return Batch(images, labels)

    def loss(self, images: Tensor, labels: Tensor, student: Classifier | None) -> Tensor:
        """Return the generator's loss: cross-entropy and prior, and L_adv if there is a student."""
        logits = self.server(images)
        loss = self.with_prior(self.options.label_weight * functional.cross_entropy(logits, labels))
        return loss + self.options.adversarial_weight * adversarial_loss(logits, student(images)) if student else loss

    def _train_student(self, finished: int) -> None:
        """Distil the global model into the student, at a rate that decays with the rounds that it has finished."""
        teacher = freeze(self.model, self.compute)
        temperature = self.options.student_temperature
        cosine = (1 + math.cos(math.pi * min(1, finished / STUDENT_COSINE_ROUNDS))) / 2
        lr = STUDENT_FINAL_LR + (STUDENT_LR - STUDENT_FINAL_LR) * cosine

        def loss(batch: Batch) -> Tensor:
            return distillation_loss(self.student(batch.images), teacher(batch.images), temperature)

        self.teach(self.student, loss, self.schedule.reference_steps, self.schedule.batch_size, lr)


class TargetStrategy(ContinualStrategy):
    Options = TargetOptions
    buffers = cached_property(Buffers)

    def payload(self, site: str) -> Payload:
        return self.buffers.payload()

    def after_task(self) -> None:
        self.buffers.renew(TargetSynthesis(self).run())
