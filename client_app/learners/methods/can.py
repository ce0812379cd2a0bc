"""CAN at a site: profiling, replay and expertise (Eqs. 2, 6, 7, 9, 13 and 14)."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, count, islice
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.config import Count, PositiveShare, Weight
from can_flower.data.images import Batch, ImageSet
from can_flower.messages import Tensors
from can_flower.messages.exchange import answers
from can_flower.methods.can import Expertise, Profile, expertise, forgetting_weights
from can_flower.training import loop
from client_app.learners.base import Learner
from client_app.learners.parts.replay import BalanceOptions, Replay


class CanLearner(Learner):
    class Options(BalanceOptions):
        profile_steps: Count = 20
        """τ of Eq. 6: the steps that a site trains before it measures its forgetting."""
        epsilon: PositiveShare = 0.05
        """ε of Eq. 7: the lowest accuracy that counts."""
        class_count: Literal["task", "all"] = "all"
        """The n of Eqs. 13 and 14: ``all`` classes so far, or this ``task``'s."""
        feature_weight: Weight = 0
        """The weight of the squared error to the teacher's features on replay images."""

    replay = cached_property(Replay)

    def batches(self) -> Iterator[Batch]:
        batches = super().batches()
        return map(self.replay.prepare, batches) if self.job.compute.graphs and self.task.old_count else batches

    def loss(self, batch: Batch) -> Tensor:
        """Return the loss of Eq. 9, plus whichever of our additions have a weight."""
        if not self.task.old_count:
            return super().loss(batch)
        step = self.replay.step(batch)
        previous = self.replay.distillation(step)
        if weight := self.options.feature_weight:
            drift = functional.mse_loss(step.features[step.real :], step.replayed.teacher_features)
            previous = previous + weight * drift
        new = self.cross_entropy(step.logits[: step.real], batch.labels)
        classes = self.task.classes if self.options.class_count == "task" else self.task.names
        return self.options.balance(new, previous, self.task.old_count, len(classes)) + self.replay.head_loss(step)

    @answers(Profile)
    def profile(self, request: Profile) -> Tensors:
        """Train with the even buffer for τ steps, and return each old task's forgetting weight (Eqs. 6 and 7)."""
        job = self.job
        endless = chain.from_iterable(self.batches() for _ in count())
        batches = islice(endless, self.options.profile_steps)
        lr = job.settings.training.lr * job.settings.training.later_lr
        loop.train(self.model, self.loss, batches, lr, job.compute)
        probe = ImageSet.unpack(request.probe, job.compute)
        right = loop.outputs(self.model, probe).argmax(1) == probe.labels if len(probe) else probe.labels
        by_task = right.split(request.probe_sizes)
        accuracies = [int(each.sum()) / len(each) if len(each) else 1 for each in by_task]
        weights = forgetting_weights(accuracies, epsilon=self.options.epsilon)
        return {"weights": torch.tensor(weights, dtype=torch.float64)}

    @answers(Expertise)
    def score_classes(self, request: Expertise) -> Tensors:
        """Score this site's last local model: on its own images, and on its buffer for other classes (Eq. 2)."""
        classes = len(self.task.names)
        correct, counts = loop.correct_by_class(self.model, self.data, classes)
        if self.task.old_count:
            on_buffer = zip(*loop.correct_by_class(self.model, self.replay.buffer, classes), strict=True)
            for label, replayed in enumerate(on_buffer):
                if not counts[label]:
                    correct[label], counts[label] = replayed
        scores = [score or 0 for score in map(expertise, correct, counts)]
        return {"scores": torch.tensor(scores, dtype=torch.float64)}
