"""LANDER at a site: features bound to the embeddings of the class names, and replay."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.data.images import Batch
from can_flower.messages import Tensors
from can_flower.methods.lander import BoundOptions, bounding_loss
from can_flower.training.transfers import move
from client_app.learners.base import Job, Learner
from client_app.learners.parts.replay import BalanceOptions, Replay


class LanderLearner(Learner):
    class Options(BalanceOptions, BoundOptions):
        one_pass: bool = False

    replay = cached_property(Replay)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.losses: list[Tensor] = []

    def build_companion(self) -> nn.Module:
        return nn.Linear(self.model.width, self.anchors.shape[1])

    def loss(self, batch: Batch) -> Tensor:
        if self.task.old_count:
            loss = self._with_replay(batch)
        else:
            features = self.model.backbone(batch.images)
            loss = self._on_real(features, self.model.head(features), batch.labels)
        self.losses.append(loss.detach())
        return loss

    def round_answer(self) -> Tensors:
        """Return the mean loss of the round's first epoch."""
        first_epoch = self.losses[: math.ceil(len(self.data) / self.settings.training.batch_size)]
        return {"loss": torch.stack(first_epoch).mean().double().cpu()}

    def _on_real(self, features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the loss on real images: cross-entropy and the bounding loss."""
        bound = bounding_loss(self.companion(features), self.anchors[labels], self.options.radius)
        return self.cross_entropy(logits, labels) + self.options.bound_weight * bound

    def _with_replay(self, batch: Batch) -> Tensor:
        """Return that loss, balanced against distillation of logits and projected features on replay images."""
        options = self.options
        step = self.replay.step(batch)
        new = self._on_real(step.features[: step.real], step.logits[: step.real], batch.labels)
        projected = self.companion(step.features[step.real :])
        old = self.old_projector(step.replayed.teacher_features)
        previous = self.replay.distillation(step) / options.temperature**2 + functional.mse_loss(projected, old)
        return options.balance(new, previous, self.task.old_count, len(self.task.names)) + self.replay.head_loss(step)

    @cached_property
    def anchors(self) -> Tensor:
        return move(self.job.request.bundles["anchors"].tensors()["anchors"], self.job.compute.device)

    @cached_property
    def old_projector(self) -> nn.Module:
        return self.load_received("teacher's projector", self.build_companion()).requires_grad_(False)
