"""CAN with its experts and budgets examined on the validation images, which its server may see only here.

``guide`` and ``weights`` also put other choices in the place of the paper's. Those that read the validation images are
upper bounds, since they are scored on the same images.
"""

from functools import cached_property, reduce
from itertools import combinations
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.data.images import Batch, ImageSet
from can_flower.messages import Payload, Tensors
from can_flower.messages.training import Update
from can_flower.methods.can import Profile
from can_flower.methods.table import METHODS
from can_flower.models.classifier import Classifier, freeze
from can_flower.training import seeds
from can_flower.training.loop import outputs, train
from client_app.learners.methods.can import CanLearner
from client_app.site.kinds import PartitionSite
from server_app.methods import Method
from strategies.methods.can import LOCAL, CanOptions, CanStrategy, Synthesis
from strategies.teacher import teacher_and

Guides = list[Classifier | None]
STUDENT_STEPS = 200


def scores_by_class(predicted: Tensor, labels: Tensor, classes: int) -> dict[str, Tensor]:
    """Each class's recall and F1, in percent. Recall alone rewards a model for naming a class too often."""
    right = labels[predicted == labels].bincount(minlength=classes)
    true, named = labels.bincount(minlength=classes), predicted.bincount(minlength=classes)
    return {"recall": 100 * right / true, "F1": 200 * right / (true + named)}


def agreement(first: list[float], second: list[float]) -> list[float]:
    """For each pair of tasks: 100 if both lists order it alike, 0 if they disagree, and 50 for a tie."""
    products = [(a - c) * (b - d) for (a, b), (c, d) in combinations(zip(first, second, strict=True), 2)]
    return [100 if product > 0 else 0 if product < 0 else 50 for product in products]


