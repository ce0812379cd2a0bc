"""LANDER (Tran et al., CVPR 2024) on the server: images generated from the embeddings of the class names."""

import math

import torch
from pydantic import FiniteFloat, TypeAdapter
from torch import Tensor, nn
from torch.nn import functional

from can_flower.compute import Compute
from can_flower.config import Count, Positive, Settings, Weight, Whole
from can_flower.console import track
from can_flower.data.images import Batch, ImageSet
from can_flower.imports import require_extra
from can_flower.messages import COMPANION, Bundle, Payload
from can_flower.methods.lander import BoundOptions, TextEncoder, bounding_loss, class_words
from can_flower.models.classifier import Classifier, freeze
from can_flower.models.generator import CODE_LENGTH, Decoder
from can_flower.replay.inversion import Inversion, PriorOptions, Schedule
from can_flower.replay.losses import adversarial_loss, distillation_loss
from can_flower.training import train
from strategies.parts.replay import ReplayStrategy
from strategies.replies import Update

ROWS_PER_LAYER = 10
ADVERSARY_DELAY = 3
"""Rounds between the student's start and that of L_adv."""
STATISTICS_LR, STUDENT_LR = 0.01, 0.1
LOSS = TypeAdapter(FiniteFloat)


class LanderSchedule(Schedule):
    warmup_rounds: Whole = 9
    rounds: Count = 41


class LanderOptions(ReplayStrategy.Options, PriorOptions, BoundOptions):
    synthesis: LanderSchedule = LanderSchedule()
    buffer_size: Count = 10_000
    text_encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    label_weight: Weight = 0.5
    adversarial_weight: Weight = 1
    student_temperature: Positive = 20
    restore_best: bool = True


