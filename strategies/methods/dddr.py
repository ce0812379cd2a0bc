"""DDDR (Liang et al., ECCV 2024) on the server: federated inversion of each class, and generation from it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from can_flower import seeds
from can_flower.compute import Compute
from can_flower.config import Count, Settings, Weight, Whole
from can_flower.console import track
from can_flower.data.augment import resize
from can_flower.data.images import ImageSet, normalisation
from can_flower.messages import PASS, Bundle, Payload
from can_flower.methods.dddr import Diffusion, DiffusionOptions, projection_head
from can_flower.models.classifier import Classifier
from can_flower.replay.budgets import take_turns
from strategies.parts.replay import ReplayStrategy
from strategies.replies import check_tensors
from strategies.sites import Exchange

GENERATED_AT_ONCE = 20


def mean_of_holders(table: Tensor, answers: Sequence[dict[str, Tensor]]) -> Tensor:
    """Each class's mean embedding over the sites that have the class. One that none has stays as it was."""
    held = torch.stack([answer["held"].bool() for answer in answers])[..., None]
    total = (torch.stack([answer["table"] for answer in answers]) * held).sum(0)
    return torch.where(held.any(0), total / held.sum(0).clamp(min=1), table)


class DddrStrategy(ReplayStrategy):
    """The companion is the projection head. ``generated`` has the current task's images until they join the pool."""

    class Options(ReplayStrategy.Options, DiffusionOptions):
        buffer_size: Count = 20_000
        inversion_rounds: Whole = 10
        images_per_class: Count = 200
        added_per_class: Whole = 50
        sampling_steps: Count = 50
        guidance: Weight = 10

    FROZEN = ("projection_width",)
    options: Options

    def __init__(self, settings: Settings, model: Classifier, compute: Compute) -> None:
        super().__init__(settings, model, compute)
        self.diffusion = Diffusion(self.options, compute.device)

    def before_task(self) -> None:
        super().before_task()
        self.share_companion(projection_head(self.model.width, self.options))
        generated = self._generate(self._invert())
        count = min(self.options.added_per_class, self.options.images_per_class) * len(self.task.classes)
        self.state.bundles |= {"generated": generated.pack(), "added": generated.subset(list(range(count))).pack()}

    def budgets(self, site: str) -> list[int]:
        """Never more than there is."""
        return [min(budget, len(queue)) for budget, queue in zip(self.pool.budgets(), self.pool.queues, strict=True)]

    def payload(self, site: str) -> Payload:
        return super().payload(site) | Payload(bundles={"added": self.state.bundles["added"]})

    def synthesise(self, seed: int) -> ImageSet:
        """This task's images, and those of the classes that it did not have."""
        del self.state.bundles["added"]
        generated = ImageSet.unpack(self.state.bundles.pop("generated"), self.compute)
        if not self.task.index:
            return generated
        others = sorted(set(range(self.task.old_count)) - set(self.task.classes))
        return generated.joined(self.pool.images.subset(take_turns(self.pool.images.labels.tolist(), others)))

    def _invert(self) -> Tensor:
        table = self.diffusion.first_embedding().cpu().repeat(len(self.task.classes), 1)
        shapes = {"table": table.shape, "held": table.shape[:1]}

        def read(reply: Payload) -> dict[str, Tensor]:
            tensors = reply.bundles["embeddings"].tensors()
            check_tensors(tensors, shapes)
            return tensors

        for number in track(range(self.options.inversion_rounds), "Inversion"):
            request = Payload({PASS: number}, {"embeddings": Bundle.of({"table": table})})
            answers = self.sites.ask(
                Exchange("inversion", read, required=True), dict.fromkeys(self.sites.holders, request)
            )
            table = mean_of_holders(table, list(answers.values()))
        return table

    def _generate(self, table: Tensor) -> ImageSet:
        """With the classes in turn, so that any prefix is balanced."""
        options, data = self.options, self.settings.data
        random = seeds.generator(self.compute.device, self.settings.seed, self.task.index, "generation")
        rows = torch.arange(len(table)).repeat(options.images_per_class)
        pixels = [
            resize(
                self.diffusion.generate(table[chunk], options.sampling_steps, options.guidance, random), data.image_size
            )
            for chunk in track(rows.split(GENERATED_AT_ONCE), "Generation")
        ]
        return ImageSet.of(torch.cat(pixels), torch.tensor(self.task.classes)[rows], *normalisation(data), self.compute)
