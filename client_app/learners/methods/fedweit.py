"""FedWeIT at a site. A layer's weight in a task is B·σ(m) + A + Σ α·A⁽ⁱ⁾ (survey, Eq. 23)."""

import math
from functools import cached_property

import torch
from torch import Tensor

from can_flower.config import Positive, Share, Weight
from can_flower.data.images import Batch
from can_flower.messages import Payload, Tensors, prefixed, under
from can_flower.messages.exchange import answers
from can_flower.messages.training import OwnPredictor
from can_flower.methods.fedweit import Adaptives, body_weights, by_channel
from can_flower.models.committee import UNKNOWN, committee_weights
from can_flower.training.loop import descend
from can_flower.training.transfers import move_all
from client_app.learners.base import Job, Learner
from client_app.learners.parts.adam import KeptAdam


def own_weight(base: Tensor, mask: Tensor, adaptive: Tensor) -> Tensor:
    """Return B·σ(m) + A: the masked base plus the task-adaptive weight."""
    return base * by_channel(mask.sigmoid(), base) + adaptive


def transfer(attention: Tensor, adaptives: Tensor) -> Tensor:
    """Return Σ α_i·A⁽ⁱ⁾: the task-adaptive weights that the site received, weighted by its attention."""
    return torch.tensordot(attention, adaptives, dims=1)


def sparse(adaptive: Tensor, threshold: float) -> Tensor:
    """Zero the entries whose size is not above the threshold."""
    return adaptive * (adaptive.abs() > threshold)


