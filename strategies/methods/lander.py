"""LANDER (Tran et al., CVPR 2024) on the server: images generated from the embeddings of the class names."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.config import Count, Fixed, Whole
from can_flower.console import track
from can_flower.data.images import Batch, ImageSet
from can_flower.messages import ANSWER, COMPANION, MODEL, Bundle, Payload, Tensors
from can_flower.methods.lander import BoundOptions, TextEncoder, bounding_loss, class_words
from can_flower.models.classifier import Classifier, freeze
from can_flower.models.generator import CODE_LENGTH, Decoder
from can_flower.replay.losses import adversarial_loss, distillation_loss
from can_flower.training.loop import descend
from strategies.continual import ContinualStrategy
from strategies.federation.totals import Totals
from strategies.replay.buffers import Buffers
from strategies.replay.inversion import AdversaryOptions, Inversion, Schedule

ROWS_PER_LAYER = 10
ADVERSARY_DELAY = 3
"""Rounds between the student's start and that of L_adv."""
STATISTICS_LR = 0.01
STUDENT_LR = 0.1


class LanderSchedule(Schedule):
    warmup_rounds: Whole = 9
    rounds: Count = 41


class LanderOptions(AdversaryOptions, BoundOptions):
    synthesis: LanderSchedule = LanderSchedule()
    buffer_size: Count = 10_000
    text_encoder: Fixed[str] = "sentence-transformers/all-MiniLM-L6-v2"
    """An encoder of BERT's kind: its name on huggingface.co, or a folder's absolute path. Only the server loads it."""
    restore_best: bool = True
    """End a task with the model that was sent out in its best round."""


class NoisyLayer(nn.Module):
    """LANDER's source of variety: a random linear layer for each ten rows of the batch."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(math.ceil(rows / ROWS_PER_LAYER), width, CODE_LENGTH))
        self.bias = nn.Parameter(torch.zeros(len(self.weight), 1, CODE_LENGTH))

    def forward(self, embeddings: Tensor) -> Tensor:
        padded = functional.pad(embeddings, (0, 0, 0, -len(embeddings) % ROWS_PER_LAYER))
        groups = padded.unflatten(0, (-1, ROWS_PER_LAYER))
        return torch.baddbmm(self.bias, groups, self.weight).flatten(0, 1)[: len(embeddings)]


class LanderSynthesis(Inversion):
    """Trains a generator from the class names' embeddings against the global model, and makes a pool of images."""

    def __init__(self, strategy: "LanderStrategy", projector: nn.Linear, anchors: Tensor) -> None:
        super().__init__(strategy)
        self.options = strategy.options
        self.schedule = strategy.options.synthesis
        device = self.compute.device
        self.projector = projector.to(device).requires_grad_(False)
        self.anchors = anchors.to(device)
        self.norm = nn.BatchNorm1d(anchors.shape[1]).to(device)
        self.generator = self.compute.place(Decoder(self.settings.data.image_size, self.schedule))
        self.mean = torch.full((3,), 0.5, device=device, requires_grad=True)
        self.deviation = torch.full((3,), 0.2, device=device, requires_grad=True)
        self.student = self.new_student()
        self.student_projector = nn.Linear(self.model.width, anchors.shape[1]).to(device)

    def run(self) -> ImageSet:
        schedule = self.schedule
        adversarial = self.options.adversarial_weight > 0
        for index in track(range(schedule.warmup_rounds + schedule.rounds), "Synthesis"):
            against_student = adversarial and len(self.kept) >= ADVERSARY_DELAY
            batch = self.generate(freeze(self.student, self.compute) if against_student else None)
            if index >= schedule.warmup_rounds:
                self.kept.append(batch)
                if adversarial and len(self.kept) < schedule.rounds:
                    self._train_student()
        return self.pool()

    def generate(self, student: Classifier | None) -> Batch:
        """Optimise the generator with a new noisy layer, and return the batch with the lowest loss."""
        size = self.schedule.batch_size
        device = self.compute.device
        remainder = torch.randperm(self.classes, generator=self.random, device=device)[: size % self.classes]
        labels = torch.cat([torch.arange(size - len(remainder), device=device) % self.classes, remainder])
        anchors = self.anchors[labels]
        network = nn.Sequential(self.norm, NoisyLayer(size, anchors.shape[1]).to(device), self.generator)
        statistics = {"params": [self.mean, self.deviation], "lr": STATISTICS_LR}
        optimiser = self.adam([{"params": network.parameters()}, statistics], self.schedule.lr)

        def step() -> tuple[Tensor, Tensor]:
            with self.compute.autocast():
                squashed = network(anchors).float().sigmoid().permute(0, 2, 3, 1)
                loss = self.loss(self.as_input((self.shifted(squashed) - self.mean) / self.deviation), labels, student)
            # The pool keeps what the teacher saw. The authors' sites normalise it with the real statistics instead.
            images = ((squashed - self.mean) / self.deviation).detach()
            return images, descend(optimiser, loss)

        return Batch(self.best_of(self.schedule.steps, step), labels)

    def loss(self, images: Tensor, labels: Tensor, student: Classifier | None) -> Tensor:
        """Return the generator's loss: cross-entropy, bounding loss and prior, and L_adv if there is a student."""
        options = self.options
        features = self.server.backbone(images)
        logits = self.server.head(features)
        bound = options.bound_weight * bounding_loss(self.projector(features), self.anchors[labels], options.radius)
        loss = self.with_prior(options.label_weight * functional.cross_entropy(logits, labels) + bound)
        return loss + options.adversarial_weight * adversarial_loss(logits, student(images)) if student else loss

    def _train_student(self) -> None:
        """Distil the global model's logits and projected features into the student, on the kept images."""
        teacher = freeze(self.model, self.compute)
        student = self.student

        def loss(batch: Batch) -> Tensor:
            own = student.backbone(batch.images)
            theirs = teacher.backbone(batch.images)
            distilled = distillation_loss(student.head(own), teacher.head(theirs), self.options.student_temperature)
            gap = functional.mse_loss(self.student_projector(own), self.projector(theirs))
            return distilled + self.options.bound_weight * gap

        trained = nn.ModuleList([student, self.student_projector])
        self.teach(trained, loss, self.schedule.reference_steps, self.settings.training.batch_size, STUDENT_LR)


