"""The base of every method's site half. On its own it fine-tunes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.config import Declared, Half, Section, Settings
from can_flower.data.images import Batch, ImageSet
from can_flower.data.tasks import Task
from can_flower.head.exchanges import LabelCheck, Moments
from can_flower.head.patch_exchanges import PatchClusters, PatchSpread, UsableImages
from can_flower.messages import COMPANION, MODEL, Bundle, Payload
from can_flower.messages.envelope import MissingError
from can_flower.models.classifier import Classifier, freeze
from can_flower.models.descriptor import DescriptorOptions
from can_flower.training import loop
from can_flower.training.compute import Compute, Module
from client_app.handlers.moments import Thinned, part_of, task_moments, usable
from client_app.handlers.patches import cluster_sums, network_of, spread_sums
from client_app.site import process_cache


@dataclass(frozen=True)
class Job:
    """All that a learner is given for one message."""

    site: str
    settings: Settings
    task: Task
    round: int
    request: Payload
    model: Classifier | None
    data: ImageSet
    state: dict[str, Tensor]
    compute: Compute
    random: torch.Generator


class Learner:
    """Lives for one message. What it leaves in ``state`` is there for the next."""

    class Options(Section):
        cross_entropy: Literal["new", "all"] = "new"
        """Over the ``new`` classes' logits, or ``all``. A task with an old class or only one class always uses all.
        ``fedcil`` and the methods with a cache refuse ``new``."""

    def __init__(self, job: Job) -> None:
        self.job, self.settings, self.task, self.state = job, job.settings, job.task, job.state
        self.data = self.training_images()

    @cached_property
    def options(self: Half[Declared]) -> Declared:
        return cast(Declared, self.Options.pick(self.settings.method))

    def training_images(self) -> ImageSet:
        return self.job.data

    @cached_property
    def model(self) -> Classifier:
        if self.job.model is None:
            raise MissingError("model")
        return self.job.model

    def loss(self, batch: Batch) -> Tensor:
        return self.cross_entropy(self.model(batch.images), batch.labels)

    def batches(self) -> Iterator[Batch]:
        """A round's batches."""
        return self.data.epochs(self.settings.training.epochs, self.settings, self.job.random)

    def train(self) -> Payload:
        """One round of local training, and the reply."""
        trained = nn.ModuleList([self.model, self.companion])
        return self.round_reply(loop.train(trained, self.loss, self.batches(), self.round_lr, self.job.compute))

    def round_reply(self, loss: float) -> Payload:
        """The model as it stands, and the companion if there is one."""
        bundles = {MODEL: self.model.pack(self.settings.federation.transport)}
        if self.companion is not None:
            bundles[COMPANION] = Bundle.of(self.companion.state_dict())
        return Payload({"examples": len(self.data), "loss": loss}, bundles)

    def build_companion(self) -> nn.Module | None:
        """The network whose weights the strategy keeps as its companion."""
        return None

    @cached_property
    def companion(self) -> Any:
        """That network with this round's weights, or ``None``."""
        network = self.build_companion()
        return None if network is None else self.load_received(COMPANION, network)

    def load_received(self, name: str, network: Module) -> Module:
        """A network, on the device, with the weights that the strategy sent under this name."""
        network.load_state_dict(self.job.request.bundles[name].tensors())
        return self.job.compute.place(network)

    def drop_state(self, prefix: str) -> None:
        """Drop the tensors of the state whose names start so."""
        self.state = {name: tensor for name, tensor in self.state.items() if not name.startswith(prefix)}

    @property
    def round_lr(self) -> float:
        """This round's rate, or outside a round the last one's."""
        settings = self.settings.training
        return loop.learning_rate(settings, (self.job.round or settings.rounds) - 1)

    def answer(self, exchange: str) -> Payload:
        """Answer a strategy's ``sites.ask``, by default with the method ``answer_<exchange>``."""
        return getattr(self, f"answer_{exchange}")()

    def answer_moments(self) -> Payload:
        """Sums of features for the Gaussian head."""
        asked = Moments.of(self.job.request)
        new = self.frozen("describer", asked.descriptor).backbone
        old = self.frozen("old_describer", asked.descriptor).backbone if asked.old_describer else None
        data = part_of(self.data, asked.part, asked.set_aside, asked.minimum_count)
        return asked.answer(task_moments(data, self.task, new, old, asked.width, asked.minimum_count))

    def answer_label_check(self) -> Payload:
        """Sums of a few features of the site's own images, whatever else the method trains on."""
        asked = LabelCheck.of(self.job.request)
        describer = Thinned(self.frozen("describer", asked.descriptor).backbone, asked.width)
        return asked.answer(task_moments(self.job.data, self.task, describer, None, asked.width, asked.minimum_count))

    def answer_usable_images(self) -> Payload:
        asked = UsableImages.of(self.job.request)
        return asked.answer({"count": torch.tensor(len(usable(self.data, asked.minimum_count)))})

    def answer_patch_spread(self) -> Payload:
        asked = PatchSpread.of(self.job.request)
        return asked.answer(spread_sums(self.data, network_of(asked, self.data), asked))

    def answer_patch_clusters(self) -> Payload:
        asked = PatchClusters.of(self.job.request)
        return asked.answer(cluster_sums(self.data, network_of(asked, self.data), asked))

    def frozen(self, name: str, descriptor: DescriptorOptions | None = None) -> Classifier:
        """A model that the strategy sent under this name, ready for inference."""
        bundle, settings, compute = self.job.request.bundles[name], self.settings, self.job.compute
        slot, key = ("frozen", name), (bundle.digest, descriptor, settings, compute)
        return process_cache.keep(
            slot, key, lambda: freeze(Classifier(settings, descriptor).load(bundle.tensors()), compute)
        )

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """CE_new or CE_all, with the logits adjusted for this site's skew if the settings say so."""
        if self.settings.training.logit_adjustment:
            logits = logits + self._log_counts
        first = self.task.old_count
        # CE_new has no place for old labels, and learns nothing from a single class.
        if self.options.cross_entropy == "all" or min(self.task.classes) < first or len(self.task.classes) == 1:
            return functional.cross_entropy(logits, labels)
        return functional.cross_entropy(logits[:, first:], labels - first)

    @cached_property
    def _log_counts(self) -> Tensor:
        return self.data.class_counts(len(self.task.names)).log1p()