class FedweitLearner(Learner):
    """FedWeIT's site half.

    Its state has ``base/``, and under each task's number its ``mask/``, ``adaptive/``, ``attention/``, ``transfer/``,
    the ``snapshot/`` that later tasks hold it to, and the ``rest/`` of the model.
    """

    class Options(Learner.Options):
        adam_lr: Positive = 1e-3 / 3
        """Adam's peak learning rate, in place of SGD."""
        sparsity: Weight = 1e-3
        """λ1, and the size below which a task's weight is zeroed."""
        mask_sparsity: Weight = 0
        """The weight of the same penalty on the masks."""
        retention: Weight = 100
        """λ2, which holds the old tasks' layers in place."""
        decay: Weight = 1e-4
        """The weight of the L2 penalty."""
        withheld_share: Share = 0.3
        """The fraction of the base's channels that a site does not send."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.now = self.task.index
        self.live: Tensors = {}

    @cached_property
    def body(self) -> Tensors:
        return body_weights(self.model)

    @property
    def learnt(self) -> list[int]:
        """The tasks that this site has taken part in."""
        return [task for task in range(self.now + 1) if f"{task}/rest/head.bias" in self.state]

    def train(self) -> Payload:
        sent = prefixed("", self.model.state_dict())
        if self.now not in self.learnt:
            self._start_task(sent)
        self._load_state(sent)
        rest = [each for name, each in self.model.named_parameters() if name not in self.body]
        optimiser = KeptAdam(self, "all", [*self.live.values(), *rest], self.options.adam_lr)
        self.model.train()
        losses = [descend(optimiser, self.loss(batch)) for batch in self.batches()]
        loss = torch.stack(losses).mean().item()
        optimiser.keep()
        self._store_state()
        return self._upload(sent, loss)

    def loss(self, batch: Batch) -> Tensor:
        with self.job.compute.autocast():
            weights = {name: self._own(self.now, name) + self._transfer(name) for name in self.body}
            logits = torch.func.functional_call(self.model, weights, batch.images)
        return self.cross_entropy(logits.float(), batch.labels) + self.penalty()

    def penalty(self) -> Tensor:
        """Return the sum of the sparsity, weight decay and retention terms."""
        options = self.options
        live = self.live
        terms = []
        for name in self.body:
            mask = live[f"{self.now}/mask/{name}"]
            adaptive = live[f"{self.now}/adaptive/{name}"]
            terms += [options.sparsity * adaptive.abs().sum(), options.mask_sparsity * mask.abs().sum()]
            decayed = [mask, adaptive] if self.old_tasks else [mask, adaptive, live[f"base/{name}"]]
            terms += [options.decay / 2 * each.square().sum() for each in decayed]
            for task in self.old_tasks:
                terms.append(options.sparsity * live[f"{task}/adaptive/{name}"].abs().sum())
                drift = self._own(task, name) - live[f"{task}/snapshot/{name}"]
                terms.append(options.retention / 2 * drift.square().sum())
        return torch.stack(terms).sum()

    @answers(Adaptives)
    def end_task(self, request: Adaptives) -> Tensors:
        """Return the task's sparse adaptive weights. A site that was never chosen first trains for one round."""
        if self.now not in self.learnt:
            self.train()
        self.drop_state("adam/")
        own = under(f"{self.now}/adaptive/", self.state)
        return {name: sparse(each, self.options.sparsity) for name, each in own.items()}

    @answers(OwnPredictor)
    def predictor(self, request: OwnPredictor) -> Tensors:
        """Return a committee of the tasks' models, in which a class's logit is the mean over tasks that had it."""
        if not (tasks := self.learnt):
            return {}
        models = [self._weights_of(task) for task in tasks]
        classes = len(self.task.names)
        weight = torch.zeros(classes, len(tasks), models[0]["head.weight"].shape[1])
        bias = torch.zeros(classes)
        votes = torch.zeros(classes)
        for member, (task, model) in enumerate(zip(tasks, models, strict=True)):
            rows = [self.task.labels[name] for name in self.task.history[task]]
            weight[rows, member] = model["head.weight"][rows]
            bias[rows] += model["head.bias"][rows]
            votes[rows] += 1
        weight = weight.flatten(1) / votes.clamp(min=1)[:, None]
        bias = torch.where(votes > 0, bias / votes, UNKNOWN)
        return committee_weights(models, weight, bias)

    @cached_property
    def old_tasks(self) -> list[int]:
        return self.learnt[:-1]

    @cached_property
    def received_adaptives(self) -> Tensors:
        """For each layer, every site's adaptive of the last task, stacked."""
        if bundle := self.job.request.bundles.get("adaptives"):
            return move_all(bundle.tensors(), self.job.compute.device)
        return {name: each.new_zeros(0, *each.shape) for name, each in self.body.items()}

    def _start_task(self, sent: Tensors) -> None:
        """Snapshot the old tasks' weights, and initialise this task's mask, adaptive weights and attention."""
        state = self.state
        for name in self.body:
            base = state.setdefault(f"base/{name}", sent[name].clone())
            first = state.setdefault(f"initial/{name}", base.clone())
            for task in self.learnt:
                mask = state[f"{task}/mask/{name}"]
                adaptive = state[f"{task}/adaptive/{name}"]
                state[f"{task}/snapshot/{name}"] = own_weight(base, mask, adaptive)
            state[f"{self.now}/adaptive/{name}"] = first / 3
            for part, size in [("mask", len(base)), ("attention", len(self.received_adaptives[name]))]:
                state[f"{self.now}/{part}/{name}"] = torch.randn(size) / math.sqrt(max(1, size))
        state |= prefixed(f"{self.now}/rest/", {name: each for name, each in sent.items() if name not in self.body})

    def _load_state(self, sent: Tensors) -> None:
        """Put the state on the device, with the global base wherever that is not zero."""
        device = self.job.compute.device
        trained = ["base", f"{self.now}/mask", f"{self.now}/attention"]
        trained += [f"{task}/adaptive" for task in self.learnt]
        parts = trained + [f"{task}/{part}" for task in self.old_tasks for part in ("mask", "snapshot")]
        for name in self.body:
            self.state[f"base/{name}"] = torch.where(sent[name] != 0, sent[name], self.state[f"base/{name}"])
        wanted = {(part, name): self.state[f"{part}/{name}"] for name in self.body for part in parts}
        for (part, name), stored in move_all(wanted, device).items():
            placed = torch.empty_like(self.body[name]).copy_(stored) if stored.ndim > 1 else stored.clone()
            self.live[f"{part}/{name}"] = placed.requires_grad_(part in trained and bool(stored.numel()))
        self.model.load_state_dict(move_all(under(f"{self.now}/rest/", self.state), device), strict=False)

    def _store_state(self) -> None:
        """Copy what this round has trained back into the state."""
        weights = self.model.state_dict()
        rest = {f"{self.now}/rest/{name}": each for name, each in weights.items() if name not in self.body}
        transfers = {f"{self.now}/transfer/{name}": self._transfer(name) for name in self.body}
        self.state |= prefixed("", self.live | rest | transfers)

    def _upload(self, sent: Tensors, loss: float) -> Payload:
        """Return the reply with the base's chosen channels. What stays at the site goes back as it came."""
        masks = self._sent_channels()
        bases = {name: self.state[f"base/{name}"] * by_channel(mask, self.body[name]) for name, mask in masks.items()}
        self.model.load(sent | bases)
        return self.round_reply(loss)

    def round_answer(self) -> Tensors:
        return {name: each.byte() for name, each in self._sent_channels().items()}

    def _sent_channels(self) -> Tensors:
        """Return, for each layer, which channels have the largest masks."""
        sizes = {name: self.state[f"{self.now}/mask/{name}"].abs() for name in self.body}
        return {name: each >= each.quantile(self.options.withheld_share) for name, each in sizes.items()}

    def _own(self, task: int, name: str) -> Tensor:
        return own_weight(*(self.live[f"{part}/{name}"] for part in ("base", f"{task}/mask", f"{task}/adaptive")))

    def _transfer(self, name: str) -> Tensor:
        return transfer(self.live[f"{self.now}/attention/{name}"], self.received_adaptives[name])

    def _weights_of(self, task: int) -> Tensors:
        """Return the whole model's weights for one task."""
        own = under(f"{task}/", self.state)
        weights = under("rest/", own)
        for name, base in under("base/", self.state).items():
            adaptive = sparse(own[f"adaptive/{name}"], self.options.sparsity)
            weights[name] = own_weight(base, own[f"mask/{name}"], adaptive) + own[f"transfer/{name}"]
        return weights
