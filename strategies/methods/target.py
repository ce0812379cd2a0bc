"""TARGET (Zhang et al., ICCV 2023) on the server: a meta-learnt generator inverts the global model."""

import copy
import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.compute import Compute
from can_flower.config import Count, Positive, Settings, Weight, Whole
from can_flower.console import track
from can_flower.data.images import Batch, ImageSet
from can_flower.models.classifier import Classifier, freeze
from can_flower.models.generator import CODE_LENGTH, Decoder
from can_flower.replay.inversion import Inversion, PriorOptions, Schedule
from can_flower.replay.losses import adversarial_loss, distillation_loss
from can_flower.training import train
from strategies.parts.replay import ReplayStrategy

STUDENT_LR, STUDENT_FINAL_LR, STUDENT_COSINE_ROUNDS = 0.2, 2e-4, 200


class TargetSchedule(Schedule):
    warmup_rounds: Whole = 20
    rounds: Count = 10
    steps: Count = 10
    reference_steps: Whole = 400
    code_lr: Positive = 0.01
    meta_lr: Positive = 0.02
    meta_update: Literal["gradients", "reptile"] = "gradients"


class TargetOptions(ReplayStrategy.Options, PriorOptions):
    synthesis: TargetSchedule = TargetSchedule()
    buffer_size: Count = 2560
    bn_weight: Weight = 10
    label_weight: Weight = 0.5
    adversarial_weight: Weight = 1
    student_temperature: Positive = 20


class TargetSynthesis(Inversion):
    """Every round's best batch joins the pool. The student and L_adv start after the warm-up, if it ever ends."""

    def __init__(
        self, model: Classifier, options: TargetOptions, settings: Settings, compute: Compute, seed: int
    ) -> None:
        super().__init__(model, options, settings, compute, seed)
        self.options, self.schedule = options, options.synthesis
        self.generator = compute.place(Decoder(settings.data.image_size, self.schedule.width, self.schedule.doublings))
        self.meta_optimiser = self.adam([{"params": self.generator.parameters()}], self.schedule.meta_lr)
        self.student = self.new_student()
        for layer in self.student.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.weight.requires_grad:
                nn.init.xavier_normal_(layer.weight)

    def run(self) -> ImageSet:
        schedule = self.schedule
        for index in track(range(schedule.rounds), "Synthesis"):
            opposed = index >= schedule.warmup_rounds and self.options.adversarial_weight > 0
            self.kept.append(self.generate(freeze(self.student, self.compute) if opposed else None))
            if opposed and index + 1 < schedule.rounds:
                self._teach(index - schedule.warmup_rounds)
        return self.pool()

    def generate(self, student: Classifier | None) -> Batch:
        """Adapt a clone of the generator to one batch of noise, and move the generator the way that the clone went."""
        schedule, device = self.schedule, self.compute.device
        labels = torch.randint(self.classes, (schedule.batch_size,), generator=self.random, device=device)
        noise = torch.randn(len(labels), CODE_LENGTH, generator=self.random, device=device).requires_grad_()
        clone = copy.deepcopy(self.generator)
        optimiser = self.adam(
            [{"params": clone.parameters()}, {"params": [noise], "lr": schedule.code_lr}], schedule.lr
        )
        pairs = list(zip(self.generator.parameters(), clone.parameters(), strict=True))
        sums = [torch.zeros_like(own) for own, _ in pairs]

        def step() -> tuple[Tensor, Tensor]:
            with self.compute.autocast():
                lit = clone(noise).float().sigmoid().permute(0, 2, 3, 1) * self.span
                loss = self.loss(self.as_input(self.shifted(lit) + self.black), labels, student)
            optimiser.zero_grad()
            loss.backward()
            for total, (_, adapted) in zip(sums, pairs, strict=True):
                total += adapted.grad  # type: ignore[arg-type]
            optimiser.step()
            return lit.detach() + self.black, loss.detach()

        images = self.best_of(schedule.steps, step)
        for total, (own, adapted) in zip(sums, pairs, strict=True):
            own.grad = (own - adapted).detach() if schedule.meta_update == "reptile" else total
        self.meta_optimiser.step()
        return Batch(images, labels)

    def loss(self, images: Tensor, labels: Tensor, student: Classifier | None) -> Tensor:
        logits = self.server(images)
        loss = self.with_prior(self.options.label_weight * functional.cross_entropy(logits, labels))
        return loss + self.options.adversarial_weight * adversarial_loss(logits, student(images)) if student else loss

    def _teach(self, finished: int) -> None:
        teacher, temperature = freeze(self.model, self.compute), self.options.student_temperature
        cosine = (1 + math.cos(math.pi * min(1, finished / STUDENT_COSINE_ROUNDS))) / 2
        train(
            self.student,
            lambda batch: distillation_loss(self.student(batch.images), teacher(batch.images), temperature),
            self.draws(self.schedule.reference_steps, self.schedule.batch_size),
            STUDENT_FINAL_LR + (STUDENT_LR - STUDENT_FINAL_LR) * cosine,
            self.compute,
        )


class TargetStrategy(ReplayStrategy):
    Options = TargetOptions
    options: TargetOptions

    def synthesise(self, seed: int) -> ImageSet:
        return TargetSynthesis(self.model, self.options, self.settings, self.compute, seed).run()
