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
        replay_views: Whole = 8
        replay_ratio: Positive = 1
        head_balance: Weight = 0
        replay_ce: Weight = 0
        real_feature: Weight = 0
        separate: bool = False

    options: Options

    def loss(self, batch: Batch) -> Tensor:
        if not self.task.old_count:
            return super().loss(batch)
        options, teacher, real = self.options, self.teacher, len(batch.labels)
        replay = self.replay.take(max(1, round(real * options.replay_ratio)))
        if options.separate:
            features = torch.cat([self.model.backbone(replay.images), self.model.backbone(batch.images)][::-1])
        else:
            features = self.model.backbone(torch.cat([batch.images, replay.images]))
        logits = self.model.head(features)

        new = self.cross_entropy(logits[:real], batch.labels)
        previous = distillation_loss(logits[real:], teacher.head(replay.teacher_features), options.temperature)
        if options.feature_weight:
            drift = functional.mse_loss(features[real:], replay.teacher_features)
            previous = previous + options.feature_weight * drift
        if options.real_distillation:
            old = teacher.backbone(batch.images)
            on_real = distillation_loss(logits[:real], teacher.head(old), options.temperature)
            previous = previous + options.real_distillation * on_real
            if options.real_feature:
                previous = previous + options.real_feature * functional.mse_loss(features[:real], old)
        loss = replay_loss(new, previous, self.weights)
        labels = torch.cat([batch.labels, replay.labels])
        if options.head_weight:
            head_logits = self.model.head(features.detach()) + self.log_prior
            loss = loss + options.head_weight * functional.cross_entropy(head_logits, labels)
        if options.replay_ce:
            loss = loss + options.replay_ce * functional.cross_entropy(logits + self.log_prior, labels)
        return loss

    @cached_property
    def log_prior(self) -> Tensor:
        classes = len(self.task.names)
        if not self.job.settings.training.logit_adjustment:
            return torch.zeros(classes)
        counts = self.data.class_counts(classes) + self.buffer.class_counts(classes) * (
            len(self.data) * self.options.replay_ratio / len(self.buffer)
        )
        prior = counts.log1p()
        prior[self.task.old_count :] += self.options.head_balance
        return prior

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
