"""CAN at a site: profiling, replay and expertise (Eqs. 2, 6, 7, 9, 13 and 14)."""

from functools import cached_property
from itertools import chain, count, islice
from typing import Literal

from torch import Tensor
from torch.nn import functional

from can_flower import training
from can_flower.config import Count, Positive, PositiveShare, Weight
from can_flower.data.images import Batch, ImageSet
from can_flower.messages import Payload
from can_flower.replay.budgets import forgetting_weights
from can_flower.replay.experts import expertise
from can_flower.replay.losses import loss_weights, replay_loss
from client_app.learners.base import Learner
from client_app.learners.parts.replay import Replay, ReplayOptions


class CanLearner(Learner):
    class Options(ReplayOptions):
        profile_steps: Count = 20
        epsilon: PositiveShare = 0.05
        alpha_current: Positive = 0.2
        alpha_base: Weight = 0.4
        class_count: Literal["task", "all"] = "all"
        feature_weight: Weight = 0

    options: Options

    def loss(self, batch: Batch) -> Tensor:
        """Eq. 9, with whichever of our additions have a weight."""
        if not self.task.old_count:
            return super().loss(batch)
        step = self.replay.step(batch)
        previous = self.replay.distillation(step)
        if weight := self.options.feature_weight:
            previous = previous + weight * functional.mse_loss(
                step.features[step.real :], step.replayed.teacher_features
            )
        new = self.cross_entropy(step.logits[: step.real], batch.labels)
        return replay_loss(new, previous, self.weights) + self.replay.head_loss(step)

    def answer_profile(self) -> Payload:
        """Train on the even buffer for τ steps, then see what is left of each old task (Eqs. 6 and 7)."""
        job = self.job
        batches = islice(chain.from_iterable(self.batches() for _ in count()), self.options.profile_steps)
        training.train(self.model, self.loss, batches, job.settings.training.lr, job.compute)
        probe = ImageSet.unpack(job.request.bundles["probe"], job.compute)
        right = training.outputs(self.model, probe).argmax(1) == probe.labels if len(probe) else probe.labels
        by_task = right.split(job.request.values["probe_sizes"])
        accuracies = [int(each.sum()) / len(each) if len(each) else 1 for each in by_task]
        return Payload({"weights": forgetting_weights(accuracies, epsilon=self.options.epsilon)})

    def answer_expertise(self) -> Payload:
        """Score this site's last local model: on its own images, and on its buffer for other classes (Eq. 2)."""
        classes, compute = len(self.task.names), self.job.compute
        correct, counts = training.score(self.model, self.data, classes, compute)
        if self.task.old_count:
            on_buffer = zip(*training.score(self.model, self.replay.buffer, classes, compute), strict=True)
            for label, replayed in enumerate(on_buffer):
                if not counts[label]:
                    correct[label], counts[label] = replayed
        return Payload({"scores": list(map(expertise, correct, counts))})

    @cached_property
    def replay(self) -> Replay:
        return Replay(self, self.options)

    @cached_property
    def weights(self) -> tuple[float, float]:
        options, task = self.options, self.task
        classes = len(task.classes if options.class_count == "task" else task.names)
        return loss_weights(task.old_count, classes, alpha_current=options.alpha_current, alpha_base=options.alpha_base)