class NoisyLayer(nn.Module):
    """LANDER's source of variety: a random linear layer for each ten rows of the batch."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(math.ceil(rows / ROWS_PER_LAYER), width, CODE_LENGTH))
        self.bias = nn.Parameter(torch.zeros(len(self.weight), 1, CODE_LENGTH))

    def forward(self, embeddings: Tensor) -> Tensor:
        groups = functional.pad(embeddings, (0, 0, 0, -len(embeddings) % ROWS_PER_LAYER)).unflatten(
            0, (-1, ROWS_PER_LAYER)
        )
        return torch.baddbmm(self.bias, groups, self.weight).flatten(0, 1)[: len(embeddings)]


class LanderSynthesis(Inversion):
    def __init__(
        self,
        model: Classifier,
        projector: nn.Linear,
        anchors: Tensor,
        options: LanderOptions,
        settings: Settings,
        compute: Compute,
        seed: int,
    ) -> None:
        super().__init__(model, options, settings, compute, seed)
        self.options, self.schedule, device = options, options.synthesis, compute.device
        self.projector, self.anchors = projector.to(device).requires_grad_(False), anchors.to(device)
        self.norm = nn.BatchNorm1d(anchors.shape[1]).to(device)
        self.generator = compute.place(Decoder(settings.data.image_size, self.schedule.width, self.schedule.doublings))
        self.mean, self.deviation = (torch.full((3,), each, device=device, requires_grad=True) for each in (0.5, 0.2))
        self.student = self.new_student()
        self.student_projector = nn.Linear(model.width, anchors.shape[1]).to(device)

    def run(self) -> ImageSet:
        schedule, adversarial = self.schedule, self.options.adversarial_weight > 0
        for index in track(range(schedule.warmup_rounds + schedule.rounds), "Synthesis"):
            opposed = adversarial and len(self.kept) >= ADVERSARY_DELAY
            batch = self.generate(freeze(self.student, self.compute) if opposed else None)
            if index >= schedule.warmup_rounds:
                self.kept.append(batch)
                if adversarial and len(self.kept) < schedule.rounds:
                    self._teach()
        return self.pool()

    def generate(self, student: Classifier | None) -> Batch:
        size, device = self.schedule.batch_size, self.compute.device
        remainder = torch.randperm(self.classes, generator=self.random, device=device)[: size % self.classes]
        labels = torch.cat([torch.arange(size - len(remainder), device=device) % self.classes, remainder])
        anchors = self.anchors[labels]
        network = nn.Sequential(self.norm, NoisyLayer(size, anchors.shape[1]).to(device), self.generator)
        statistics = {"params": [self.mean, self.deviation], "lr": STATISTICS_LR}
        optimiser = self.adam([{"params": network.parameters()}, statistics], self.schedule.lr)

        def step() -> tuple[Tensor, Tensor]:
            with self.compute.autocast():
                lit = network(anchors).float().sigmoid().permute(0, 2, 3, 1)
                loss = self.loss(self.as_input((self.shifted(lit) - self.mean) / self.deviation), labels, student)
            # The pool keeps what the teacher saw. The authors' sites normalise it with the real statistics instead.
            images = ((lit - self.mean) / self.deviation).detach()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            return images, loss.detach()

        return Batch(self.best_of(self.schedule.steps, step), labels)

    def loss(self, images: Tensor, labels: Tensor, student: Classifier | None) -> Tensor:
        options, features = self.options, self.server.backbone(images)
        logits, bound = (
            self.server.head(features),
            bounding_loss(self.projector(features), self.anchors[labels], options.radius),
        )
        loss = self.with_prior(
            options.label_weight * functional.cross_entropy(logits, labels) + options.bound_weight * bound
        )
        return loss + options.adversarial_weight * adversarial_loss(logits, student(images)) if student else loss

    def _teach(self) -> None:
        teacher, student = freeze(self.model, self.compute), self.student

        def loss(batch: Batch) -> Tensor:
            own, theirs = student.backbone(batch.images), teacher.backbone(batch.images)
            distilled = distillation_loss(student.head(own), teacher.head(theirs), self.options.student_temperature)
            gap = functional.mse_loss(self.student_projector(own), self.projector(theirs))
            return distilled + self.options.bound_weight * gap

        batches = self.draws(self.schedule.reference_steps, self.compute.training.batch_size)
        train(nn.ModuleList([student, self.student_projector]), loss, batches, STUDENT_LR, self.compute)


class LanderStrategy(ReplayStrategy):
    """The companion is the projector from features to embeddings."""

    Options = LanderOptions
    FROZEN = ("text_encoder",)
    options: LanderOptions

    def __init__(self, settings: Settings, model: Classifier, compute: Compute) -> None:
        super().__init__(settings, model, compute)
        require_extra("transformers", "text")
        with torch.random.fork_rng(devices=[]):
            self.encoder = TextEncoder(self.options.text_encoder)

    @property
    def anchors(self) -> Tensor:
        return self.state.bundles["anchors"].tensors()["anchors"]

    def before_task(self) -> None:
        super().before_task()
        if new := self.task.names[self.task.old_count :]:
            anchors = self.encoder.embed(class_words(new, self.settings.data.path))
            self.state.bundles["anchors"] = Bundle.of(
                {"anchors": torch.cat([self.anchors, anchors]) if self.task.old_count else anchors}
            )
        self.share_companion(nn.Linear(self.model.width, self.anchors.shape[1]))

    def payload(self, site: str) -> Payload:
        names = ["anchors", "teacher's projector"] if self.task.old_count else ["anchors"]
        return super().payload(site) | Payload(bundles={name: self.state.bundles[name] for name in names})

    def check_reply(self, reply: Payload) -> None:
        LOSS.validate_python(reply.values["first_epoch_loss"])

    def combine(self, updates: dict[str, Update]) -> dict[str, Tensor]:
        """Remember the model that was sent out in the round on whose first epoch the sites did best."""
        loss = sum(float(update.payload.values["first_epoch_loss"]) for update in updates.values()) / len(updates)
        if self.options.restore_best and loss < self.state.values.get("best_loss", math.inf):
            self.state.values["best_loss"] = loss
            self.state.bundles |= {"best": self.model.pack(), "best projector": self.state.bundles[COMPANION]}
        return super().combine(updates)

    def after_task(self) -> None:
        if "best_loss" in self.state.values:
            best, projector = self.state.bundles.pop("best"), self.state.bundles.pop("best projector")
            del self.state.values["best_loss"]
            if self.rounds > 1:  # Or else the one model that was sent out has not seen the task.
                self.model.load(best.tensors())
                self.state.bundles[COMPANION] = projector
        super().after_task()
        self.state.bundles["teacher's projector"] = self.state.bundles[COMPANION]

    def synthesise(self, seed: int) -> ImageSet:
        projector = nn.Linear(self.model.width, self.anchors.shape[1])
        projector.load_state_dict(self.state.bundles[COMPANION].tensors())
        return LanderSynthesis(
            self.model, projector, self.anchors, self.options, self.settings, self.compute, seed
        ).run()
