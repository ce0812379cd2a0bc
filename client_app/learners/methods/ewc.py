"""Elastic Weight Consolidation (Kirkpatrick et al., 2017), with a Fisher matrix for each site."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.config import Positive, Weight
from can_flower.data.images import Batch
from can_flower.messages import Tensors, prefixed, under
from can_flower.messages.exchange import answers
from can_flower.messages.training import End
from can_flower.training.transfers import move_all
from client_app.learners.base import Learner


def penalty(weights: Tensors, anchors: Tensors, fisher: Tensors) -> Tensor:
    """Return ½·Σ F·(θ − θ*)². The head's rows for classes that are newer than θ* are left out."""
    terms = [(fisher[name] * (weights[name][: len(old)] - old).square()).sum() for name, old in anchors.items()]
    return torch.stack(terms).sum() / 2


def merge_fisher(stored: Tensor, new: Tensor, old_fraction: float) -> Tensor:
    """Blend a stored Fisher diagonal with a new one. The head's new rows take the new estimate."""
    return torch.cat([new[: len(stored)].lerp(stored, old_fraction), new[len(stored) :]])


class EwcLearner(Learner):
    class Options(Learner.Options):
        penalty_weight: Weight = 1000
        """λ, the weight of the penalty."""
        fisher_limit: Positive = 1e-4
        """Each entry of the Fisher diagonal is clipped here."""

    def loss(self, batch: Batch) -> Tensor:
        loss = super().loss(batch)
        return loss + self.options.penalty_weight * penalty(self.weights, *self.stored) if self.state else loss

    @answers(End)
    def end_task(self, request: End) -> None:
        """Estimate the Fisher diagonal at the task's final global model, and anchor to that."""
        weights = self.weights
        fisher = {name: torch.zeros_like(each) for name, each in weights.items()}
        steps = 0
        self.model.eval()
        for batch in self.data.epochs(1, self.settings, self.job.random):
            loss = functional.cross_entropy(self.model(batch.images), batch.labels)
            gradients = torch.autograd.grad(loss, [*weights.values()], materialize_grads=True)  # Some may be unused.
            for total, gradient in zip(fisher.values(), gradients, strict=True):
                total.addcmul_(gradient, gradient)
            steps += 1
        fisher = {name: (total / steps).clamp(max=self.options.fisher_limit) for name, total in fisher.items()}
        # K/C, in a form that also gives weight to a task without new classes.
        old_fraction = 1 - len(self.task.classes) / sum(map(len, self.task.history))
        for name, stored in self.stored[1].items():
            if name in fisher:
                fisher[name] = merge_fisher(stored, fisher[name], old_fraction)
        self.state = prefixed("anchor/", weights) | prefixed("fisher/", fisher)

    @cached_property
    def weights(self) -> Tensors:
        return {name: each for name, each in self.model.named_parameters() if each.requires_grad}

    @cached_property
    def stored(self) -> tuple[Tensors, Tensors]:
        """The anchors θ* and the Fisher diagonal F of the trained weights."""
        return self._placed(under("anchor/", self.state)), self._placed(under("fisher/", self.state))

    def _placed(self, stored: Tensors) -> Tensors:
        """Return the stored tensors of the trained weights, on those weights' device and in their layout."""
        stored = move_all(stored, self.job.compute.device)
        likes = {name: each[: len(stored[name])] for name, each in self.weights.items() if name in stored}
        return {name: torch.empty_like(likes[name]).copy_(each) for name, each in stored.items() if name in likes}
