"""AF-FCL at a site: each step trains the flow, replays features from it, and learns the real batch."""

import math
from functools import cached_property
from typing import Literal, cast

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.config import Positive, Weight
from can_flower.data.images import Batch
from can_flower.messages import Payload
from can_flower.methods.af_fcl import Flow, FlowOptions
from can_flower.models.backbones import Deepened
from can_flower.replay.losses import soft_cross_entropy
from can_flower.training.loop import descend
from client_app.learners.base import Learner
from client_app.learners.parts.adam import KeptAdam

VARIANCE_FLOOR = 1e-2


def replay_weights(latents: Tensor, labels: Tensor, real_latents: Tensor, real_labels: Tensor, fit: Tensor) -> Tensor:
    """Weight each replayed feature by how well it fits this site's data (survey, Eq. 17).

    A weight is the mean over dimensions of the density at its latent, under a diagonal Gaussian that is fitted to the
    real latents of its class in the batch. A class that the batch lacks gets ``fit``, which is ρ.
    """
    same = (labels[:, None] == real_labels).float()
    averaging = same / same.sum(1, keepdim=True).clamp(min=1)
    mean = averaging @ real_latents
    variance = (averaging @ real_latents.square() - mean.square()).clamp(min=VARIANCE_FLOOR)
    density = (-(latents - mean).square() / (2 * variance)).exp() / (2 * math.pi * variance).sqrt()
    return torch.where(same.any(1), density.mean(1), fit)


class AfFclLearner(Learner):
    class Options(Learner.Options, FlowOptions):
        cross_entropy: Literal["new", "all"] = "all"
        adam_lr: Positive = 1e-3
        """Adam's peak learning rate, in place of SGD."""
        flow_lr: Positive = 5e-3
        """The flow's learning rate."""
        old_flow_weight: Weight = 0.1
        """The weight of the last task's flow's samples in training the flow."""
        replay_weight: Weight = 0.5
        """The weight of the whole replay loss."""
        drift_weight: Weight = 0.1
        """The weight of the squared error to the last task's features."""
        distillation_weight: Weight = 0.02
        """The weight of distillation."""
        temperature: Positive = 2
        """The temperature of distillation."""

    def build_companion(self) -> Flow:
        return Flow(self.model.width, self.options.flow_width, len(self.task.names))

    def train(self) -> Payload:
        options = self.options
        backbone = cast(Deepened, self.model.train().backbone)
        flow = self.companion
        upper = [*backbone.upper.parameters(), *self.model.head.parameters()]
        flow_optimiser = KeptAdam(self, "flow", flow.parameters(), options.flow_lr)
        replay_optimiser = KeptAdam(self, "upper", upper, options.adam_lr)
        real_optimiser = KeptAdam(self, "all", self.model.parameters(), options.adam_lr)
        losses = []
        for batch in self.batches():
            with self.job.compute.autocast():
                features = backbone.lower(batch.images).float()
            latents, likelihoods = flow(features.detach(), batch.labels)
            descend(flow_optimiser, self.flow_loss(likelihoods))
            if self.task.old_count:
                descend(replay_optimiser, self.replay_loss(latents.detach(), batch.labels, likelihoods.detach()))
            losses.append(descend(real_optimiser, self.real_loss(batch, features)))
        for optimiser in (flow_optimiser, replay_optimiser, real_optimiser):
            optimiser.keep()
        return self.round_reply(torch.stack(losses).mean().item())

    def flow_loss(self, likelihoods: Tensor) -> Tensor:
        """Return the flow's negative log-likelihood of the real features, and of the last task's flow's samples."""
        if not self.task.old_count:
            return -likelihoods.mean()
        _, features, labels = self._sample(self.old_flow, self.task.old_count, len(likelihoods))
        return -likelihoods.mean() - self.options.old_flow_weight * self.companion(features, labels)[1].mean()

    def replay_loss(self, real_latents: Tensor, real_labels: Tensor, likelihoods: Tensor) -> Tensor:
        """Return the weighted cross-entropy and the distillation loss on features that the flow generates."""
        options = self.options
        teacher = self.frozen("teacher")
        latents, features, labels = self._sample(self.companion, len(self.task.names), len(real_labels))
        fit = (likelihoods / self.model.width).exp().mean()
        logits, old_logits = (own.head(cast(Deepened, own.backbone).upper(features)) for own in (self.model, teacher))
        weights = replay_weights(latents, labels, real_latents, real_labels, fit)
        loss = (0.9 * fit + 0.1) * (weights * functional.cross_entropy(logits, labels, reduction="none")).mean()
        distilled = soft_cross_entropy(logits, old_logits, options.temperature)
        return options.replay_weight * (loss + options.distillation_weight * distilled)

    def real_loss(self, batch: Batch, features: Tensor) -> Tensor:
        """Return the cross-entropy on real images, with terms that keep features and logits near the teacher's."""
        options = self.options
        logits = self.model.head(cast(Deepened, self.model.backbone).upper(features))
        loss = self.cross_entropy(logits, batch.labels)
        if not self.task.old_count:
            return loss
        teacher = self.frozen("teacher")
        old_backbone = cast(Deepened, teacher.backbone)
        with self.job.compute.autocast():
            old = old_backbone.lower(batch.images).float()
        distilled = soft_cross_entropy(logits, teacher.head(old_backbone.upper(old)), options.temperature)
        drift = functional.mse_loss(features, old)
        return loss + options.drift_weight * drift + options.distillation_weight * distilled

    @cached_property
    def old_flow(self) -> Flow:
        return self.load_received("old flow", Flow(self.model.width, self.options.flow_width, self.task.old_count))

    @torch.no_grad()
    def _sample(self, flow: Flow, classes: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Draw latents and uniform labels below ``classes``. Return the latents, their features and the labels."""
        random = self.job.random
        device = self.job.compute.device
        labels = torch.randint(classes, (count,), generator=random, device=device)
        latents = torch.randn(count, flow.dimensions, generator=random, device=device)
        return latents, flow.inverse(latents, labels), labels