class LanderStrategy(ContinualStrategy):
    """LANDER's server half. The companion is the projector from features to embeddings."""

    Options = LanderOptions
    buffers = cached_property(Buffers)

    def open_resources(self) -> None:
        with torch.random.fork_rng(devices=[]):
            self.encoder = TextEncoder(self.options.text_encoder)

    @property
    def anchors(self) -> Tensor:
        return self.state.bundles["anchors"].tensors()["anchors"]

    def before_task(self) -> None:
        """Embed the new classes' names as anchors, and share the projector."""
        if new := self.task.names[self.task.old_count :]:
            anchors = self.encoder.embed(class_words(new, self.settings.data.path))
            anchors = torch.cat([self.anchors, anchors]) if self.task.old_count else anchors
            self.state.bundles["anchors"] = Bundle.of({"anchors": anchors})
        self.share_companion(nn.Linear(self.model.width, self.anchors.shape[1]))

    def payload(self, site: str) -> Payload:
        names = ["anchors", "teacher's projector"] if self.task.old_count else ["anchors"]
        return self.buffers.payload() | Payload(bundles={name: self.state.bundles[name] for name in names})

    def next_weights(self, totals: Totals) -> Tensors:
        """Return the mean. Keep the model that was sent out if its first epoch's loss is the task's lowest."""
        loss = totals.sum(ANSWER)["loss"].item() / totals.sites
        if self.options.restore_best and loss < self.state.values.get("best_loss", math.inf):
            self.state.values["best_loss"] = loss
            self.state.bundles |= {"best": self.model.pack(), "best projector": self.state.bundles[COMPANION]}
        return totals.mean(MODEL)

    def after_task(self) -> None:
        """Go back to the task's best model if one was kept, and synthesise a new pool from it."""
        if "best_loss" in self.state.values:
            best = self.state.bundles.pop("best")
            companion = self.state.bundles.pop("best projector")
            del self.state.values["best_loss"]
            if self.rounds > 1:  # Or else the one model that was sent out has not seen the task.
                self.model.load(best.tensors())
                self.state.bundles[COMPANION] = companion
        projector = nn.Linear(self.model.width, self.anchors.shape[1])
        projector.load_state_dict(self.state.bundles[COMPANION].tensors())
        self.buffers.renew(LanderSynthesis(self, projector, self.anchors).run())
        self.state.bundles["teacher's projector"] = self.state.bundles[COMPANION]
