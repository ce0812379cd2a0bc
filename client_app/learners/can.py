"""CAN at a site: profiling, replay and expertise (Eqs. 2, 6, 7, 9, 13 and 14)."""

from functools import cached_property
from itertools import chain, count, islice
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from can_flower import metrics, seeds, training
from can_flower.config import Count, Positive, PositiveShare, Weight, Whole
from can_flower.data.images import Batch, ImageSet
from can_flower.messages import Payload
from can_flower.models.classifier import Classifier
from can_flower.replay.budgets import forgetting_weights
from can_flower.replay.experts import expertise
from can_flower.replay.losses import distillation_loss, loss_weights, replay_loss
from can_flower.replay.stream import ReplayStream, Views
from client_app import warm
from client_app.learners.base import Learner


class CanLearner(Learner):
    class Options(Learner.Options):
        profile_steps: Count = 20
        epsilon: PositiveShare = 0.05
        temperature: Positive = 2
        alpha_current: Positive = 0.2
        alpha_base: Weight = 0.4
        class_count: Literal["task", "all"] = "all"
        feature_weight: Weight = 0
        head_weight: Weight = 0
        real_distillation: Weight = 0
        head_margin: float = 0
        replay_views: Whole = 8

    options: Options

    def loss(self, batch: Batch) -> Tensor:
        """Eq. 9, on as many replay images as real ones, with whichever of our additions have a weight."""
        if not self.task.old_count:
            return super().loss(batch)
        options, real = self.options, len(batch.labels)
        replay = self.replay.take(real)
        # In one pass, BatchNorm sees the same mix in training that its running statistics describe later.
        features = self.model.backbone(torch.cat([batch.images, replay.images]))
        logits = self.model.head(features)

        previous = distillation_loss(logits[real:], self.teacher.head(replay.teacher_features), options.temperature)
        if options.feature_weight:
            previous = previous + options.feature_weight * functional.mse_loss(features[real:], replay.teacher_features)
        if options.real_distillation:
            on_real = distillation_loss(logits[:real], self.teacher(batch.images), options.temperature)
            previous = previous + options.real_distillation * on_real
        loss = replay_loss(self.cross_entropy(logits[:real], batch.labels), previous, self.weights)
        if options.head_weight:
            head_logits = self.model.head(features.detach()) + self._head_offsets
            labels = torch.cat([batch.labels, replay.labels])
            loss = loss + options.head_weight * functional.cross_entropy(head_logits, labels)
        return loss

    @cached_property
    def _head_offsets(self) -> Tensor:
        """What the head's loss adds to the logits. The head unlearns it, so a class that is raised here is lowered."""
        classes = len(self.task.names)
        offsets = torch.zeros(classes, device=self.job.compute.device)
        if self.job.settings.training.logit_adjustment:
            replayed = self.buffer.class_counts(classes) * (len(self.data) / len(self.buffer))
            offsets = (self.data.class_counts(classes) + replayed).log1p()
        offsets[self.task.old_count :] += self.options.head_margin
        return offsets

    def answer_profile(self) -> Payload:
        """Train on the even buffer for τ steps, then see what is left of each old task (Eqs. 6 and 7)."""
        job = self.job
        batches = islice(chain.from_iterable(self.batches() for _ in count()), self.options.profile_steps)
        training.train(self.model, self.loss, batches, job.settings.training.lr, job.compute)
        probe = ImageSet.unpack(job.request.bundles["probe"], job.compute)
        correct, counts = training.score(self.model, probe, len(self.task.names), job.compute)
        percents = [metrics.accuracy(correct, counts, classes) for classes in self.task.old_tasks]
        accuracies = [1 if percent is None else percent / 100 for percent in percents]
        return Payload({"weights": forgetting_weights(accuracies, epsilon=self.options.epsilon)})

    def answer_expertise(self) -> Payload:
        """Score this site's last local model: on its own images, and on its buffer for other classes (Eq. 2)."""
        classes, compute = len(self.task.names), self.job.compute
        correct, counts = training.score(self.model, self.data, classes, compute)
        if self.task.old_count:
            for label, replayed in enumerate(
                zip(*training.score(self.model, self.buffer, classes, compute), strict=True)
            ):
                if not counts[label]:
                    correct[label], counts[label] = replayed
        return Payload({"scores": list(map(expertise, correct, counts))})

    @cached_property
    def teacher(self) -> Classifier:
        return self.frozen("teacher")

    @cached_property
    def buffer(self) -> ImageSet:
        return ImageSet.unpack(self.job.request.bundles["buffer"], self.job.compute)

    @cached_property
    def weights(self) -> tuple[float, float]:
        options, task = self.options, self.task
        classes = len(task.classes if options.class_count == "task" else task.names)
        return loss_weights(task.old_count, classes, alpha_current=options.alpha_current, alpha_base=options.alpha_base)

    @cached_property
    def replay(self) -> ReplayStream:
        job = self.job
        return ReplayStream(self.buffer, self.teacher, self._views(), job.settings.data.augmentation, job.random)

    def _views(self) -> Views | None:
        """Stored views pay only in training, and only if a task replays each of them at least twice."""
        job, views = self.job, self.options.replay_views
        replayed = job.settings.training.rounds * job.settings.training.epochs * len(self.data)
        if not views or not job.round or replayed < 2 * views * len(self.buffer):
            return None
        purpose = (job.settings.seed, self.task.index, job.site, "views")
        digests = [job.request.bundles[name].digest for name in ("buffer", "teacher")]
        random = seeds.generator(job.compute.device, *purpose)
        return warm.keep(
            ("views", job.site),
            (purpose, digests, job.settings, job.compute),
            lambda: Views.of(self.buffer, self.teacher, views, job.settings.data.augmentation, random),
        )
