"""FedCIL (Qi et al., ICLR 2023) on the server: after averaging, it consolidates on the sites' generators."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch

from can_flower.config import Whole
from can_flower.data.images import Batch
from can_flower.messages import COMPANION, Bundle, Tensors, under
from can_flower.messages.training import Update
from can_flower.methods.fedcil import BETAS, Acgan, ConditionalGenerator, GanOptions, GanParts, draw_labels
from can_flower.models.classifier import Classifier
from strategies.continual import ContinualStrategy

BATCHES_AT_ONCE = 10
"""A generator normalises by its batch's statistics, which the few images that it adds to one batch would not give."""

SiteGenerator = tuple[ConditionalGenerator, Sequence[int]]
"""A site's generator, and the classes that it has learnt."""


def balanced_batch(generators: Sequence[SiteGenerator], count: int, device: torch.device) -> Batch:
    """Generate a batch with uniform labels, each image by a random one of the generators that know its class."""
    labels = draw_labels(sorted({label for _, classes in generators for label in classes}), count, device)
    knows = torch.tensor([[label in classes for _, classes in generators] for label in labels.tolist()])
    makers = knows.float().multinomial(1)[:, 0].to(device)
    parts = [generators[maker][0].batch(labels[makers == maker]) for maker in makers.unique().tolist()]
    return Batch(*map(torch.cat, zip(*parts, strict=True)))


def balanced_batches(generators: Sequence[SiteGenerator], size: int, device: torch.device) -> Iterator[Batch]:
    """Yield such batches without end."""
    while True:
        images, labels = balanced_batch(generators, BATCHES_AT_ONCE * size, device)
        for rows in torch.randperm(len(labels), device=device).split(size):
            yield Batch(images[rows], labels[rows])


class FedcilStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options, GanOptions):
        consolidation_steps: Whole = 100
        """ACGAN steps on the server after each round."""

    def before_task(self) -> None:
        self.share_companion(self._parts())

    def round_fields(self) -> dict[str, Any]:
        return {"classes": len(self.task.names)}

    def combine(self, updates: dict[str, Update]) -> Tensors:
        """Average the updates, and then train the mean ACGAN on images from the sites' generators."""
        options = self.options
        device = self.compute.device
        mean = super().combine(updates)
        if not options.consolidation_steps:
            return mean
        model = self.compute.place(Classifier(self.settings).load(mean))
        parts = self._parts()
        parts.load_state_dict(self.state.bundles[COMPANION].tensors())
        replies = [(update.parts[COMPANION], update.answer) for update in updates.values()]
        current = [(self._generator(under("generator.", gan)), own["classes"].tolist()) for gan, own in replies]
        pasts = [own for _, own in replies if len(own["past_classes"])]
        frozen = [(self._generator(under("past/", own)), own["past_classes"].tolist()) for own in pasts]
        trained = [each for each in (*model.parameters(), *parts.judge.parameters()) if each.requires_grad]
        adam = partial(torch.optim.Adam, lr=options.adam_lr, betas=BETAS)
        # BatchNorm's statistics must stay those of real images.
        gan = Acgan(model.eval(), parts, adam(trained), adam(parts.generator.parameters()), options)
        streams = [balanced_batches(group, options.gan_batch_size, device) for group in (current, frozen) if group]
        for genuine in islice(zip(*streams, strict=True), options.consolidation_steps):
            gan.step(genuine)
        self.state.bundles[COMPANION] = Bundle.of(parts.state_dict())
        return model.state_dict()

    def _parts(self) -> GanParts:
        return self.compute.place(GanParts(self.settings, self.options, self.model, len(self.task.names)))

    def _generator(self, weights: Tensors) -> ConditionalGenerator:
        generator = self._parts().generator
        generator.load_state_dict(weights)
        return generator
