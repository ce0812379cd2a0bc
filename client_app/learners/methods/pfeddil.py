"""pFedDIL (Li et al., ECCV 2024), as far as the survey describes it: a model for each kind of task, and gates."""

from functools import cached_property
from itertools import count, takewhile

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.config import Share, Weight
from can_flower.data.images import Batch
from can_flower.messages import Payload, Tensors, prefixed, under
from can_flower.messages.exchange import answers
from can_flower.messages.training import End, OwnPredictor
from can_flower.models.backbones import input_side
from can_flower.models.classifier import Classifier, freeze, take_over
from can_flower.models.committee import UNKNOWN, committee_weights
from can_flower.training.loop import outputs
from can_flower.training.transfers import move, move_all
from client_app.learners.base import Learner

GATE_RIDGE = 1e-3
GATE_STEPS = 50


def migration_loss(weights: Tensors, stored: list[Tensors], matches: Tensor) -> Tensor:
    """Return Σ ρ_j·‖w − w_j‖² (survey, Eq. 25). The head's rows for classes newer than w_j are left out."""
    squares = ([(each[: len(old[key])] - old[key]).square().sum() for key, each in weights.items()] for old in stored)
    return torch.stack([torch.stack(each).sum() for each in squares]) @ matches


def corrupt(images: Tensor, random: torch.Generator) -> Tensor:
    """Make negatives for a gate: rotate and rescale each image's channels, blend in another image, and add noise."""
    noise = torch.randn(images.shape, generator=random, device=images.device)
    gains = torch.rand(len(images), 3, 1, 1, generator=random, device=images.device)
    strength = torch.rand(len(images), 1, 1, 1, generator=random, device=images.device)
    return (2 * gains * images.roll(1, 1)).lerp(images.roll(1, 0).flip(2), strength / 2) + strength * noise


def fit_gate(positives: Tensor, negatives: Tensor) -> Tensor:
    """Fit a logistic unit, and return its weights with the bias last.

    Pass tensors on the CPU: on a GPU, L-BFGS would wait many times in each step.
    """
    features = functional.pad(torch.cat([positives, -negatives]), (0, 1), value=1)
    features[len(positives) :, -1] = -1
    gate = torch.zeros_like(features[0], requires_grad=True)
    optimiser = torch.optim.LBFGS([gate], max_iter=GATE_STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        value = functional.softplus(-features @ gate).mean() + GATE_RIDGE * gate.square().sum()
        (gate.grad,) = torch.autograd.grad(value, gate)
        return value.detach()

    optimiser.step(loss)
    return gate.detach()


class PfeddilLearner(Learner):
    """pFedDIL's site half.

    Its state has ``model/j/`` and ``gate/j`` for each stored model, and ``task/t/`` while it learns the task t.
    """

    class Options(Learner.Options):
        match_threshold: Share = 0.5
        """The mean gate value from which a stored model is reused. At 1, each task has its own."""
        migration_weight: Weight = 1
        """The weight of the pull towards the stored models."""

    def train(self) -> Payload:
        if not self.local and self.slot < len(self.stored):
            take_over(self.model, self.stored[self.slot])
        reply = super().train()
        self.state |= prefixed(f"{self.current}local/", self.model.state_dict())
        return reply

    def loss(self, batch: Batch) -> Tensor:
        loss = super().loss(batch)
        if not (self.stored and self.options.migration_weight):
            return loss
        migration = migration_loss(dict(self.model.named_parameters()), self.stored, self.matches)
        return loss + self.options.migration_weight * migration

    @answers(End)
    def end_task(self, request: End) -> None:
        """Store the site's last local model, with a gate that knows this task's images."""
        if not self.local:
            self.train()
        slot = self.slot
        weights = self.local
        backbone = self._frozen(weights).backbone
        batches = self.data.in_order(input_side(backbone))
        negatives = torch.cat([backbone(corrupt(batch.images, self.job.random)) for batch in batches])
        self.state |= prefixed(f"model/{slot}/", weights)
        self.state[f"gate/{slot}"] = fit_gate(outputs(backbone, self.data).cpu(), negatives.cpu())
        self.drop_state("task/")

    @answers(OwnPredictor)
    def predictor(self, request: OwnPredictor) -> Tensors:
        """Return a committee of the stored models, each with its gate."""
        if not self.stored:
            return {}
        rows = []
        biases = []
        for index, model in enumerate(self.stored):
            unknown = len(self.task.names) - len(model["head.bias"])
            gate = self._gate(index)
            rows += [functional.pad(model["head.weight"], (0, 0, 0, unknown)), gate[None, :-1]]
            biases += [functional.pad(model["head.bias"], (0, unknown), value=UNKNOWN), gate[-1:]]
        return committee_weights(self.stored, torch.cat(rows), torch.cat(biases))

    @property
    def current(self) -> str:
        return f"task/{self.task.index}/"

    @property
    def local(self) -> Tensors:
        """The model of the site's last round in this task, which is empty until its first."""
        return under(f"{self.current}local/", self.state)

    @cached_property
    def stored(self) -> list[Tensors]:
        models = takewhile(bool, (under(f"model/{index}/", self.state) for index in count()))
        return [move_all(model, self.job.compute.device) for model in models]

    @cached_property
    def matches(self) -> Tensor:
        return move(self.measured_matches, self.job.compute.device)

    @property
    def measured_matches(self) -> Tensor:
        """ρ_j: the mean of each stored gate over this task's images. It is measured once."""
        if f"{self.current}matches" not in self.state:
            matches = []
            for index in range(len(self.stored)):
                backbone = self._frozen(under(f"model/{index}/", self.state)).backbone
                gate = self._gate(index)
                matches.append((outputs(backbone, self.data).float() @ gate[:-1] + gate[-1]).sigmoid().mean())
            self.state[f"{self.current}matches"] = torch.stack(matches).float().cpu()
        return self.state[f"{self.current}matches"]

    @property
    def slot(self) -> int:
        """The index of the stored model that this task continues and replaces, or a new index if none matches."""
        matched = self.stored and self.measured_matches.max() >= self.options.match_threshold
        return int(self.measured_matches.argmax()) if matched else len(self.stored)

    def _gate(self, index: int) -> Tensor:
        return move(self.state[f"gate/{index}"], self.job.compute.device)

    def _frozen(self, weights: Tensors) -> Classifier:
        return freeze(Classifier(self.settings).load(weights), self.job.compute)