class Examined(CanStrategy):
    class Options(CanOptions):
        measure: bool = False
        guide: Literal["experts", "specialists", "best experts"] = "experts"
        """A specialist has trained the final global model for one more round, at the full rate."""
        weights: Literal["synthetic", "validation"] = "synthetic"
        """The images on which a site measures its forgetting weights."""
        power: float = 1
        """The weights are raised to it."""

    def before_task(self) -> None:
        vars(self).pop("validation", None)
        self.figures: dict[str, list[float]] = {}
        super().before_task()

    @cached_property
    def validation(self) -> ImageSet:
        images = PartitionSite("", self.sites.roster.delivery.envelope).images(self.compute)
        return reduce(ImageSet.joined, images.held_out(self.task).values())

    def note(self, name: str, *values: float) -> None:
        self.figures.setdefault(name, []).extend(values)
        self.record("figures", self.figures)

    def predictions(self, model: Classifier) -> Tensor:
        return outputs(model, self.validation).argmax(1)

    def opened(self, weights: Tensors) -> Classifier:
        return freeze(Classifier(self.settings).load(weights), self.compute)

    # Budgets.

    @property
    def old_rows(self) -> list[Tensor]:
        labels = self.validation.labels
        return [((labels >= task.start) & (labels < task.stop)).nonzero()[:, 0] for task in self.task.old_tasks]

    def _profile(self, sites: list[str]) -> dict[str, list[float]]:
        weights = super()._profile(sites)
        if self.options.measure or self.options.weights == "validation":
            real = self._profile_on_validation(sites)
            for site in sites if self.task.index > 1 else ():
                self.note("budgets: accuracy on the synthetic probe", *(100 / each for each in weights[site]))
                self.note("budgets: accuracy on validation images", *(100 / each for each in real[site]))
                self.note("budgets: pairs ordered as by real accuracy", *agreement(weights[site], real[site]))
            weights = real if self.options.weights == "validation" else weights
        return {site: [each**self.options.power for each in row] for site, row in weights.items()}

    def _profile_on_validation(self, sites: list[str]) -> dict[str, list[float]]:
        probe = self.validation.subset(torch.cat(self.old_rows)).pack()
        replay = teacher_and(self) | Payload(bundles={"buffer": self.buffers.pool.for_profiling()[0]})
        request = Profile(probe=probe, probe_sizes=list(map(len, self.old_rows)))
        answers = self.sites.each(request, dict.fromkeys(sites, replay))
        return {site: answer["weights"].tolist() for site, answer in answers.items()}

    def combine(self, updates: dict[str, Update]) -> Tensors:
        """A site's real forgetting is how far its own model has fallen below the teacher on each old task."""
        if self.options.measure and self.task.index > 1 and self.round in (1, self.rounds):
            before = self._accuracy_by_task(self.state.bundles["teacher"].tensors())
            when = "first" if self.round == 1 else "last"
            for site, update in updates.items():
                lost = (before - self._accuracy_by_task(update.weights)).tolist()
                weights = self.state.values["records"]["forgetting_weights"][-1][site]
                self.note(f"budgets: pairs ordered as by forgetting in the {when} round", *agreement(weights, lost))
        return super().combine(updates)

    def _accuracy_by_task(self, weights: Tensors) -> Tensor:
        right = self.predictions(self.opened(weights)) == self.validation.labels
        return torch.stack([right[rows].float().mean() for rows in self.old_rows])

    # Experts.

    def after_task(self) -> None:
        options, classes = self.options, len(self.task.names)
        local = [self.opened(each.tensors()) for key, each in self.state.bundles.items() if key.startswith(LOCAL)]
        guides: dict[str, Guides] = {"global model": [None] * classes, "experts": self.choose_experts()}
        if options.measure or options.guide == "specialists":
            self.state.bundles |= {LOCAL + site: each for site, each in self._train_once(self.sites.names).items()}
            guides["specialists"] = self.choose_experts()
        if options.measure or options.guide == "best experts":
            scores = torch.stack([self._scores(model)["F1"] for model in local])
            guides["best experts"] = [local[index] for index in scores.argmax(0).tolist()]
        pools = {name: Synthesis(self, guides[name]).run() for name in (guides if options.measure else [options.guide])}
        for name, pool in pools.items() if options.measure else ():
            self._examine(name, guides[name], pool)
        self.buffers.renew(pools[options.guide])

    def _scores(self, model: Classifier) -> dict[str, Tensor]:
        return scores_by_class(self.predictions(model), self.validation.labels, len(self.task.names))

    def _examine(self, name: str, guides: Guides, pool: ImageSet) -> None:
        server = freeze(self.model, self.compute)
        models = [guide or server for guide in guides]
        scores = {model: self._scores(model) for model in set(models)}
        for kind in ("recall", "F1"):
            self.note(f"{name}: {kind}", fmean(scores[each][kind][label].item() for label, each in enumerate(models)))
        common = self.predictions(server)
        alike = {model: (self.predictions(model) == common).float().mean().item() for model in scores}
        self.note(f"{name}: answers as the global model does", 100 * fmean(map(alike.__getitem__, models)))
        self.note(f"{name}: student", self._student_accuracy(pool))

    def _student_accuracy(self, pool: ImageSet) -> float:
        """Of a fresh model that has learnt the pool's labels, and nothing else."""
        settings, compute = self.settings, self.compute
        torch.manual_seed(seeds.derive_seed(settings.seed, self.task.index, "student"))
        random = seeds.generator(compute.device, settings.seed, self.task.index, "student")
        student = compute.place(Classifier(settings))
        student.head.grow(len(self.task.names))

        def loss(batch: Batch) -> Tensor:
            return functional.cross_entropy(student(batch.images), batch.labels)

        for lr in (settings.training.lr, settings.training.lr / 10):
            size, augmentation = settings.training.batch_size, settings.data.augmentation
            batches = (pool.draw(size, augmentation, random) for _ in range(STUDENT_STEPS // 2))
            train(student, loss, batches, lr, compute)
        return 100 * (self.predictions(student) == self.validation.labels).float().mean().item()


class Specialising(CanLearner):
    @property
    def round_lr(self) -> float:
        return super().round_lr if self.job.round else self.settings.training.lr


METHOD = Method(strategy=Examined, learner=Specialising, exchanges=METHODS["can"].exchanges)
