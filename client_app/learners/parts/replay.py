"""A site's half of synthetic replay, which CAN, TARGET, LANDER and DDDR share."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from can_flower import seeds
from can_flower.config import Positive, Weight, Whole
from can_flower.data.images import Batch, ImageSet
from can_flower.replay.losses import distillation_loss
from can_flower.replay.stream import Replayed, ReplayStream, Views
from client_app import warm
from client_app.learners.base import Learner


class ReplayOptions(Learner.Options):
    temperature: Positive = 2
    one_pass: bool = True
    replay_batch_size: Whole = 0
    replay_views: Whole = 8
    real_distillation: Weight = 0
    head_weight: Weight = 0
    head_margin: float = 0


class Step(NamedTuple):
    """A real batch and a replayed one. The model's outputs have the ``real`` rows first."""

    batch: Batch
    replayed: Replayed
    real: int
    features: Tensor
    logits: Tensor


class Replay:
    """The teacher and the buffer that the strategy sent, and the terms that are computed on them."""

    def __init__(self, learner: Learner, options: ReplayOptions) -> None:
        self.job, self.model, self.data, self.options = learner.job, learner.model, learner.data, options
        self.teacher = learner.frozen("teacher")
        self.buffer = ImageSet.unpack(self.job.request.bundles["buffer"], self.job.compute)

    def step(self, batch: Batch) -> Step:
        real = len(batch.labels)
        replayed = self.stream.take(self.options.replay_batch_size or real)
        parts = [batch.images, replayed.images]
        # In one pass, BatchNorm sees the same mix in training that its running statistics describe later.
        backbone = self.model.backbone
        features = backbone(torch.cat(parts)) if self.options.one_pass else torch.cat([*map(backbone, parts)])
        return Step(batch, replayed, real, features, self.model.head(features))

    def distillation(self, step: Step) -> Tensor:
        """T²·KL from the teacher on the replayed images, and on the real ones if that has a weight."""
        options, teacher = self.options, self.teacher
        loss = distillation_loss(
            step.logits[step.real :], teacher.head(step.replayed.teacher_features), options.temperature
        )
        if options.real_distillation:
            on_real = distillation_loss(step.logits[: step.real], teacher(step.batch.images), options.temperature)
            loss = loss + options.real_distillation * on_real
        return loss

    def head_loss(self, step: Step) -> Tensor | float:
        """Our cross-entropy over all logits, which trains only the head, with its weight."""
        if not self.options.head_weight:
            return 0
        logits = self.model.head(step.features.detach()) + self._head_offsets
        labels = torch.cat([step.batch.labels, step.replayed.labels])
        return self.options.head_weight * functional.cross_entropy(logits, labels)

    @cached_property
    def stream(self) -> ReplayStream:
        job = self.job
        return ReplayStream(self.buffer, self.teacher, self._views(), job.settings.data.augmentation, job.random)

    @cached_property
    def _head_offsets(self) -> Tensor:
        """What the head's loss adds to the logits. The head unlearns it, so a class that is raised here is lowered."""
        classes = len(self.job.task.names)
        offsets = torch.zeros(classes, device=self.job.compute.device)
        if self.job.settings.training.logit_adjustment:
            replayed = self.buffer.class_counts(classes) * (len(self.data) / len(self.buffer))
            offsets = (self.data.class_counts(classes) + replayed).log1p()
        offsets[self.job.task.old_count :] += self.options.head_margin
        return offsets

    def _views(self) -> Views | None:
        """Stored views pay only in training, and only if a task replays each of them at least twice."""
        job, views = self.job, self.options.replay_views
        replayed = job.settings.training.rounds * job.settings.training.epochs * len(self.data)
        if not views or not job.round or replayed < 2 * views * len(self.buffer):
            return None
        purpose = (job.settings.seed, job.task.index, job.site, "views")
        digests = [job.request.bundles[name].digest for name in ("buffer", "teacher")]
        random = seeds.generator(job.compute.device, *purpose)
        return warm.keep(
            ("views", job.site),
            (purpose, digests, job.settings, job.compute),
            lambda: Views.of(self.buffer, self.teacher, views, job.settings.data.augmentation, random),
        )
