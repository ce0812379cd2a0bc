"""MFCL at a site: generated images join each batch."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.config import Count, Weight, Whole
from can_flower.data.images import Batch
from can_flower.methods import mfcl
from can_flower.training import seeds
from client_app.learners.base import Learner


class MfclLearner(Learner):
    class Options(Learner.Options, mfcl.GeneratorOptions):
        replay_batch_size: Whole = 128
        """Replay images in each step. At 0, as many as there are real ones."""
        buffer_size: Count | None = None
        """If set, a site replays only so many generated images, not new ones in every step."""
        head_weight: Weight = 1
        """The weight of a cross-entropy that trains only the head."""
        distillation_weight: Weight = 0.1
        """The weight of distillation."""

    def loss(self, batch: Batch) -> Tensor:
        if not self.task.old_count:
            return super().loss(batch)
        options = self.options
        teacher = self.frozen("teacher")
        real = len(batch.labels)
        images = torch.cat([batch.images, self.replayed(options.replay_batch_size or real)])
        features = self.model.backbone(images)
        old_logits = teacher(images)
        labels = torch.cat([batch.labels, old_logits[real:].argmax(1)])
        loss = self.cross_entropy(self.model.head(features[:real]), batch.labels)
        loss = loss + options.head_weight * functional.cross_entropy(self.model.head(features.detach()), labels)
        return loss + options.distillation_weight * functional.mse_loss(teacher.head(features), old_logits)

    def replayed(self, count: int) -> Tensor:
        """Return newly generated images, or with ``buffer_size`` a draw from the site's stock."""
        if not self.options.buffer_size:
            return self._generate(count, self.job.random)
        return self.stock[torch.randint(len(self.stock), (count,), generator=self.job.random, device=self.stock.device)]

    @cached_property
    def stock(self) -> Tensor:
        """The ``buffer_size`` generated images that this site replays, the same in every round of a task."""
        job = self.job
        random = seeds.generator(job.compute.device, job.settings.seed, self.task.index, job.site, "stock")
        return self._generate(self.options.buffer_size or 0, random)

    @cached_property
    def generator(self) -> nn.Module:
        network = mfcl.generator(self.settings, self.options)
        return self.load_received("generator", network).eval().requires_grad_(False)

    def _generate(self, count: int, random: torch.Generator) -> Tensor:
        noise = torch.randn(count, mfcl.NOISE_LENGTH, generator=random, device=self.job.compute.device)
        return torch.cat([self.generator(chunk).float() for chunk in noise.split(256)])
