"""FedCIL at a site: an ACGAN that replays its own earlier generator and keeps in step with the global one."""

import copy
from functools import cached_property
from typing import Literal

import torch

from can_flower.config import Weight
from can_flower.data.images import Batch
from can_flower.messages import Payload, Tensors, prefixed, under
from can_flower.methods.fedcil import BETAS, Acgan, ConditionalGenerator, GanOptions, GanParts, draw_labels
from can_flower.models.classifier import take_over
from can_flower.training.transfers import on_host
from client_app.learners.base import Learner
from client_app.learners.parts.adam import KeptAdam


class FedcilLearner(Learner):
    """FedCIL's site half.

    Its state has the generator and classes of its last round under ``last/``, and of its last task under ``past/``.
    """

    class Options(Learner.Options, GanOptions):
        cross_entropy: Literal["all"] = "all"
        consistency_weight: Weight = 1
        """The weight of the three consistency terms."""

    def build_companion(self) -> GanParts:
        return GanParts(self.settings, self.options, self.model, len(self.task.names))

    def train(self) -> Payload:
        if self.state.get("last/task", self.task.index) != self.task.index:
            self.state |= prefixed("past/", under("last/", self.state))
        options = self.options
        parts = self.companion
        classes = sorted({*self.past_classes, *self.data.labels.tolist()})
        guide = copy.deepcopy(parts.generator) if self.job.round != 1 and options.consistency_weight else None
        discriminator = [*self.model.parameters(), *parts.judge.parameters()]
        discriminator_optimiser = KeptAdam(self, "judge", discriminator, options.adam_lr, betas=BETAS)
        generator_optimiser = KeptAdam(self, "generator", parts.generator.parameters(), options.adam_lr, betas=BETAS)
        gan = Acgan(self.model.train(), parts, discriminator_optimiser, generator_optimiser, options)
        losses = []
        for batch in self.batches():
            genuine = [batch, self.replayed()] if self.past_classes else [batch]
            guides = self._guides(guide, batch) if guide else []
            losses.append(gan.step(genuine, guides, options.consistency_weight))
        discriminator_optimiser.keep()
        generator_optimiser.keep()
        self.state |= parts.generator.state_dict(prefix="last/generator/")
        self.state |= {"last/task": torch.tensor(self.task.index), "last/classes": torch.tensor(classes)}
        own = {"classes": torch.tensor(classes), "past_classes": torch.tensor(self.past_classes, dtype=torch.long)}
        own |= self.past_generator.state_dict(prefix="past/") if self.past_classes else {}
        self.repertoire = on_host(own | {"loss": torch.stack(losses).mean()})  # With the loss, to wait only once.
        return self.round_reply(self.repertoire.pop("loss").item())

    def round_answer(self) -> Tensors:
        return self.repertoire

    def replayed(self) -> Batch:
        """Generate a batch of the site's past classes with its last task's generator."""
        labels = draw_labels(self.past_classes, self.options.gan_batch_size, self.job.compute.device)
        return self.past_generator.batch(labels)

    @property
    def past_classes(self) -> list[int]:
        return self.state["past/classes"].tolist() if "past/classes" in self.state else []

    @cached_property
    def past_generator(self) -> ConditionalGenerator:
        generator = copy.deepcopy(self.companion.generator)
        take_over(generator, under("past/generator/", self.state))
        return generator

    def _guides(self, guide: ConditionalGenerator, batch: Batch) -> list[Batch]:
        """Generate the three batches of ``consistency_loss``. ``guide`` is the global generator."""
        size = self.options.gan_batch_size
        labels = draw_labels(range(len(self.task.names)), size, self.job.compute.device)
        alike = batch.labels[:size]
        # In one pass, so that the task's few classes do not decide the generator's BatchNorm statistics alone.
        images = guide.batch(torch.cat([alike, labels])).images.split([len(alike), size])
        return [Batch(images[0], alike), Batch(images[1], labels), self.companion.generator.batch(labels)]
