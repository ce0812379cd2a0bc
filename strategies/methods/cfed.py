"""CFeD (Ma et al., IJCAI 2022) on the server: it picks the reviewers, deals out public images, and may distil."""

import math
from random import Random

import torch
from torch import Tensor

from can_flower.config import Count, Settings, Share, Whole
from can_flower.console import warn
from can_flower.data.images import Batch, ImageSet, normalisation
from can_flower.data.public import public_images
from can_flower.errors import InputError
from can_flower.messages import MODEL, Payload, Tensors
from can_flower.messages.training import Update
from can_flower.methods.cfed import ReviewOptions, review_loss
from can_flower.models.classifier import Classifier, freeze
from can_flower.training import seeds
from can_flower.training.loop import learning_rate, train
from strategies.continual import ContinualStrategy
from strategies.federation.totals import Totals
from strategies.teacher import keep_teacher, teacher_and


def reviewer_count(sites: int, fraction: float) -> int:
    """Return how many sites review: ⌊fraction·sites⌋, but with two sites or more, at least one has each role."""
    return min(sites - 1, max(1, math.floor(round(fraction * sites, 9))))


class CfedStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options, ReviewOptions):
        public_size: Count = 500
        """Public images for each site, and for the server."""
        reviewer_share: Share = 0.4
        """The fraction of a round's sites that review."""
        server_epochs: Whole = 0
        """Epochs of the server's distillation. The authors' code has it off, or else 5."""

    @classmethod
    def adapt_settings(cls, settings: Settings) -> Settings:
        """Refuse a folder of public images that overlaps the private data."""
        public = settings.data.public
        path = settings.data.path
        if public and path and (public.is_relative_to(path) or path.is_relative_to(public)):
            raise InputError("data.public and data.path must be apart: public images are sent to every site.")
        return settings

    def open_resources(self) -> None:
        data = self.settings.data
        count = self.options.public_size * (self.settings.federation.sites + 1)
        if not data.public:
            warn("data.public names no folder, so the sites review on patches of two photographs.")
        seed = seeds.derive_seed(self.settings.seed, "public")
        pixels = torch.from_numpy(public_images(data.public, count, data.image_size, seed))
        self.public = ImageSet.of(pixels, torch.zeros(len(pixels)).long(), *normalisation(data), self.compute)

    def partition(self, index: int) -> ImageSet:
        """Return one part of the public images. The server has part 0. Parts overlap only if images are too few."""
        size = min(self.options.public_size, len(self.public))
        return self.public.subset([(index * size + row) % len(self.public) for row in range(size)])

    def payload(self, site: str) -> Payload:
        """Return the teacher and public images for a site that reviews in this round, and nothing for the rest."""
        order = Random(seeds.derive_seed(self.settings.seed, self.task.index, self.round, "roles"))
        reviewers = order.sample(self.invited, reviewer_count(len(self.invited), self.options.reviewer_share))
        if not self.task.index or site not in reviewers:
            return Payload()
        public = self.partition(1 + sorted(self.sites.roster.descriptions).index(site))
        return teacher_and(self) | Payload(bundles={"public": public.pack()})

    def next_weights(self, totals: Totals) -> Tensors:
        """Return the unweighted mean, since a reviewer's images are not its own."""
        return totals.mean(MODEL, "uniform")

    def combine(self, updates: dict[str, Update]) -> Tensors:
        mean = super().combine(updates)
        models = [update.weights for update in updates.values()]
        return self._distil(mean, models) if self.options.server_epochs else mean

    after_task = keep_teacher

    def _distil(self, mean: Tensors, models: list[Tensors]) -> Tensors:
        """Train the mean model on public images, taught in turn by this round's models and the last global one."""
        settings = self.settings
        compute = self.compute
        teachers = [freeze(Classifier(settings).load(each), compute) for each in [*models, self.model.state_dict()]]
        student = compute.place(Classifier(settings).load(mean))
        images = self.partition(0)
        random = seeds.generator(compute.device, settings.seed, self.task.index, self.round, "distillation")

        def loss(batch: Batch) -> Tensor:
            turns = [batch.images[index :: len(teachers)] for index in range(len(teachers))]
            targets = [teacher(rows) for teacher, rows in zip(teachers, turns, strict=True) if len(rows)]
            return review_loss(student(torch.cat(turns)), torch.cat(targets), self.options)

        batches = images.epochs(self.options.server_epochs, settings, random)
        train(student, loss, batches, learning_rate(settings.training, self.round - 1, self.task.index), compute)
        return student.state_dict()
