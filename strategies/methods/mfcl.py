"""MFCL (Babakniya et al., NeurIPS 2023) on the server: one generator, trained further after each task."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.config import Positive, Weight
from can_flower.console import track
from can_flower.messages import Bundle, Payload
from can_flower.methods import mfcl
from can_flower.models.classifier import freeze
from can_flower.replay.prior import BatchNormPrior
from can_flower.training.loop import descend
from can_flower.training.transfers import move
from strategies.continual import ContinualStrategy
from strategies.teacher import keep_teacher, teacher_and

SMOOTHNESS_WEIGHT = 1e-3


def diversity_loss(logits: Tensor) -> Tensor:
    """Return 1 − H(p̄)/log C, where p̄ is the batch's mean prediction."""
    mean_prediction = logits.softmax(1).mean(0).clamp(min=1e-12)
    entropy = torch.special.entr(mean_prediction).sum()
    return 1 - entropy / math.log(max(2, logits.shape[1]))


def statistics_divergence(running: Tensor, batch: Tensor) -> Tensor:
    """Return the mean over channels of KL(running ‖ batch). Each is a row of means and a row of variances."""
    running_variance = running[1] + 1e-8
    batch_variance = batch[1] + 1e-8
    ratio = (running_variance + (running[0] - batch[0]).square()) / batch_variance
    return ((batch_variance / running_variance).log() - 1 + ratio).mean() / 2


def smoothness_loss(images: Tensor) -> Tensor:
    """Return the squared error between images and their blur by a 5×5 kernel proportional to exp(−distance²/4)."""
    side = (-torch.arange(-2, 3, dtype=images.dtype, device=images.device).square() / 4).softmax(0)
    kernel = side.outer(side).expand(3, 1, 5, 5)
    return functional.mse_loss(images, functional.conv2d(functional.pad(images, [2] * 4, "reflect"), kernel, groups=3))


class MfclStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options, mfcl.GeneratorOptions):
        statistics_weight: Weight = 50
        """The weight of the divergence from the BatchNorm statistics."""
        confidence_temperature: Positive = 1000
        """The temperature of the generator's cross-entropy."""

    def payload(self, site: str) -> Payload:
        return teacher_and(self, "generator")

    def after_task(self) -> None:
        """Keep the global model as the teacher, and train the generator further against it."""
        keep_teacher(self)
        options = self.options
        schedule = self.options.synthesis
        compute = self.compute
        generator = mfcl.generator(self.settings, options)
        teacher = freeze(self.model, compute, fold=False)
        if "generator" in self.state.bundles:
            generator.load_state_dict(self.state.bundles["generator"].tensors())
        prior = BatchNormPrior(teacher, momentum=0)
        optimiser = torch.optim.Adam(compute.place(generator).parameters(), schedule.lr)
        for _ in track(range(schedule.steps), "Generator"):
            with compute.autocast():
                images = generator(move(torch.randn(schedule.batch_size, mfcl.NOISE_LENGTH), compute.device)).float()
                logits = teacher(images).float()
            loss = functional.cross_entropy(logits / options.confidence_temperature, logits.argmax(1))
            loss = loss + diversity_loss(logits) + SMOOTHNESS_WEIGHT * smoothness_loss(images)
            for layer, statistics in prior.latest.items():
                divergence = statistics_divergence(prior.targets[layer], statistics)
                loss = loss + options.statistics_weight * divergence / len(prior.latest)
            descend(optimiser, loss)
        self.state.bundles["generator"] = Bundle.of(generator.state_dict())
