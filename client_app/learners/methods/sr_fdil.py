"""SR-FDIL at a site: a local and a global score decide which images it keeps."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.config import Count, Share
from can_flower.messages import Tensors, prefixed, under
from can_flower.messages.exchange import answers
from can_flower.messages.training import End
from can_flower.methods.sr_fdil import GAN_SIZE, Gan, Importance, discriminator
from can_flower.models.generator import CODE_LENGTH, Decoder, GeneratorSettings
from can_flower.training.loop import descend, outputs
from client_app.learners.base import Learner
from client_app.learners.parts.memory import MemoryOptions, remember_best, with_memory

GAN_WIDTH = 32
GAN_LR = 2e-4
GAN_BATCH_SIZE = 32


def local_scores(features: Tensor, labels: Tensor) -> Tensor:
    """Return S_l, the cosine between each image's features and the mean of its class (survey, Eq. 12)."""
    sums = features.new_zeros(int(labels.max()) + 1, features.shape[1]).index_add_(0, labels, features)
    return functional.cosine_similarity(features, sums[labels])


def fused_scores(local: Tensor, shared: Tensor, local_weight: float) -> Tensor:
    """Return γ·S_l + (1 − γ)·S_g, with each score first rescaled to run from 0 to 1."""
    local, shared = ((each - each.min()) / (each.max() - each.min()).clamp(min=1e-12) for each in (local, shared))
    return local_weight * local + (1 - local_weight) * shared


def shrunk(images: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(images, min(images.shape[-1], GAN_SIZE))


class SrFdilLearner(Learner):
    class Options(MemoryOptions):
        local_share: Share = 0.5
        """γ: the weight of the likeness to the class's prototype, against the discriminator's score."""
        prefer: Literal["atypical", "typical"] = "atypical"
        """Which images the discriminator's score favours: ``atypical``, as the survey's sign gives, or ``typical``."""
        gan_steps: Count = 50
        """GAN steps at a site in each of its rounds."""

    training_images = with_memory

    @answers(Gan)
    def train_gan(self, request: Gan) -> Tensors:
        """Train the shared discriminator against a generator that stays here."""
        job = self.job
        judge = self.load_received("discriminator", discriminator())
        decoder = Decoder(min(job.settings.data.image_size, GAN_SIZE), GeneratorSettings(width=GAN_WIDTH))
        if stored := under("generator/", self.state):
            decoder.load_state_dict(stored)
        generator = job.compute.place(nn.Sequential(decoder, nn.Sigmoid()))
        judge_optimiser = torch.optim.Adam(judge.parameters(), GAN_LR, (0.5, 0.999))
        generator_optimiser = torch.optim.Adam(generator.parameters(), GAN_LR, (0.5, 0.999))
        for _ in range(self.options.gan_steps):
            real = shrunk(self.data.draw(GAN_BATCH_SIZE, job.settings.data.augmentation, job.random).images)
            codes = torch.randn(GAN_BATCH_SIZE, CODE_LENGTH, generator=job.random, device=job.compute.device)
            fake = self.data.as_input(255 * generator(codes).permute(0, 2, 3, 1))
            losses = functional.softplus(-judge(real)) + functional.softplus(judge(fake.detach()))
            descend(judge_optimiser, losses.mean())
            descend(generator_optimiser, functional.softplus(-judge(fake)).mean())
        self.state |= prefixed("generator/", decoder.state_dict())
        return judge.state_dict()

    @answers(End)
    def end_task(self, request: End) -> None:
        remember_best(self, self.scores(), self.options.buffer_size)

    @answers(Importance)
    def importance(self, request: Importance) -> Tensors:
        return {"score": self.scores().mean().clamp(0, 1)}

    @torch.no_grad()
    def scores(self) -> Tensor:
        """Return each image's fused score.

        S_g is 1 − D(x) (survey, Eq. 13), or D(x) if typical images are preferred.
        """
        judge = self.load_received("discriminator", discriminator())
        typical = torch.cat([judge(shrunk(batch.images)) for batch in self.data.in_order()]).sigmoid()
        local = local_scores(outputs(self.model.backbone, self.data), self.data.labels)
        shared = typical if self.options.prefer == "typical" else 1 - typical
        return fused_scores(local, shared, self.options.local_share)
