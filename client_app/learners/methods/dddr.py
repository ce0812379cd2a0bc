"""DDDR at a site: inversion of its classes, and training with generated images of old and new classes."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.config import Count, Positive, Weight, Whole
from can_flower.data.images import Batch, ImageSet, crop_and_flip
from can_flower.messages import Tensors
from can_flower.messages.exchange import answers
from can_flower.methods.dddr import Diffusion, DiffusionOptions, Embeddings, projection_head
from can_flower.training.loop import descend
from client_app.learners.base import Learner
from client_app.learners.parts.replay import Replay, ReplayOptions
from client_app.site import process_cache

CONTRAST_TEMPERATURE = 0.07


def contrastive_loss(projected: Tensor, labels: Tensor) -> Tensor:
    """Return the supervised contrastive loss on one view. An image with no other of its class is skipped."""
    units = functional.normalize(projected.float())
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    log_probabilities = (units @ units.T / CONTRAST_TEMPERATURE).float().masked_fill(itself, -1e9).log_softmax(1)
    positives = (labels[:, None] == labels) & ~itself
    by_anchor = -(log_probabilities * positives).sum(1) / positives.sum(1).clamp(min=1)
    return by_anchor.sum() / positives.any(1).sum().clamp(min=1)


class DddrLearner(Learner):
    class Options(ReplayOptions, DiffusionOptions):
        one_pass: bool = False
        replay_batch_size: Whole = 128
        contrast_weight: Weight = 1
        """The weight of the supervised contrastive loss."""
        replay_weight: Weight = 0.5
        """The weight of cross-entropy on replay images."""
        distillation_weight: Weight = 10
        """The weight of distillation."""
        inversion_steps: Count = 50
        """AdamW steps at a site in each round of inversion."""
        inversion_batch_size: Count = 12
        """Images in each step of inversion."""
        inversion_lr: Positive = 0.02
        """The learning rate of inversion."""

    replay = cached_property(Replay)

    def training_images(self) -> ImageSet:
        added = self.job.request.bundles.get("added")
        return self.job.data.joined(ImageSet.unpack(added, self.job.compute)) if added else self.job.data

    def build_companion(self) -> nn.Module:
        return projection_head(self.model.width, self.options)

    def loss(self, batch: Batch) -> Tensor:
        if not self.task.old_count:
            features = self.model.backbone(batch.images)
            return self._on_task(features, self.model.head(features), batch.labels)
        options = self.options
        step = self.replay.step(batch)
        loss = self._on_task(step.features[: step.real], step.logits[: step.real], batch.labels)
        replayed = functional.cross_entropy(step.logits[step.real :, : self.task.old_count], step.replayed.labels)
        distilled = self.replay.distillation(step) / options.temperature**2
        loss = loss + options.replay_weight * replayed + options.distillation_weight * distilled
        return loss + self.replay.head_loss(step)

    @answers(Embeddings)
    def invert(self, request: Embeddings) -> Tensors:
        """Move the embeddings of this task's classes so that the frozen model denoises this site's images."""
        job = self.job
        options = self.options
        data = self.data
        device = self.job.compute.device
        table = request.embeddings.tensors()["table"].to(device).requires_grad_()
        matches = data.labels[:, None] == torch.tensor(self.task.classes, device=device)
        rows = matches.long().argmax(1)
        optimiser = torch.optim.AdamW([table], options.inversion_lr)
        flips = job.settings.data.augmentation.model_copy(update={"padding": 0})
        for _ in range(options.inversion_steps):
            indices = torch.randint(len(data), (options.inversion_batch_size,), generator=job.random, device=device)
            pixels = crop_and_flip(data.read(indices), flips, job.random)
            descend(optimiser, self.diffusion.denoising_loss(pixels, table[rows[indices]], job.random))
        held = matches.any(0)
        return {"table": table * held[:, None], "held": held.byte()}

    def _on_task(self, features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the loss on the current task's images: cross-entropy and the contrastive loss."""
        contrast = contrastive_loss(self.companion(features), labels)
        return self.cross_entropy(logits, labels) + self.options.contrast_weight * contrast

    @property
    def diffusion(self) -> Diffusion:
        options = DiffusionOptions.pick(self.settings.method)
        device = self.job.compute.device
        return process_cache.keep("diffusion", (options, device), lambda: Diffusion(options, device))
