"""A site's half of synthetic replay, which CAN, TARGET, LANDER and DDDR share."""

from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.config import Positive, Weight, Whole
from can_flower.data.images import Batch, ImageSet, crop_and_flip
from can_flower.replay.losses import distillation_loss, loss_weights, replay_loss
from can_flower.training import seeds
from can_flower.training.loop import outputs
from client_app.learners.base import Learner
from client_app.site import process_cache


class ReplayOptions(Learner.Options):
    temperature: Positive = 2
    """The temperature of distillation."""
    one_pass: bool = True
    """Real and replay images share a forward pass."""
    replay_batch_size: Whole = 0
    """Replay images in each step. At 0, as many as there are real ones."""
    replay_views: Whole = 8
    """Stored augmented copies of the buffer. At 0, every step augments and runs the teacher."""
    real_distillation: Weight = 0
    """The weight of distillation on real images."""
    head_weight: Weight = 0
    """The weight of a cross-entropy that trains only the head."""
    head_margin: float = 0
    """How far the term of ``head_weight`` lowers the new classes' logits."""


class BalanceOptions(ReplayOptions):
    alpha_current: Positive = 0.2
    """α_cur of CAN's Eq. 13, which scales cross-entropy."""
    alpha_base: Weight = 0.4
    """α_base of CAN's Eq. 14, which scales distillation."""

    def balance(self, new: Tensor, previous: Tensor, old: int, count: int) -> Tensor:
        """Return the weighted sum of the losses on new and on previous tasks (CAN, Eqs. 9, 13 and 14)."""
        weights = loss_weights(old, count, alpha_current=self.alpha_current, alpha_base=self.alpha_base)
        return replay_loss(new, previous, weights)


class Replayed(NamedTuple):
    images: Tensor
    labels: Tensor
    teacher_features: Tensor


class Step(NamedTuple):
    """A real batch and a replayed one. The model's outputs have the ``real`` rows first."""

    batch: Batch
    replayed: Replayed
    real: int
    features: Tensor
    logits: Tensor


class Replay:
    """The teacher and the buffer that the strategy sent, and the terms that are computed on them."""

    def __init__(self, learner: Learner) -> None:
        self.job = learner.job
        self.model = learner.model
        self.data = learner.data
        self.options = cast(ReplayOptions, learner.options)
        self.teacher = learner.frozen("teacher")
        self.buffer = ImageSet.unpack(self.job.request.bundles["buffer"], self.job.compute)
        self.augmentation = self.job.settings.data.augmentation.model_copy(update={"brightness": 0})
        self.queue = self.buffer.rows[:0]
        self.prepared: dict[int, Replayed] = {}

    def take(self, count: int) -> Replayed:
        """Return the next replay images, from shuffled passes over the buffer.

        They come from its stored views if there are any, and are otherwise augmented afresh.
        """
        source, features = self.views or (self.buffer, None)
        random = self.job.random
        while len(self.queue) < count:
            order = torch.randperm(len(source), generator=random, device=self.queue.device)
            self.queue = torch.cat([self.queue, order])
        indices = self.queue[:count]
        self.queue = self.queue[count:]
        if features is not None:
            return Replayed(source.as_input(source.read(indices)), source.labels[indices], features[indices])
        images, labels = source.augmented(indices, self.augmentation, random)
        return Replayed(images, labels, self.teacher.backbone(images))

    def prepare(self, batch: Batch) -> Batch:
        """Copy the next step's replay images into the fixed tensors that a CUDA graph reads. Return the batch."""
        real = len(batch.labels)
        with self.job.compute.autocast():
            taken = self.take(self.options.replay_batch_size or real)
        for kept, fresh in zip(self.prepared.setdefault(real, taken), taken, strict=True):
            kept.copy_(fresh)
        return batch

    def step(self, batch: Batch) -> Step:
        """Run the model on a real batch and on the next replay images."""
        real = len(batch.labels)
        replayed = self.prepared.get(real) or self.take(self.options.replay_batch_size or real)
        parts = [batch.images, replayed.images]
        # In one pass, BatchNorm sees the same mix in training that its running statistics describe later.
        backbone = self.model.backbone
        features = backbone(torch.cat(parts)) if self.options.one_pass else torch.cat([*map(backbone, parts)])
        return Step(batch, replayed, real, features, self.model.head(features))

    def distillation(self, step: Step) -> Tensor:
        """Return T²·KL from the teacher on the replay images, and on the real ones if that has a weight."""
        options = self.options
        teacher = self.teacher
        targets = teacher.head(step.replayed.teacher_features)
        loss = distillation_loss(step.logits[step.real :], targets, options.temperature)
        if options.real_distillation:
            on_real = distillation_loss(step.logits[: step.real], teacher(step.batch.images), options.temperature)
            loss = loss + options.real_distillation * on_real
        return loss

    def head_loss(self, step: Step) -> Tensor | float:
        """Return the weighted cross-entropy over all logits that trains only the head. It is our addition."""
        if not self.options.head_weight:
            return 0
        logits = self.model.head(step.features.detach()) + self._head_offsets
        labels = torch.cat([step.batch.labels, step.replayed.labels])
        return self.options.head_weight * functional.cross_entropy(logits, labels)

    @cached_property
    def _head_offsets(self) -> Tensor:
        """The offsets that ``head_loss`` adds to the logits. Training then lowers a class whose offset is high."""
        classes = len(self.job.task.names)
        offsets = torch.zeros(classes, device=self.job.compute.device)
        if self.job.settings.training.logit_adjustment:
            batch_size = self.job.settings.training.batch_size
            for_each_real = (self.options.replay_batch_size or batch_size) / batch_size
            replayed = self.buffer.class_counts(classes) * (for_each_real * len(self.data) / len(self.buffer))
            offsets = (self.data.class_counts(classes) + replayed).log1p()
        offsets[self.job.task.old_count :] += self.options.head_margin
        return offsets

    @cached_property
    def views(self) -> tuple[ImageSet, Tensor] | None:
        """Augmented copies of the buffer with the teacher's features, or ``None`` unless each is replayed twice."""
        job = self.job
        views = self.options.replay_views
        replayed = job.settings.training.rounds * job.settings.training.epochs * len(self.data)
        if not views or not job.round or replayed < 2 * views * len(self.buffer):
            return None
        digests = [job.request.bundles[name].digest for name in ("buffer", "teacher")]
        return process_cache.keep(
            ("views", job.site), (job.task.index, digests, job.settings, job.compute), self._make_views
        )

    @torch.no_grad()
    def _make_views(self) -> tuple[ImageSet, Tensor]:
        job = self.job
        buffer = self.buffer
        count = self.options.replay_views
        random = seeds.generator(job.compute.device, job.settings.seed, job.task.index, job.site, "views")
        pixels = torch.cat([crop_and_flip(buffer.read(slice(None)), self.augmentation, random) for _ in range(count)])
        images = ImageSet.of(pixels, buffer.labels.repeat(count), buffer.scale, buffer.offset, job.compute)
        with job.compute.autocast():
            return images, outputs(self.teacher.backbone, images)
