"""TARGET at a site: distillation on the synthetic images."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from torch import Tensor

from can_flower.config import Weight
from can_flower.data.images import Batch
from client_app.learners.base import Learner
from client_app.learners.parts.replay import Replay, ReplayOptions


class TargetLearner(Learner):
    class Options(ReplayOptions):
        distillation_weight: Weight = 25
        """The weight of distillation."""
        one_pass: bool = False
        short_epochs: bool = False
        """End an epoch when the buffer has been gone through, as the authors' code does."""

    replay = cached_property(Replay)

    def loss(self, batch: Batch) -> Tensor:
        if not self.task.old_count:
            return super().loss(batch)
        step = self.replay.step(batch)
        distilled = self.options.distillation_weight * self.replay.distillation(step) / self.options.temperature**2
        return self.cross_entropy(step.logits[: step.real], batch.labels) + distilled + self.replay.head_loss(step)

    def batches(self) -> Iterator[Batch]:
        """Yield a round's batches. With ``short_epochs``, an epoch ends after one pass over the buffer."""
        settings = self.settings
        steps = None
        if self.options.short_epochs and self.task.old_count:
            size = self.options.replay_batch_size or settings.training.batch_size
            steps = math.ceil(len(self.replay.buffer) / size)
        for _ in range(settings.training.epochs):
            yield from islice(self.data.epochs(1, settings, self.job.random), steps)
