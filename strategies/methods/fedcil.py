"""FedCIL (Qi et al., ICLR 2023) on the server: after averaging, it consolidates on the sites' generators."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from can_flower.config import Whole
from can_flower.data.images import Batch
from can_flower.messages import COMPANION, Bundle, Payload, under
from can_flower.methods.fedcil import BETAS, Acgan, ConditionalGenerator, GanOptions, GanParts, draw_labels
from can_flower.models.classifier import Classifier
from strategies.continual import ContinualStrategy
from strategies.replies import Update, read_like

Offer = tuple[ConditionalGenerator, Sequence[int]]
"""A site's generator, and the classes that it has learnt."""


def balanced_batch(offers: Sequence[Offer], count: int, device: torch.device) -> Batch:
    """Labels uniform over all classes on offer, each made by a random one of the generators that know it."""
    labels = draw_labels(sorted({label for _, classes in offers for label in classes}), count, device)
    knows = torch.tensor([[label in classes for _, classes in offers] for label in labels.tolist()])
    makers = knows.float().multinomial(1)[:, 0].to(device)
    parts = [offers[maker][0].batch(labels[makers == maker]) for maker in makers.unique().tolist()]
    return Batch(*map(torch.cat, zip(*parts, strict=True)))


class FedcilStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options, GanOptions):
        consolidation_steps: Whole = 100

    FROZEN = ("gan_width",)
    options: Options

    def before_task(self) -> None:
        self.share_companion(self._parts())

    def check_reply(self, reply: Payload) -> None:
        classes, past = reply.values["classes"], reply.values["past_classes"]
        if not classes or not all(type(label) is int and 0 <= label < len(self.task.names) for label in classes + past):
            raise ValueError("its classes are not labels of this run")
        if past:
            read_like(reply.bundles["frozen"], under("generator.", self.state.bundles[COMPANION].tensors()))

    def combine(self, updates: dict[str, Update]) -> dict[str, Tensor]:
        options, device, replies = self.options, self.compute.device, [update.payload for update in updates.values()]
        model, parts = self.compute.place(Classifier(self.settings).load(super().combine(updates))), self._parts()
        parts.load_state_dict(self.state.bundles[COMPANION].tensors())
        current = [
            (self._generator(under("generator.", each.bundles[COMPANION].tensors())), each.values["classes"])
            for each in replies
        ]
        frozen = [
            (self._generator(each.bundles["frozen"].tensors()), each.values["past_classes"])
            for each in replies
            if each.values["past_classes"]
        ]
        trained = [each for each in (*model.parameters(), *parts.judge.parameters()) if each.requires_grad]
        optimisers = (
            torch.optim.Adam(each, options.adam_lr, BETAS) for each in (trained, parts.generator.parameters())
        )
        gan = Acgan(model.eval(), parts, *optimisers)  # BatchNorm's statistics must stay those of real images.
        for _ in range(options.consolidation_steps):
            genuine = [balanced_batch(offers, options.gan_batch_size, device) for offers in (current, frozen) if offers]
            gan.step(genuine, genuine[0].labels)
        self.state.bundles[COMPANION] = Bundle.of(parts.state_dict())
        return model.state_dict()

    def _parts(self) -> GanParts:
        return self.compute.place(GanParts(self.settings, self.options, self.model, len(self.task.names)))

    def _generator(self, weights: Mapping[str, Tensor]) -> ConditionalGenerator:
        generator = self._parts().generator
        generator.load_state_dict(weights)
        return generator
