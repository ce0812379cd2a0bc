"""DDDR (Liang et al., ECCV 2024) on the server: federated inversion of each class, and generation from it."""

from functools import cached_property

import torch
from torch import Tensor

from can_flower.config import Count, Weight, Whole
from can_flower.console import track
from can_flower.data.images import ImageSet, normalisation
from can_flower.data.pictures import resize
from can_flower.messages import Bundle, Payload, Tensors
from can_flower.methods.dddr import Diffusion, DiffusionOptions, Embeddings, projection_head
from can_flower.replay.budgets import take_turns
from can_flower.training import seeds
from strategies.continual import ContinualStrategy
from strategies.replay.buffers import BufferOptions, Buffers

GENERATED_AT_ONCE = 20


def mean_of_holders(table: Tensor, sums: Tensors) -> Tensor:
    """Return each class's mean embedding over the sites that have the class, or its old one if none has."""
    holders = sums["held"][:, None]
    return torch.where(holders > 0, sums["table"] / holders.clamp(min=1), table)


class DddrStrategy(ContinualStrategy):
    """DDDR's server half. The companion is the projection head.

    In the state, ``generated`` holds the current task's images until they join the pool.
    """

    class Options(BufferOptions, DiffusionOptions):
        buffer_size: Count = 20_000
        inversion_rounds: Whole = 10
        """Rounds that learn the embeddings, at each task's start."""
        images_per_class: Count = 200
        """Images generated for each class. The buffer takes them all, up to its size."""
        added_per_class: Whole = 50
        """How many generated images of a class join a site's real images."""
        sampling_steps: Count = 50
        """DDIM steps."""
        guidance: Weight = 10
        """The scale of classifier-free guidance."""

    buffers = cached_property(Buffers)

    def open_resources(self) -> None:
        self.diffusion = Diffusion(self.options, self.compute.device)

    def before_task(self) -> None:
        self.share_companion(projection_head(self.model.width, self.options))
        generated = self._generate(self._invert())
        count = min(self.options.added_per_class, self.options.images_per_class) * len(self.task.classes)
        self.state.bundles |= {"generated": generated.pack(), "added": generated.subset(list(range(count))).pack()}

    def payload(self, site: str) -> Payload:
        """Return the task's added images and, once there are old classes, a buffer that repeats no image."""
        added = Payload(bundles={"added": self.state.bundles["added"]})
        if not self.task.old_count:
            return added
        pool = self.buffers.pool
        budgets = list(map(min, pool.budgets(), map(len, pool.queues)))
        return self.buffers.payload(budgets) | added

    def after_task(self) -> None:
        """Renew the pool with this task's generated images, and the old pool's images of all other classes."""
        del self.state.bundles["added"]
        images = ImageSet.unpack(self.state.bundles.pop("generated"), self.compute)
        if self.task.index:
            old = self.buffers.pool.images
            others = sorted(set(range(self.task.old_count)) - set(self.task.classes))
            images = images.joined(old.subset(take_turns(old.labels.tolist(), others)))
        self.buffers.renew(images)

    def _invert(self) -> Tensor:
        """Learn an embedding for each of the task's classes, by federated textual inversion."""
        table = self.diffusion.first_embedding().cpu().repeat(len(self.task.classes), 1)
        for number in track(range(self.options.inversion_rounds), "Inversion"):
            sums = self.sites.total(Embeddings(embeddings=Bundle.of({"table": table})), repeat=number)
            table = mean_of_holders(table, sums)
        return table

    def _generate(self, table: Tensor) -> ImageSet:
        """Generate images from the embeddings, with the classes in turn, so that any prefix is balanced."""
        options = self.options
        data = self.settings.data
        random = seeds.generator(self.compute.device, self.settings.seed, self.task.index, "generation")
        rows = torch.arange(len(table)).repeat(options.images_per_class)
        pixels = []
        for chunk in track(rows.split(GENERATED_AT_ONCE), "Generation"):
            images = self.diffusion.generate(table[chunk], options.sampling_steps, options.guidance, random)
            pixels.append(resize(images, data.image_size))
        return ImageSet.of(torch.cat(pixels), torch.tensor(self.task.classes)[rows], *normalisation(data), self.compute)
